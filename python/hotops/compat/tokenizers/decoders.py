"""`tokenizers.decoders.DecodeStream`, for this package's `Tokenizer`."""

from collections.abc import Sequence

from hotops.compat.tokenizers._methods import EncodingMethods
from hotops.tokenizer import _stream

__all__ = ["DecodeStream"]


class DecodeStream:
    """Decodes ids as they come. `ids` is a prompt, whose own text is not returned."""

    def __init__(self, ids: Sequence[int] | None = None, skip_special_tokens: bool = False) -> None:
        self._prompt = [] if ids is None else list(ids)
        self._skip_special_tokens = skip_special_tokens
        self._stream: _stream.DecodeStream | None = None

    def step(self, tokenizer: EncodingMethods, id: int | Sequence[int]) -> str | None:
        """The text that the id or ids add, or None if there is none yet."""
        if self._stream is None:
            self._stream = tokenizer._core().decode_stream(
                skip_special_tokens=self._skip_special_tokens
            )
            self._stream.step(self._prompt)
        return self._stream.step(id) or None
