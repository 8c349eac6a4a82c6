"""A proxy for the `tokenizers.Tokenizer` inside a transformers tokenizer.

transformers edits that object freely: it adds tokens, and some models swap the post-processor on
every call. So the original keeps all the state, the proxy takes over only encoding and decoding,
and the engine is rebuilt from the original when that has changed.
"""

import copy
import json
import sys
import threading
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from hotops.compat.tokenizers._encoder import Encoder
from hotops.compat.tokenizers._encoding import Encoding
from hotops.compat.tokenizers._methods import EncodingMethods
from hotops.tokenizer import Tokenizer
from hotops.tokenizer._hugging_face import refuse_sampling
from hotops.tokenizer._lengths import Padding, Truncation
from hotops.tokenizer._post_processor import PostProcessor

_PARTS = ("normalizer", "pre_tokenizer", "model", "post_processor", "decoder")
_MODEL_OPTIONS = (
    *("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "fuse_unk"),
    *("byte_fallback", "ignore_merges", "max_input_chars_per_word", "alpha", "nbest_size"),
)
_VOCABULARY_EDITS = ("add_tokens", "add_special_tokens", "train", "train_from_iterator")
_CALL_OPTIONS = ("truncation", "padding", "encode_special_tokens")


class Backend(EncodingMethods):
    _built: Tokenizer
    _processor: PostProcessor

    def __init__(self, original: Any, encode_special_tokens: bool | None = None) -> None:
        if encode_special_tokens is not None:
            original.encode_special_tokens = encode_special_tokens
        # CLIP's tokenizer wraps `decode` on the original.
        vars(self).update(vars(original))
        self._original = original
        # The value of each call option that this thread has last read or set.
        self._seen = threading.local()
        # The state of each part when the engine was built. Empty if it has to be built again.
        self._states: dict[str, Any] = {}
        # Whoever holds a part can edit it at any time, so these are compared before every call.
        self._exposed_parts: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._original, name)
        if name in _CALL_OPTIONS:
            setattr(self._seen, name, copy.copy(value))
        if name in _PARTS:
            self._exposed_parts.add(name)
        if name not in _VOCABULARY_EDITS:
            return value

        def edit(*args: Any, **kwargs: Any) -> Any:
            changed = value(*args, **kwargs)
            if changed != 0:
                self._states = {}
            return changed

        return edit

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            object.__setattr__(self, name, value)
            return
        setattr(self._original, name, value)
        if name in _CALL_OPTIONS:
            setattr(self._seen, name, value)
        if name in _PARTS:
            self._exposed_parts.add(name)
        if name == "model":
            self._states = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # The original's own pickle loses `encode_special_tokens`.
        return Backend, (self._original, self._original.encode_special_tokens)

    def __copy__(self) -> "Backend":
        # Two proxies of one original would miss each other's edits.
        return copy.deepcopy(self)

    def __repr__(self) -> str:
        return f"hotops backend for {self._original}"

    def enable_truncation(self, *args: Any, **kwargs: Any) -> None:
        truncation = asdict(Truncation(*args, **kwargs))
        self._original.enable_truncation(**truncation)
        self._seen.truncation = truncation

    def no_truncation(self) -> None:
        self._original.no_truncation()
        self._seen.truncation = None

    def enable_padding(self, **kwargs: Any) -> None:
        self._original.enable_padding(**kwargs)
        self._seen.padding = kwargs

    def no_padding(self) -> None:
        self._original.no_padding()
        self._seen.padding = None

    def encode_batch(
        self, input: Iterable[Any], is_pretokenized: bool = False, add_special_tokens: bool = True
    ) -> list[Encoding]:
        """transformers reads or sets each option just before it calls this.

        Another thread may change them in between, so its calls use what their own thread saw. All
        other callers get the options as they are now, whichever thread set them.
        """
        caller = sys._getframe(1).f_globals.get("__name__", "")
        seen = vars(self._seen) if caller.startswith("transformers.") else {}
        encoder = self._encoder(add_special_tokens, **seen)
        seen.clear()
        return encoder.encode_batch(input, is_pretokenized)

    def _encoder(self, add_special: bool, **seen: Any) -> Encoder:
        truncation, padding, split_special = (
            seen[name] if name in seen else getattr(self._original, name) for name in _CALL_OPTIONS
        )
        return Encoder(
            self._core()._engine,
            self._processor,
            Truncation(**truncation) if truncation else None,
            Padding(**padding) if padding else None,
            split_special,
            add_special,
        )

    def _core(self) -> Tokenizer:
        before = self._states
        names = tuple(self._exposed_parts) if before else _PARTS
        states = {name: self._state(name) for name in names}
        if changed := {name for name in states if states[name] != before.get(name)}:
            if changed - {"post_processor"}:
                refuse_sampling(self._original)
                self._built = Tokenizer(self._original.to_str())
            if "post_processor" in changed:
                self._processor = PostProcessor(json.loads(states["post_processor"]))
            self._states = before | states
        return self._built

    def _state(self, name: str) -> Any:
        part = getattr(self._original, name)
        if name == "model":
            # Its vocabulary is too large to compare, and can't be edited in place.
            return [getattr(part, option, None) for option in _MODEL_OPTIONS]
        return b"null" if part is None else bytes(part.__getstate__())
