"""Reads and writes a tokenizer's files."""

import codecs
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from hotops._atomic import replacing

Loaded = TypeVar("Loaded")


def load(path: str | os.PathLike[str], parse: Callable[[bytes], Loaded]) -> Loaded:
    """Parses the file's bytes, and puts its path in any complaint about it."""
    try:
        return parse(Path(path).read_bytes().removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def save(path: str | os.PathLike[str], json: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(json)
