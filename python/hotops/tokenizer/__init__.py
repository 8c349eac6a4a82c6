"""A fast tokenizer that gives the same ids as Hugging Face's `tokenizers`."""

from hotops.tokenizer._tokenizer import Tokenizer

__all__ = ["Tokenizer"]
