"""Hashed n-gram memory."""

from hotops.ngram._cache import EngramCache
from hotops.ngram._compress import compress_vocab
from hotops.ngram._distributed._prepare import prepare_distributed
from hotops.ngram._embedding import NGramEmbedding
from hotops.ngram._engram import Engram
from hotops.ngram._hasher import NGramHasher
from hotops.ngram._report import table_report
from hotops.ngram._transformers.attach import attach
from hotops.ngram._transformers.reload import from_pretrained
from hotops.ngram._transformers.trainer import prepare_trainer
from hotops.optim import CombinedOptimizer, SparseRowAdam, clip_grad_norm_

__all__ = [
    "CombinedOptimizer",
    "Engram",
    "EngramCache",
    "NGramEmbedding",
    "NGramHasher",
    "SparseRowAdam",
    "attach",
    "clip_grad_norm_",
    "compress_vocab",
    "from_pretrained",
    "prepare_distributed",
    "prepare_trainer",
    "table_report",
]
