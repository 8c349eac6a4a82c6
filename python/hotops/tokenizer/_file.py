"""Reads and writes tokenizer.json files."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from hotops._atomic import replacing

Loaded = TypeVar("Loaded")


def load(path: str | os.PathLike[str], parse: Callable[[str], Loaded]) -> Loaded:
    """Parses the file's text, and puts its path in any complaint about it."""
    try:
        return parse(Path(path).read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def save(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as partial:
        partial.write_bytes(text.encode())
