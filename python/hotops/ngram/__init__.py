"""Hashed n-gram memory."""

from hotops.ngram._compress import compress_vocab
from hotops.ngram._hasher import NGramHasher

__all__ = ["NGramHasher", "compress_vocab"]
