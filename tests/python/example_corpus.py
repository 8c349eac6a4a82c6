"""A small corpus for the examples, as JSON Lines and as shards."""

import json
import runpy
import sys
from unittest import mock


def write_corpus(folder, documents, tokenizer):
    """Returns the file, whose text is in the field "body", and the folder of shards."""
    file, shards = folder / "corpus.jsonl", folder / "shards"
    file.write_text("".join(json.dumps({"body": text}) + "\n" for text in documents))
    words = [file, "--field", "body", "--tokenizer", tokenizer, "--out", shards, "--quiet"]
    with mock.patch.object(sys, "argv", ["hotops", "tokenize", *map(str, words)]):
        runpy.run_module("hotops", run_name="__main__")
    return file, shards
