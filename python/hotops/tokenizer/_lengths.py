"""How long the rows of a batch become: the arithmetic of truncation and padding."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotops._arguments import checked_choice, checked_int
from hotops.tokenizer._inputs import SIDES

STRATEGIES = ("longest_first", "only_first", "only_second")


@dataclass(frozen=True)
class Truncation:
    """The fields are those of `tokenizers.Tokenizer.enable_truncation`."""

    max_length: int
    stride: int = 0
    strategy: str = "longest_first"
    direction: str = "right"

    def __post_init__(self) -> None:
        checked_int("max_length", self.max_length, high=2**128)
        checked_int("stride", self.stride)
        checked_choice("strategy", self.strategy, STRATEGIES)
        checked_choice("direction", self.direction, SIDES)

    def to_json(self) -> dict[str, Any]:
        return {
            "direction": _camel_case(self.direction),
            "max_length": int(self.max_length),
            "strategy": _camel_case(self.strategy),
            "stride": int(self.stride),
        }

    def kept(self, lengths: NDArray[np.int64], special_count: int) -> NDArray[np.int64]:
        """The lengths after truncation. `lengths` has one row, or two for a batch of pairs."""
        room = min(int(self.max_length) - special_count, 2**62)
        excess = np.maximum(lengths.sum(axis=0) - room, 0)
        # As in `tokenizers`, a limit that the special tokens alone exceed cuts nothing.
        if room < 0 or not excess.any():
            return lengths
        if room == 0:
            return np.zeros_like(lengths)
        if self.strategy != "longest_first":
            return self._cut_one_side(lengths, excess)
        if len(lengths) == 1:
            return np.minimum(lengths, room)
        first, second = lengths
        # The shorter text gets up to half of the room. Of two equals, the first counts as shorter.
        shorter = np.minimum(np.minimum(first, second), room // 2)
        kept_first = np.where(first <= second, shorter, room - shorter)
        return np.where(excess > 0, np.stack([kept_first, room - kept_first]), lengths)

    def _cut_one_side(
        self, lengths: NDArray[np.int64], excess: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        side = int(self.strategy == "only_second")
        if side == len(lengths):
            raise ValueError("truncation: 'only_second' needs a pair of texts")
        kept = lengths.copy()
        kept[side] -= excess
        if len(emptied := np.flatnonzero((kept[side] <= 0) & (excess > 0))):
            row = emptied[0]
            raise ValueError(
                f"truncation: {self.strategy!r} must remove {excess[row]} tokens to reach "
                f"max_length={self.max_length}, but that text has only {lengths[side, row]}"
            )
        return kept


@dataclass(frozen=True)
class Padding:
    """The fields are those of `tokenizers.Tokenizer.enable_padding`."""

    direction: str = "right"
    pad_id: int = 0
    pad_type_id: int = 0
    pad_token: str = "[PAD]"
    length: int | None = None
    pad_to_multiple_of: int | None = None

    def __post_init__(self) -> None:
        checked_choice("direction", self.direction, SIDES)
        checked_int("pad_id", self.pad_id, high=2**32 - 1)
        checked_int("pad_type_id", self.pad_type_id, high=2**32 - 1)
        checked_int("length", self.length or 0)
        checked_int("pad_to_multiple_of", self.pad_to_multiple_of or 0)

    def to_json(self) -> dict[str, Any]:
        return {
            "strategy": "BatchLongest" if self.length is None else {"Fixed": int(self.length)},
            "direction": _camel_case(self.direction),
            "pad_to_multiple_of": self.pad_to_multiple_of and int(self.pad_to_multiple_of),
            "pad_id": int(self.pad_id),
            "pad_type_id": int(self.pad_type_id),
            "pad_token": self.pad_token,
        }

    def width(self, longest: int) -> int:
        """The length that shorter rows are padded to, in a batch whose longest is `longest`."""
        length = longest if self.length is None else self.length
        return length + -length % (self.pad_to_multiple_of or 1)


def _camel_case(name: str) -> str:
    return name.title().replace("_", "")
