"""The encoding and decoding methods of `tokenizers.Tokenizer`, over state that a subclass keeps."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterable
from typing import Any

from hotops.compat.tokenizers._encoder import Encoder
from hotops.compat.tokenizers._encoding import Encoding
from hotops.tokenizer import Tokenizer
from hotops.tokenizer._inputs import Ids


class EncodingMethods(ABC):
    __slots__ = ()

    @abstractmethod
    def _core(self) -> Tokenizer:
        """The tokenizer with all the edits so far."""

    @abstractmethod
    def _encoder(self, add_special: bool) -> Encoder:
        """The options of a call that is made now."""

    def encode(
        self,
        sequence: Any,
        pair: Any = None,
        is_pretokenized: bool = False,
        add_special_tokens: bool = True,
    ) -> Encoding:
        return self._encoder(add_special_tokens).encode(sequence, pair, is_pretokenized)

    def encode_batch(
        self, input: Iterable[Any], is_pretokenized: bool = False, add_special_tokens: bool = True
    ) -> list[Encoding]:
        return self._encoder(add_special_tokens).encode_batch(input, is_pretokenized)

    # The fast variant skips offsets, which are computed lazily here anyway.
    encode_batch_fast = encode_batch

    def post_process(
        self, encoding: Encoding, pair: Encoding | None = None, add_special_tokens: bool = True
    ) -> Encoding:
        row = [Encoding(each._runs) for each in (encoding, pair) if each is not None]
        return self._encoder(add_special_tokens).post_process([row])[0]

    def decode(self, ids: Ids, skip_special_tokens: bool = True) -> str:
        return self._core().decode(ids, skip_special_tokens=skip_special_tokens)

    def decode_batch(self, sequences: Iterable[Ids], skip_special_tokens: bool = True) -> list[str]:
        return self._core().decode_batch(sequences, skip_special_tokens=skip_special_tokens)

    # These take the options as they are at the call, not when the result is awaited.

    def async_encode(
        self,
        sequence: Any,
        pair: Any = None,
        is_pretokenized: bool = False,
        add_special_tokens: bool = True,
    ) -> Coroutine[None, None, Encoding]:
        encoder = self._encoder(add_special_tokens)
        return asyncio.to_thread(encoder.encode, sequence, pair, is_pretokenized)

    def async_encode_batch(
        self, input: Iterable[Any], is_pretokenized: bool = False, add_special_tokens: bool = True
    ) -> Coroutine[None, None, list[Encoding]]:
        encoder = self._encoder(add_special_tokens)
        return asyncio.to_thread(encoder.encode_batch, input, is_pretokenized)

    async_encode_batch_fast = async_encode_batch

    def async_decode_batch(
        self, sequences: Iterable[Ids], skip_special_tokens: bool = True
    ) -> Coroutine[None, None, list[str]]:
        decode = self._core().decode_batch
        return asyncio.to_thread(decode, sequences, skip_special_tokens=skip_special_tokens)
