"""Hashed n-gram memory."""

from hotops.ngram._compress import compress_vocab
from hotops.ngram._embedding import NGramEmbedding
from hotops.ngram._hasher import NGramHasher

__all__ = ["NGramEmbedding", "NGramHasher", "compress_vocab"]
