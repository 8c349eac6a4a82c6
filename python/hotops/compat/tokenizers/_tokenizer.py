"""A tokenizer with the methods, defaults and mutable state of `tokenizers.Tokenizer`."""

import json as json_module
import os
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from hotops.compat.tokenizers._added_token import FIELDS, AddedToken, token_fields
from hotops.compat.tokenizers._encoder import Encoder
from hotops.compat.tokenizers._methods import EncodingMethods
from hotops.tokenizer import Tokenizer as Core
from hotops.tokenizer import _file, _hub
from hotops.tokenizer._inputs import checked_batch
from hotops.tokenizer._lengths import Padding, Truncation


class Tokenizer(EncodingMethods):
    """As `tokenizers.Tokenizer`, for encoding and decoding. It is loaded, never built of parts."""

    # With slots, setting a part such as `normalizer` fails instead of doing nothing.
    __slots__ = (
        "__weakref__",
        "_added",
        "_counted",
        "_is_stale",
        "_loaded",
        "_padding",
        "_truncation",
        "encode_special_tokens",
    )

    def __init__(self, core: Core, /) -> None:
        """Wraps a `hotops.Tokenizer`."""
        if not isinstance(core, Core):
            raise TypeError(
                f"expected a hotops.Tokenizer, got {type(core).__name__}: a tokenizer cannot be "
                "built of parts here; use Tokenizer.from_file, from_str or from_pretrained"
            )
        self._loaded = core
        self._is_stale = False
        self._counted: tuple[int, set[str]] | None = None
        self._added = {token["content"]: token for token in core._settings.added_tokens}
        self._truncation = core._settings.truncation
        self._padding = core._settings.padding
        self.encode_special_tokens = core.split_special_tokens

    @staticmethod
    def from_file(path: str | os.PathLike[str]) -> "Tokenizer":
        return Tokenizer(Core.from_file(path))

    @staticmethod
    def from_str(json: str) -> "Tokenizer":
        return Tokenizer(Core(json))

    @staticmethod
    def from_buffer(buffer: bytes) -> "Tokenizer":
        return Tokenizer(Core(buffer))

    @staticmethod
    def from_pretrained(
        identifier: str, revision: str = "main", token: str | None = None
    ) -> "Tokenizer":
        path = _hub.find_tokenizer(identifier, revision=revision, token=token)
        return Tokenizer.from_file(path)

    def to_str(self, pretty: bool = False) -> str:
        spec = json_module.loads(self._loaded._json)
        spec["truncation"] = self._truncation and self._truncation.to_json()
        spec["padding"] = self._padding and self._padding.to_json()
        spec["added_tokens"] = sorted(self._added.values(), key=lambda token: token["id"])
        if pretty:
            return json_module.dumps(spec, ensure_ascii=False, indent=2)
        return json_module.dumps(spec, ensure_ascii=False, separators=(",", ":"))

    def save(self, path: str | os.PathLike[str], pretty: bool = True) -> None:
        _file.save(path, self.to_str(pretty).encode())

    @property
    def truncation(self) -> dict[str, Any] | None:
        return asdict(self._truncation) if self._truncation else None

    def enable_truncation(
        self,
        max_length: int,
        stride: int = 0,
        strategy: str = "longest_first",
        direction: str = "right",
    ) -> None:
        truncation = Truncation(max_length, stride, strategy, direction)
        if 0 <= (room := max_length - self.num_special_tokens_to_add(False)) < stride:
            raise ValueError(
                f"stride: expected at most the {room} tokens that max_length leaves beside the "
                f"special ones, got {stride}"
            )
        self._truncation = truncation

    def no_truncation(self) -> None:
        self._truncation = None

    @property
    def padding(self) -> dict[str, Any] | None:
        return asdict(self._padding) if self._padding else None

    def enable_padding(
        self,
        direction: str = "right",
        pad_id: int = 0,
        pad_type_id: int = 0,
        pad_token: str = "[PAD]",
        length: int | None = None,
        pad_to_multiple_of: int | None = None,
    ) -> None:
        self._padding = Padding(
            direction, pad_id, pad_type_id, pad_token, length, pad_to_multiple_of
        )

    def no_padding(self) -> None:
        self._padding = None

    def num_special_tokens_to_add(self, is_pair: bool) -> int:
        return self._loaded._settings.post_processor.special_count(is_pair)

    def add_tokens(self, tokens: Iterable[str | AddedToken]) -> int:
        """Returns how many were new, or known with other flags."""
        return self._add(tokens, make_special=False)

    def add_special_tokens(self, tokens: Iterable[str | AddedToken]) -> int:
        return self._add(tokens, make_special=True)

    def get_added_tokens_decoder(self) -> dict[int, AddedToken]:
        return {
            token["id"]: AddedToken(**{name: token[name] for name in FIELDS if name in token})
            for token in sorted(self._added.values(), key=lambda token: token["id"])
        }

    def get_vocab(self, with_added_tokens: bool = True) -> dict[str, int]:
        vocab = self._loaded._engine.vocab(False)
        if with_added_tokens:
            vocab.update((content, token["id"]) for content, token in self._added.items())
        return vocab

    def get_vocab_size(self, with_added_tokens: bool = True) -> int:
        model_size, beyond = self._sizes()
        return model_size + len(beyond) * with_added_tokens

    def token_to_id(self, token: str) -> int | None:
        added = self._added.get(token)
        return added["id"] if added else self._loaded.token_to_id(token)

    def id_to_token(self, id: int) -> str | None:
        return self._core().id_to_token(id)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._core(), self._truncation, self._padding, self.encode_special_tokens

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Tokenizer.__init__(self, state[0])
        self._truncation, self._padding, self.encode_special_tokens = state[1:]

    def __repr__(self) -> str:
        return f"Tokenizer(vocab_size={self.get_vocab_size()})"

    def _core(self) -> Core:
        """The engine is immutable, so added tokens mean a new one, built when it is next needed."""
        if self._is_stale:
            rebuilt = Core(self.to_str(), cache_bytes=self._loaded._cache_bytes)
            rebuilt._defaults = self._loaded._defaults
            self._loaded, self._is_stale = rebuilt, False
        return self._loaded

    def _encoder(self, add_special: bool) -> Encoder:
        core = self._core()
        return Encoder(
            core._engine,
            core._settings.post_processor,
            self._truncation,
            self._padding,
            core._defaults.splits_special(bool(self.encode_special_tokens)),
            add_special,
        )

    def _sizes(self) -> tuple[int, set[str]]:
        """The size of the model's vocabulary, and the added tokens that it lacks."""
        if self._counted is None:
            vocab = self._loaded._engine.vocab(False)
            self._counted = len(vocab), self._added.keys() - vocab.keys()
        return self._counted

    def _add(self, tokens: Iterable[str | AddedToken], *, make_special: bool) -> int:
        entries = [
            token_fields(token, make_special=make_special)
            for token in checked_batch("tokens", tokens)
        ]
        model_size, beyond = self._sizes()
        next_id = max([model_size, *(token["id"] + 1 for token in self._added.values())])
        changed = 0
        for fields in entries:
            if not (content := fields["content"]):
                continue
            if (id := self.token_to_id(content)) is None:
                id, next_id = next_id, next_id + 1
                beyond.add(content)
            entry = {"id": id} | fields
            if entry != self._added.get(content):
                self._added[content] = entry
                self._is_stale = True
                changed += 1
        return changed
