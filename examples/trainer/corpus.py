"""Turns a text file or a corpus into token ids."""

import argparse
import json
import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from torch import Tensor

import hotops

DEMO_VOCAB_SIZE = 4096
# The names of files that hold documents as records. Any other file is read as one text.
RECORDS = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|pq|arrows?|feather)(\.\w+)?$", re.IGNORECASE)


def read_text(
    path: Path | None, encoding: str | None, format: str | None = None, field: str | None = None
) -> str:
    """A file's text, or a corpus's with blank lines between its documents.

    Without a path, it is Python's own language reference.
    """
    if path is None:
        return "\n".join(topics.values())
    has_records = format != "text" if format else RECORDS.search(path.name)
    if not (has_records or field or path.is_dir()):
        return hotops.data.read_text(path, encoding)
    batches = hotops.data.read_documents(path, format=format, field=field, encoding=encoding)
    return "\n\n".join(text for batch in batches for text in batch)


def download_gpt2_tokenizer() -> Path:
    from huggingface_hub import hf_hub_download  # Not needed by the demo, or with --tokenizer.

    try:
        return Path(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    except OSError as error:
        raise OSError(f"cannot download GPT-2's tokenizer, so pass --tokenizer: {error}") from error


def load_tokenizer(arguments: argparse.Namespace, text: str) -> tuple[hotops.Tokenizer, bytes]:
    """The tokenizer and its tokenizer.json. Only the demo trains its own."""
    if arguments.tokenizer or arguments.text:
        path = arguments.tokenizer or download_gpt2_tokenizer()
        return read_tokenizer(path), path.read_bytes()
    # Training is deterministic, so a resumed run gets the same tokenizer again.
    tokenizer = hotops.Tokenizer.train([text], DEMO_VOCAB_SIZE)
    print(f"Tokenizer: {tokenizer.vocab_size:,} tokens, learned from the text")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "tokenizer.json")
        tokenizer.save(path)
        return tokenizer, path.read_bytes()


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
