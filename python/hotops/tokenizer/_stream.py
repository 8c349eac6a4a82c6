"""Decodes ids one at a time, as a model generates them."""

import codecs
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hotops._native import _C
from hotops.tokenizer._byte_level import spelled_bytes
from hotops.tokenizer._clean_up import clean_up, split_open_end
from hotops.tokenizer._inputs import Ids, checked_ids
from hotops.tokenizer._settings import Settings

_REPLACEMENT = "\ufffd"
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# How many tokens are kept as context. A decoder needs one, or the three that began a character.
_CONTEXT = 8


class DecodeStream:
    """Turns each new id into the text that it adds. `Tokenizer.decode_stream` makes one.

    A token's text depends on its neighbours, so each is decoded together with the last few. The
    work for one id is bounded, however long the stream is.
    """

    _open_end: str

    def __init__(
        self, engine: _C.Tokenizer, settings: Settings, skip_special_tokens: bool, cleans_up: bool
    ) -> None:
        self._engine = engine
        self._cleans_up = cleans_up
        self._skipped = settings.special_tokens if skip_special_tokens else {}
        self._is_byte_level = "ByteLevel" in settings.decoder_types
        self._added_ids = settings.added_ids
        self._has_byte_fallback = "ByteFallback" in settings.decoder_types
        self._restart()

    def step(self, ids: int | np.integer[Any] | Ids) -> str:
        """Takes the next id, or several, and returns the new text, which may be empty.

        The start of a character is held back until its end comes. Invalid bytes become U+FFFD.
        """
        if isinstance(ids, torch.Tensor):
            ids = ids.cpu().numpy()
        many = [ids] if type(ids) is int else checked_ids(np.atleast_1d(ids)).tolist()
        if min(many, default=0) < 0:
            raise ValueError(f"ids: expected 0 or more, got {min(many)}")
        text = "".join(map(self._take, many))
        if not self._cleans_up:
            return text
        settled, self._open_end = split_open_end(self._open_end + text)
        return clean_up(settled)

    def flush(self) -> str:
        """Ends the text, and returns what was held back. The stream can then take a new text."""
        rest = _REPLACEMENT if self._utf8.getstate()[0] else self._replace_held(len(self._held))
        rest = clean_up(self._open_end) + rest
        self._restart()
        return rest

    def _is_inside_character(self) -> bool:
        return bool(self._held or self._utf8.getstate()[0])

    def _restart(self) -> None:
        # Groups of ids that are only decoded together, and the text already given out for them.
        self._window: list[Sequence[int]] = []
        self._text = ""
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        # The byte-fallback ids of an unfinished character, and their bytes.
        self._held: list[int] = []
        self._held_bytes = bytearray()
        # The end of the text, held back because the clean-up may yet remove a space from it.
        self._open_end = ""

    def _take(self, id: int) -> str:
        token = self._engine.id_to_token(id)
        if token is None or id in self._skipped:
            return ""
        if self._has_byte_fallback and (byte := _FALLBACK_BYTE.fullmatch(token)):
            return self._take_fallback_byte(id, int(byte[1], 16))
        broken = self._replace_held(len(self._held))
        if self._is_byte_level:
            # In format 2.0, an added token such as "é" is text, and not the spelling of a byte.
            is_text = id in self._added_ids and self._engine.decode(np.array([id]), False) == token
            self._utf8.decode(token.encode() if is_text else spelled_bytes(token))
        return broken + self._append([id])

    def _take_fallback_byte(self, id: int, byte: int) -> str:
        self._held.append(id)
        self._held_bytes.append(byte)
        text = ""
        while self._held:
            try:
                if not codecs.utf_8_decode(self._held_bytes, "strict", False)[0]:
                    break
            except UnicodeDecodeError:
                text += self._replace_held(1)
            else:
                text += self._append(self._held)
                self._held, self._held_bytes = [], bytearray()
        return text

    def _replace_held(self, count: int) -> str:
        """Replaces `count` held bytes by the byte tokens of U+FFFD.

        Given an invalid byte, the decoder would replace the valid characters next to it too.
        """
        if count == 0:
            return ""
        del self._held[:count], self._held_bytes[:count]
        found = (self._engine.token_to_id(f"<0x{byte:02X}>") for byte in _REPLACEMENT.encode())
        ids = [id for id in found if id is not None]
        return self._append(ids * count) if len(ids) == 3 else _REPLACEMENT * count

    def _append(self, ids: Sequence[int]) -> str:
        self._window.append(ids)
        text = self._decode_window()
        if not text.startswith(self._text):
            self._window.pop()
            raise ValueError(
                f"the decoder changes text that the stream has already returned, {self._text!r}, "
                f"to {text!r}; use decode with this tokenizer"
            )
        new, self._text = text[len(self._text) :], text
        if len(self._window) == 2 * _CONTEXT:
            del self._window[:_CONTEXT]
            self._text = self._decode_window()
        return new

    def _decode_window(self) -> str:
        ids = np.array([id for group in self._window for id in group], dtype=np.int64)
        text = self._engine.decode(ids, False)
        return text.removesuffix(_REPLACEMENT) if self._utf8.getstate()[0] else text
