"""Turns a text file into token ids."""

import json
from pathlib import Path
from pydoc_data.topics import topics

from torch import Tensor

import hotops


def read_text(path: Path | None, encoding: str | None) -> str:
    """A plain or compressed file's text; without a path, Python's own language reference."""
    return "\n".join(topics.values()) if path is None else hotops.data.read_text(path, encoding)


def read_tokenizer(path: Path) -> hotops.Tokenizer:
    """Without the file's truncation and padding, which are for single examples, not a corpus."""
    tokenizer = hotops.Tokenizer.from_file(path)
    spec = json.loads(path.read_bytes())
    if spec.get("truncation") or spec.get("padding"):
        return hotops.Tokenizer(json.dumps(spec | {"truncation": None, "padding": None}))
    return tokenizer


def tokenize(text: str, tokenizer: hotops.Tokenizer, context: int) -> Tensor:
    tokens, _ = tokenizer.encode_packed([text])
    if len(tokens) <= context:
        raise ValueError(
            f"the text has {len(tokens)} tokens, and a context of {context} needs at least "
            f"{context + 1}. Use a longer text or a shorter --context"
        )
    return tokens
