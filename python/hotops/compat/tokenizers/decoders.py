"""`tokenizers.decoders.DecodeStream`, for this package's `Tokenizer`."""

from collections.abc import Sequence

from hotops.compat.tokenizers._methods import EncodingMethods
from hotops.tokenizer import _stream

__all__ = ["DecodeStream"]


class DecodeStream:
    """Decodes ids as they come. `ids` is a prompt.

    As in `tokenizers`, the prompt's text is left out, unless it ends inside a character: then it
    comes with the first text that is complete.
    """

    def __init__(self, ids: Sequence[int] | None = None, skip_special_tokens: bool = False) -> None:
        self._prompt = [] if ids is None else list(ids)
        self._skip_special_tokens = skip_special_tokens
        self._stream: _stream.DecodeStream | None = None
        self._pending = ""

    def step(self, tokenizer: EncodingMethods, id: int | Sequence[int]) -> str | None:
        """The text that the id or ids add, or None while that text ends inside a character."""
        if self._stream is None:
            self._stream = tokenizer._core().decode_stream(
                skip_special_tokens=self._skip_special_tokens
            )
            self._pending = self._stream.step(self._prompt)
            if self._is_complete():
                self._pending = ""
        self._pending += self._stream.step(id)
        if not self._is_complete():
            return None
        text, self._pending = self._pending, ""
        return text or None

    def _is_complete(self) -> bool:
        """`tokenizers` also takes an invalid byte at the end for the start of a character."""
        assert self._stream is not None
        return not (self._stream._is_inside_character() or self._pending.endswith("\ufffd"))
