"""The layout of an encoded row and the trimming of its offsets, as the C++ core parses them."""

import json
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeAlias

from hotops._native import _C

Offsets: TypeAlias = list[tuple[int, int]]

# Unicode's White_Space, and the byte-level spelling of a space.
_SPACES = "Ġ \t\n\v\f\r\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)


@dataclass(frozen=True)
class SpecialSlot:
    id: int
    token: str
    type_id: int


@dataclass(frozen=True)
class TextSlot:
    """The place of the first text (`index` 0) or of its pair (1)."""

    index: int
    type_id: int
    # In `tokenizers`, a template doesn't change the type of the windows that overflow.
    overflow_type_id: int


Slot: TypeAlias = SpecialSlot | TextSlot


class PostProcessor:
    def __init__(self, spec: dict[str, Any] | None) -> None:
        self.exists = spec is not None
        self._json = json.dumps({"post_processor": spec})
        trims, _, _ = _C.parse_post_processor(self._json)
        # Maps tokens and their offsets to trimmed offsets. None if the file trims nothing.
        self.trim = partial(_trimmed, trims) if trims else None
        self._layouts: dict[tuple[bool, bool], list[Slot]] = {}

    def layout(self, is_pair: bool, add_special: bool) -> list[Slot]:
        if (is_pair, add_special) not in self._layouts:
            self._layouts[is_pair, add_special] = [
                SpecialSlot(**fields) if "id" in fields else TextSlot(**fields)
                for fields in _C.parse_template(self._json, is_pair, add_special)
            ]
        return self._layouts[is_pair, add_special]

    def special_count(self, is_pair: bool, add_special: bool = True) -> int:
        return sum(isinstance(slot, SpecialSlot) for slot in self.layout(is_pair, add_special))


def _trimmed(keeps_prefix_space: list[bool], tokens: list[str], offsets: Offsets) -> Offsets:
    """Removes white space at the ends of tokens from their offsets, once for each trimming step."""
    offsets = list(offsets)
    for keeps in keeps_prefix_space:
        for i, margins in enumerate(map(_margins, tokens)):
            if margins:
                (leading, trailing), (begin, end) = margins, offsets[i]
                if not (keeps and leading == 1 and (i == 0 or begin == 0)):
                    begin = begin + leading if begin + leading < end else end
                if 0 < trailing <= end:
                    end = max(end - trailing, begin)
                offsets[i] = begin, end
    return offsets


@lru_cache(maxsize=1 << 15)
def _margins(token: str) -> tuple[int, int] | None:
    margins = len(token) - len(token.lstrip(_SPACES)), len(token) - len(token.rstrip(_SPACES))
    return margins if any(margins) else None
