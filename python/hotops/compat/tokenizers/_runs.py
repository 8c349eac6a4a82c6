"""Runs of tokens. Their ids are stored, and their tokens, offsets and words are computed lazily.

A batch makes a few of these for every row, and the garbage collector's work on them can outweigh
the encoding of a short text. So they hold no closures, and share what they can.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hotops._native import _C
from hotops.tokenizer._post_processor import Offsets

# Maps tokens and their offsets to new offsets.
Move: TypeAlias = Callable[[list[str], Offsets], Offsets]

WHOLE = slice(0, None)


class Details(Protocol):
    @property
    def tokens(self) -> list[str]: ...
    @property
    def offsets(self) -> Offsets: ...
    @property
    def words(self) -> Sequence[int | None]: ...


@dataclass
class Known:
    tokens: list[str]
    offsets: Offsets
    words: Sequence[int | None]


@dataclass
class Run:
    """An immutable slice, `part`, of `origin`, whose tokens share a type id and mask values."""

    ids: list[int]
    origin: Details
    part: slice
    type_id: int
    sequence: int | None = None
    move: Move | None = None
    special: int = 0
    attention: int = 1

    @classmethod
    def filler(cls, id: int, token: str, type_id: int, count: int, attention: int) -> "Run":
        known = Known([token] * count, [(0, 0)] * count, [None] * count)
        return cls([id] * count, known, WHOLE, type_id, special=1, attention=attention)

    @cached_property
    def tokens(self) -> list[str]:
        return self.origin.tokens[self.part]

    @cached_property
    def offsets(self) -> Offsets:
        offsets = self.origin.offsets[self.part]
        return self.move(self.tokens, offsets) if self.move else offsets

    @cached_property
    def words(self) -> Sequence[int | None]:
        return self.origin.words[self.part]

    def derived(self, part: slice = WHOLE, move: Move | None = None, **labels: Any) -> "Run":
        return replace(self, ids=self.ids[part], origin=self, part=part, move=move, **labels)

    def __reduce__(self) -> tuple[Any, ...]:
        """Computes the lazy columns, so that the pickle doesn't need the tokenizer."""
        known = Known(self.tokens, self.offsets, self.words)
        labels = self.type_id, self.sequence, None, self.special, self.attention
        return Run, (self.ids, known, WHOLE, *labels)


@dataclass
class Text:
    """One sequence before post-processing. It is encoded again, with details, if they are read."""

    ids: list[int]
    engine: _C.Tokenizer
    split_special: bool
    source: str | Sequence[str]
    # For a list of words: how many tokens each has.
    counts: NDArray[np.int64] | None = None

    @property
    def tokens(self) -> list[str]:
        return self._traced.tokens

    @property
    def offsets(self) -> Offsets:
        return self._traced.offsets

    @property
    def words(self) -> Sequence[int | None]:
        if self.counts is None:
            return self._traced.words
        words: list[int] = np.arange(len(self.counts)).repeat(self.counts).tolist()
        return words

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def _traced(self) -> Known:
        if isinstance(self.source, str):
            return Known(*self.engine.trace(self.source, self.split_special)[1:])
        known = Known([], [], [])
        for word in self.source:
            _, tokens, offsets, _ = self.engine.trace(word, self.split_special)
            known.tokens += tokens
            known.offsets += offsets
        return known
