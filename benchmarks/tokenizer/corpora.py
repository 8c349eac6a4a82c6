"""The texts of bench_tokenizer.py, each cut into shuffled documents and split in two halves."""

import dataclasses
import functools
import importlib.util
import random
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import torch

from common.options import data_folder
from common.text import read_text

DOCUMENT_BYTES = 10_000


@dataclasses.dataclass
class Corpus:
    """A new tokenizer encodes `first` with a cold cache, and then `second` with a warm one."""

    name: str
    first: list[bytes]
    second: list[bytes]


@functools.cache
def small_corpora(max_documents: int | None) -> list[Corpus]:
    python = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    cpp = sorted((Path(torch.__file__).parent / "include/torch").rglob("*.h"))
    texts = {
        "English": read_text(data_folder() / "text/english.txt.xz"),
        "code": _joined(python + cpp),
        "multilingual": read_text(data_folder() / "text/multilingual.txt.xz"),
    }
    return [_corpus(name, text, max_documents) for name, text in texts.items()]


def large_corpus(max_documents: int | None) -> Corpus:
    """All of torch's and transformers' Python: many threads finish a small corpus too quickly."""
    specs = filter(None, map(importlib.util.find_spec, ["torch", "transformers"]))
    paths = (path for spec in specs for path in sorted(Path(spec.origin).parent.rglob("*.py")))
    return _corpus("large Python", _joined(paths), max_documents)


def _joined(paths: Iterable[Path]) -> str:
    return "".join(path.read_text(encoding="utf-8") for path in paths)


def cut_into_documents(data: bytes) -> list[bytes]:
    parts = (data[start : start + DOCUMENT_BYTES] for start in range(0, len(data), DOCUMENT_BYTES))
    return [part.decode(errors="ignore").encode() for part in parts]


def _corpus(name: str, text: str, max_documents: int | None) -> Corpus:
    documents = cut_into_documents(text.encode())
    random.Random(0).shuffle(documents)
    return Corpus(name, documents[:max_documents:2], documents[1:max_documents:2])
