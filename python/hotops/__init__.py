"""Exact, fast ops for the hot loops of language-model training."""

from hotops import _moved_modules as _moved_modules
from hotops import data, ngram, nn, optim, pq
from hotops._build_facts import VERSION as __version__
from hotops._native import build_info
from hotops._patch import patch, unpatch
from hotops.tokenizer import Tokenizer

__all__ = [
    "Tokenizer",
    "__version__",
    "build_info",
    "data",
    "ngram",
    "nn",
    "optim",
    "patch",
    "pq",
    "unpatch",
]
