"""The encoding and decoding methods of `tokenizers.Tokenizer`, over state that a subclass keeps."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable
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
        # In a batch, a list of two texts would be a pair.
        if not is_pretokenized and not isinstance(sequence, str):
            raise TypeError(f"sequence: expected a str, got {type(sequence).__name__}")
        input = sequence if pair is None else (sequence, pair)
        return self.encode_batch([input], is_pretokenized, add_special_tokens)[0]

    def encode_batch(
        self, input: Iterable[Any], is_pretokenized: bool = False, add_special_tokens: bool = True
    ) -> list[Encoding]:
        return self._encoder(add_special_tokens).encode(input, is_pretokenized)

    # Offsets cost nothing until they are read, so there is nothing to leave out.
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

    async def async_encode(self, *args: Any, **kwargs: Any) -> Encoding:
        return await asyncio.to_thread(self.encode, *args, **kwargs)

    async def async_encode_batch(self, *args: Any, **kwargs: Any) -> list[Encoding]:
        return await asyncio.to_thread(self.encode_batch, *args, **kwargs)

    async_encode_batch_fast = async_encode_batch

    async def async_decode_batch(self, *args: Any, **kwargs: Any) -> list[str]:
        return await asyncio.to_thread(self.decode_batch, *args, **kwargs)
