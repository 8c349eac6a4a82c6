"""The Python face of the C++ tokenizer."""

import codecs
import operator
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from hotops._native import _C
from hotops.tokenizer import _file
from hotops.tokenizer._module import TokenizerModule

Ids: TypeAlias = Sequence[int] | NDArray[np.integer[Any]] | torch.Tensor

DEFAULT_CACHE_BYTES = 32 << 20
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Tokenizer:
    """Gives the ids and text that Hugging Face's `tokenizers` gives for the same tokenizer.json.

    Load one with `from_file`. It is immutable, and safe to share among threads, to fork and to
    pickle. A text is a `str`, or `bytes` of UTF-8.
    """

    __slots__ = ("__weakref__", "_cache_bytes", "_engine", "_json")

    def __init__(self, json: str | bytes, /, *, cache_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        """Builds the tokenizer from the text of a tokenizer.json."""
        content = json.encode() if isinstance(json, str) else json
        if not isinstance(content, bytes) or content.endswith(b".json"):
            raise TypeError(f"expected JSON text, but got {json!r:.80}: use Tokenizer.from_file")
        # As a str, one emoji in the vocabulary would make the file four times as large.
        self._json = content.removeprefix(codecs.BOM_UTF8)
        self._cache_bytes = _checked_count("cache_bytes", cache_bytes, 0, 2**62)
        self._engine = _C.Tokenizer(self._json, self._cache_bytes)

    @classmethod
    def from_file(
        cls, path: str | os.PathLike[str], *, cache_bytes: int = DEFAULT_CACHE_BYTES
    ) -> "Tokenizer":
        """Loads a tokenizer.json. A part or option that is not supported raises a ValueError.

        `cache_bytes` bounds the word cache of each thread that encodes; 0 turns it off.
        """
        return _file.load(path, lambda json: cls(json, cache_bytes=cache_bytes))

    @classmethod
    def train(
        cls,
        texts: Iterable[str | bytes],
        vocab_size: int,
        *,
        special_tokens: Sequence[str] = (),
        min_frequency: int = 0,
        num_threads: int | None = None,
        verbose: bool = False,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> "Tokenizer":
        """Learns a byte-level BPE of at most `vocab_size` tokens, the same on any thread count."""
        from hotops.tokenizer import _train

        _checked_count("cache_bytes", cache_bytes, 0, 2**62)
        json = _train.train_json(
            texts,
            vocab_size,
            special_tokens=special_tokens,
            min_frequency=min_frequency,
            num_threads=num_threads,
            verbose=verbose,
        )
        return cls(json, cache_bytes=cache_bytes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the tokenizer.json, atomically."""
        _file.save(path, self._json)

    def encode(
        self,
        text: str | bytes,
        *,
        add_special_tokens: bool = True,
        split_special_tokens: bool = False,
    ) -> list[int]:
        """The text's ids. `split_special_tokens` reads special tokens in it as ordinary text."""
        return self._engine.encode(text, add_special_tokens, split_special_tokens)

    def encode_batch(
        self,
        texts: Iterable[str | bytes],
        *,
        num_threads: int | None = None,
        add_special_tokens: bool = True,
        split_special_tokens: bool = False,
    ) -> list[list[int]]:
        """Each text's ids, computed on `num_threads` threads (by default torch's count)."""
        return self._engine.encode_lists(
            _batch(texts), _threads(num_threads), add_special_tokens, split_special_tokens, True
        )

    def encode_packed(
        self,
        texts: Iterable[str | bytes],
        *,
        num_threads: int | None = None,
        add_special_tokens: bool = True,
        split_special_tokens: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """As `encode_batch`, but faster: all ids in one int32 tensor, and their int64 offsets.

        Text `i` has `ids[offsets[i] : offsets[i + 1]]`.
        """
        ids, offsets = self._engine.encode_packed(
            _batch(texts), _threads(num_threads), add_special_tokens, split_special_tokens, True
        )
        return torch.from_numpy(ids), torch.from_numpy(offsets)

    def decode(self, ids: Ids, *, skip_special_tokens: bool = False) -> str:
        """The ids' text. Invalid UTF-8 becomes U+FFFD, and ids without a token are skipped."""
        array = np.asarray(ids.cpu() if isinstance(ids, torch.Tensor) else ids)
        if array.ndim != 1 or (array.size > 0 and array.dtype.kind not in "iu"):
            raise TypeError(
                f"ids: expected one sequence of integers, got {array.dtype} of shape {array.shape}"
            )
        return self._engine.decode(array.astype(np.int64, copy=False), skip_special_tokens)

    def decode_batch(
        self, sequences: Iterable[Ids], *, skip_special_tokens: bool = False
    ) -> list[str]:
        """The text of each sequence of ids."""
        return [self.decode(ids, skip_special_tokens=skip_special_tokens) for ids in sequences]

    @property
    def vocab_size(self) -> int:
        """The highest id plus one, added tokens included."""
        return self._engine.vocab_size()

    def token_to_id(self, token: str) -> int | None:
        """The id of a token as the vocabulary spells it, or None."""
        if not isinstance(token, str | bytes):
            raise TypeError(f"token: expected str or bytes, got {type(token).__name__}")
        if isinstance(token, str) and (surrogate := _SURROGATE.search(token)):
            raise ValueError(
                f"token: expected valid Unicode, got the surrogate U+{ord(surrogate[0]):04X} "
                f"at position {surrogate.start()}"
            )
        return self._engine.token_to_id(token)

    def id_to_token(self, id: int) -> str | None:
        """The token as the vocabulary spells it, or None."""
        return self._engine.id_to_token(id)

    def as_module(self) -> torch.nn.Module:
        """A module from (uint8 text, int64 offsets) to what `encode_packed` returns."""
        return TokenizerModule(self._json, self._cache_bytes)

    def __getstate__(self) -> dict[str, Any]:
        return {"json": self._json, "cache_bytes": self._cache_bytes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Tokenizer.__init__(self, state["json"], cache_bytes=state["cache_bytes"])

    def __repr__(self) -> str:
        return f"Tokenizer(vocab_size={self.vocab_size})"


def _batch(texts: Iterable[str | bytes]) -> tuple[str | bytes, ...]:
    if isinstance(texts, str | bytes):
        raise TypeError("texts: expected a list of texts, got one text; pass [text]")
    return tuple(texts)


def _threads(num_threads: int | None) -> int:
    threads = torch.get_num_threads() if num_threads is None else num_threads
    return _checked_count("num_threads", threads, 1, 4096)


def _checked_count(name: str, value: int, lowest: int, highest: int) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name}: expected an integer, got {value!r}")
    if not lowest <= value <= highest:
        raise ValueError(f"{name}: expected {lowest} to {highest}, got {value}")
    return operator.index(value)
