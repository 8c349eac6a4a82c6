"""Reads and writes a tokenizer's files."""

import codecs
import os
from collections.abc import Callable
from typing import TypeVar

from hotops._atomic import replacing

Loaded = TypeVar("Loaded")

_MAX_BYTES = 1 << 30


def load(path: str | os.PathLike[str], parse: Callable[[bytes], Loaded]) -> Loaded:
    """Parses the file's bytes, and adds its path to any ValueError."""
    try:
        return parse(_read(path).removeprefix(codecs.BOM_UTF8))
    except RecursionError:
        raise ValueError(f"{path}: the JSON is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def save(path: str | os.PathLike[str], json: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(json)


def _read(path: str | os.PathLike[str]) -> bytes:
    """Checks the size first, in case the path names a model's weights by mistake."""
    with open(path, "rb") as file:
        if (size := os.fstat(file.fileno()).st_size) <= _MAX_BYTES:
            content = file.read(size or _MAX_BYTES + 1)  # A pipe has no size.
            if len(content) <= _MAX_BYTES:
                return content
    raise ValueError(f"the file is larger than {_MAX_BYTES:,} bytes, the limit for a tokenizer's")
