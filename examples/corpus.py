"""Turns a text file into token ids."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import IO, Any

from torch import Tensor

from hotops import Tokenizer

OPENERS: dict[str, Callable[..., IO[Any]]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def read_text(path: Path | None, encoding: str) -> str:
    """A plain or compressed file's text; without a path, Python's own language reference."""
    if path is None:
        return "\n".join(topics.values())
    try:
        with OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding=encoding) as file:
            text: str = file.read()
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"cannot decode {path}: {error}. Name its --encoding") from error
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    # UTF-16 without a byte-order mark is often valid UTF-8, and only its NULs give it away.
    if "\0" in text[:1024]:
        raise ValueError(f"{path} has a NUL near its start. Name its --encoding, such as utf-16-le")
    return text


def tokenize(text: str, tokenizer: Tokenizer, context: int) -> Tensor:
    tokens, _ = tokenizer.encode_packed([text])
    if len(tokens) <= context:
        raise ValueError(
            f"the text has {len(tokens)} tokens, and a context of {context} needs at least "
            f"{context + 1}. Use a longer text or a shorter --context"
        )
    return tokens
