"""Turns a text file into batches of token ids."""

import lzma
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor

from config import Config
from hotops import Tokenizer


def read_text(path: Path | None, encoding: str) -> str:
    """A plain or .xz file's text; without a path, the language reference that ships with Python."""
    if path is None:
        return "\n".join(topics.values())
    opener = lzma.open if path.suffix == ".xz" else open
    try:
        with opener(path, "rt", encoding=encoding) as file:
            return file.read()
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"cannot decode {path}: {error}. Name its --encoding") from error
    except (lzma.LZMAError, EOFError) as error:
        raise ValueError(f"cannot decompress {path}: {error}") from error


def tokenize(text: str, tokenizer: Tokenizer, context: int) -> Tensor:
    tokens, _ = tokenizer.encode_packed([text])
    if len(tokens) <= context:
        raise ValueError(
            f"the text has {len(tokens)} tokens, and a context of {context} needs at least "
            f"{context + 1}. Use a longer text or a shorter --context"
        )
    return tokens


def draw_batch(
    tokens: Tensor, config: Config, random: np.random.Generator, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Ids and their targets, each [batch_size, context], from random places in the text."""
    starts = random.integers(len(tokens) - config.context, size=config.batch_size)
    windows = tokens.unfold(0, config.context + 1, 1)[torch.from_numpy(starts)].long()
    ids, targets = (
        part.contiguous().to(device, non_blocking=True)
        for part in (windows[:, :-1], windows[:, 1:])
    )
    return ids, targets
