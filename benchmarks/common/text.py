"""Reads the text and the tokenizer that a benchmark is given."""

import argparse
import lzma
from pathlib import Path

from torch import Tensor

import hotops


def read_text(path: Path) -> str:
    opener = lzma.open if path.suffix == ".xz" else open
    with opener(path, "rt", encoding="utf-8-sig") as file:
        return file.read()


def load_inputs(parser: argparse.ArgumentParser, text: Path, tokenizer: Path) -> tuple[Tensor, int]:
    """The text's tokens, and the size of the vocabulary."""
    path = tokenizer
    try:
        loaded = hotops.Tokenizer(read_text(path))
        path = text
        tokens, _ = loaded.encode_packed([read_text(path)])
    except (OSError, ValueError, EOFError, lzma.LZMAError) as error:
        parser.error(f"cannot read {path}: {error}")
    return tokens, loaded.vocab_size
