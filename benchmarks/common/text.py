"""Reads the text and the tokenizer that a benchmark is given."""

import argparse
import lzma
from pathlib import Path

from torch import Tensor

import hotops


def add_text_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", type=Path, help="a UTF-8 file, plain or .xz")
    parser.add_argument("tokenizer", type=Path, help="a tokenizer.json, plain or .xz")


def read_text(path: Path) -> str:
    opener = lzma.open if path.suffix == ".xz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            return file.read()
    except (OSError, ValueError, EOFError, lzma.LZMAError) as error:
        raise SystemExit(f"cannot read {path}: {error}") from error


def read_tokens(arguments: argparse.Namespace, at_least: int) -> tuple[Tensor, hotops.Tokenizer]:
    """The tokens of the text that `add_text_arguments` asked for, and the tokenizer."""
    try:
        tokenizer = hotops.Tokenizer(read_text(arguments.tokenizer))
    except ValueError as error:
        raise SystemExit(f"cannot read {arguments.tokenizer}: {error}") from error
    tokens, _ = tokenizer.encode_packed([read_text(arguments.text)])
    if len(tokens) < at_least:
        raise SystemExit(f"{arguments.text} has {len(tokens)} tokens, and needs {at_least}")
    return tokens, tokenizer
