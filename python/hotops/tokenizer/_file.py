"""Reads and writes tokenizer.json files."""

import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

Loaded = TypeVar("Loaded")


def load(path: str | os.PathLike[str], parse: Callable[[str], Loaded]) -> Loaded:
    """Parses the file's text, and puts its path in any complaint about it."""
    try:
        return parse(Path(path).read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def save(path: str | os.PathLike[str], text: str) -> None:
    """Replaces the file in one step: a reader sees all of the old one, or all of the new."""
    partial = Path(f"{os.fspath(path)}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
