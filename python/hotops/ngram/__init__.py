"""Hashed n-gram memory."""

from hotops.ngram._hasher import NGramHasher

__all__ = ["NGramHasher"]
