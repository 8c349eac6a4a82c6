"""Folders of token shards, written from the documented layout, and the runs that they must give."""

import functools
import json
import tempfile
from pathlib import Path

import numpy as np

import hotops


def write_shards(folder, shards, vocab_size=60_000, dtype="uint16", tokenizer=None):
    """`shards` is a list of lists of documents, and a document is a list of ids."""
    folder.mkdir()
    entries = []
    for index, documents in enumerate(shards):
        entry = {f"{kind}_file": f"{kind}-{index:06}.npy" for kind in ("tokens", "offsets")}
        tokens = np.array([id for document in documents for id in document], dtype)
        np.save(folder / entry["tokens_file"], tokens)
        np.save(folder / entry["offsets_file"], np.cumsum([0, *map(len, documents)]))
        entries.append(entry | {"documents": len(documents), "tokens": len(tokens)})
    manifest = {
        "format": "hotops-token-shards",
        "version": 1,
        "dtype": dtype,
        "vocab_size": vocab_size,
        "tokenizer_sha256": str(hash(tokenizer)),
        "shards": entries,
    }
    manifest |= {key: sum(entry[key] for entry in entries) for key in ("documents", "tokens")}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    (folder / "tokenizer.json").write_text(tokenizer or tokenizer_json())
    return folder


@functools.cache
def tokenizer_json(text="abc abc"):
    with tempfile.TemporaryDirectory() as folder:
        hotops.Tokenizer.train([text], 258).save(path := Path(folder, "tokenizer.json"))
        return path.read_text()


def numbered_runs(folder, runs, length=4, first=0):
    """Every token of run i is `first + i`."""
    ids = np.repeat(np.arange(first, first + runs), length).tolist()
    documents = [ids[start : start + 7] for start in range(0, len(ids), 7)]
    return write_shards(folder, [documents[:3], documents[3:]])


def expected_runs(shards, length):
    stream = [pair for documents in shards for ids in documents for pair in enumerate(ids)]
    for start in range(0, len(stream) - length + 1, length):
        run = stream[start : start + length]
        positions = [min(place, in_document) for place, (in_document, _) in enumerate(run)]
        ids = [id for _, id in run]
        labels = [id if position else -100 for id, position in zip(ids, positions, strict=True)]
        yield {"input_ids": ids, "position_ids": positions, "labels": labels}


def as_lists(item):
    return {key: value.tolist() for key, value in item.items()}
