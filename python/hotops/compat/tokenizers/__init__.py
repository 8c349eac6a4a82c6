"""The encoding and decoding interface of Hugging Face's `tokenizers`, on hotops's engine."""

from hotops.compat.tokenizers import decoders
from hotops.compat.tokenizers._added_token import AddedToken
from hotops.compat.tokenizers._encoding import Encoding
from hotops.compat.tokenizers._tokenizer import Tokenizer

__all__ = ["AddedToken", "Encoding", "Tokenizer", "decoders"]
