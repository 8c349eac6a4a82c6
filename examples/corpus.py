"""Turns a text file into token ids."""

import io
import lzma
import zlib
from pathlib import Path
from pydoc_data.topics import topics

from torch import Tensor

from hotops import Tokenizer
from hotops.data._compressed import DECOMPRESSORS


def read_text(path: Path | None, encoding: str) -> str:
    """A plain or compressed file's text; without a path, Python's own language reference."""
    if path is None:
        return "\n".join(topics.values())
    decompress = DECOMPRESSORS.get(path.suffix.lower(), lambda plain: plain)
    try:
        with path.open("rb") as raw, io.TextIOWrapper(decompress(raw), encoding) as file:
            text = file.read()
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
