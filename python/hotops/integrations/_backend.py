"""Stands where a transformers tokenizer keeps its `tokenizers.Tokenizer`.

transformers edits that object freely: it adds tokens, and some models swap the post-processor on
every call. So the original stays and remains the truth for all but encoding and decoding, and the
engine is rebuilt from it when it has changed.
"""

import json
import threading
from dataclasses import asdict
from typing import Any

from hotops.compat.tokenizers._encoder import Encoder
from hotops.compat.tokenizers._methods import EncodingMethods
from hotops.tokenizer import Tokenizer
from hotops.tokenizer._lengths import Padding, Truncation
from hotops.tokenizer._post_processor import PostProcessor

# Whoever gets one of these may edit it in place.
_PARTS = ("normalizer", "pre_tokenizer", "model", "post_processor", "decoder")
_MODEL_OPTIONS = (
    *("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "fuse_unk"),
    *("byte_fallback", "ignore_merges", "max_input_chars_per_word", "alpha", "nbest_size"),
)
_VOCABULARY_EDITS = ("add_tokens", "add_special_tokens", "train", "train_from_iterator")


class _CallOptions(threading.local):
    """transformers sets these just before it encodes, so each thread needs its own."""

    def __init__(self, original: Any) -> None:
        truncation, padding = original.truncation, original.padding
        self.truncation = Truncation(**truncation) if truncation else None
        self.padding = Padding(**padding) if padding else None
        self.split_special: bool = original.encode_special_tokens


class Backend(EncodingMethods):
    _built: Tokenizer
    _processor: PostProcessor

    def __init__(self, original: Any, encode_special_tokens: bool | None = None) -> None:
        if encode_special_tokens is not None:
            original.encode_special_tokens = encode_special_tokens
        # CLIP's tokenizer wraps `decode` on the original.
        vars(self).update(vars(original))
        self._original = original
        self._options = _CallOptions(original)
        # The state of each part when the engine was built, and the parts that may differ now.
        self._states: dict[str, Any] = {}
        self._suspects = set(_PARTS)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _PARTS:
            self._suspects.add(name)
        if name not in _VOCABULARY_EDITS:
            return getattr(self._original, name)

        def edit(*args: Any, **kwargs: Any) -> Any:
            changed = getattr(self._original, name)(*args, **kwargs)
            if changed != 0:
                self._forget_vocabulary()
            return changed

        return edit

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            object.__setattr__(self, name, value)
            return
        setattr(self._original, name, value)
        if name == "encode_special_tokens":
            self._options.split_special = value
        if name == "model":
            self._forget_vocabulary()
        if name in _PARTS:
            self._suspects.add(name)

    def __reduce__(self) -> tuple[Any, ...]:
        # The original's own pickle loses `encode_special_tokens`.
        return Backend, (self._original, self._original.encode_special_tokens)

    def __repr__(self) -> str:
        return f"hotops backend for {self._original}"

    @property
    def encode_special_tokens(self) -> bool:
        return self._options.split_special

    @property
    def truncation(self) -> dict[str, Any] | None:
        return asdict(self._options.truncation) if self._options.truncation else None

    def enable_truncation(self, *args: Any, **kwargs: Any) -> None:
        self._original.enable_truncation(*args, **kwargs)
        self._options.truncation = Truncation(*args, **kwargs)

    def no_truncation(self) -> None:
        self._original.no_truncation()
        self._options.truncation = None

    @property
    def padding(self) -> dict[str, Any] | None:
        return asdict(self._options.padding) if self._options.padding else None

    def enable_padding(self, **kwargs: Any) -> None:
        self._original.enable_padding(**kwargs)
        self._options.padding = Padding(**kwargs)

    def no_padding(self) -> None:
        self._original.no_padding()
        self._options.padding = None

    def _encoder(self, add_special: bool) -> Encoder:
        options = self._options
        return Encoder(
            self._core()._engine,
            self._processor,
            options.truncation,
            options.padding,
            options.split_special,
            add_special,
        )

    def _core(self) -> Tokenizer:
        if self._suspects:
            states = {name: self._state(name) for name in tuple(self._suspects)}
            changed = {name for name in states if states[name] != self._states.get(name)}
            if changed - {"post_processor"}:
                self._built = Tokenizer(self._original.to_str())
            if "post_processor" in changed:
                self._processor = PostProcessor(json.loads(states["post_processor"]))
            self._states |= states
            self._suspects.difference_update(states)
        return self._built

    def _state(self, name: str) -> Any:
        part = getattr(self._original, name)
        if (
            name == "model"
        ):  # Its vocabulary is too large to compare, and cannot be edited in place.
            return [getattr(part, option, None) for option in _MODEL_OPTIONS]
        return b"null" if part is None else bytes(part.__getstate__())

    def _forget_vocabulary(self) -> None:
        self._states.pop("model", None)
        self._suspects.add("model")
