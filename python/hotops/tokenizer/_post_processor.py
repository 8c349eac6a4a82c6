"""A file's post-processor, as the layout of an encoded row and the trimming of its offsets."""

from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, TypeAlias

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
    # `tokenizers` leaves the windows that overflow with the type that they had before a template.
    overflow_type_id: int


Slot: TypeAlias = SpecialSlot | TextSlot


class PostProcessor:
    def __init__(self, spec: dict[str, Any] | None) -> None:
        self.exists = spec is not None
        self._steps = _flattened(spec)
        trims = [
            step.get("add_prefix_space", True) for step in self._steps if step.get("trim_offsets")
        ]
        # Takes tokens and their offsets; None if the file trims nothing.
        self.trim = partial(_trimmed, trims) if trims else None
        self._layouts: dict[tuple[bool, bool], list[Slot]] = {}

    def layout(self, is_pair: bool, add_special: bool) -> list[Slot]:
        if (is_pair, add_special) not in self._layouts:
            groups: list[list[Slot]] = [[TextSlot(i, i, i)] for i in range(1 + is_pair)]
            for step in self._steps:
                groups = _apply(step, groups, add_special)
            self._layouts[is_pair, add_special] = [slot for group in groups for slot in group]
        return self._layouts[is_pair, add_special]

    def special_count(self, is_pair: bool, add_special: bool = True) -> int:
        return sum(isinstance(slot, SpecialSlot) for slot in self.layout(is_pair, add_special))


def _trimmed(keeps_prefix_space: list[bool], tokens: list[str], offsets: Offsets) -> Offsets:
    """The offsets without the white space at the ends of their tokens, once for each flag."""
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


def _flattened(spec: dict[str, Any] | None) -> list[dict[str, Any]]:
    if spec is None:
        return []
    if "processors" in spec:
        return [step for inner in spec["processors"] for step in _flattened(inner)]
    return [spec]


def _apply(step: dict[str, Any], groups: list[list[Slot]], add_special: bool) -> list[list[Slot]]:
    """Each step sees what the one before it made as a list of sequences: here, groups of slots."""
    # Older files don't name the type, so `tokenizers` goes by the fields.
    if "single" in step:
        return _fill_template(step, groups, add_special)
    if "cls" not in step:
        if step.get("type") != "ByteLevel":
            raise ValueError(f"post_processor: {step.get('type')} is not supported")
        return groups
    is_roberta = "trim_offsets" in step and "add_prefix_space" in step
    if is_roberta:
        groups = [_retyped(group, 0, overflow_too=add_special) for group in groups]
    if not add_special:
        return groups
    start, stop = (SpecialSlot(step[key][1], step[key][0], 0) for key in ("cls", "sep"))
    first: list[Slot] = [start, *groups[0], stop]
    if is_roberta:
        return [first, *([stop, *group, stop] for group in groups[1:])]
    return [first, *([*group, replace(stop, type_id=1)] for group in groups[1:])]


def _fill_template(
    step: dict[str, Any], groups: list[list[Slot]], add_special: bool
) -> list[list[Slot]]:
    pieces = step["single" if len(groups) == 1 else "pair"]
    named = {piece["Sequence"]["id"] for piece in pieces if "Sequence" in piece}
    if len(groups) not in (1, 2) or ("B" in named and len(groups) == 1):
        raise ValueError(f"post_processor: the template does not fit {len(groups)} sequence(s)")
    filled = []
    for piece in pieces:
        if text := piece.get("Sequence"):
            filled.append(_retyped(groups[text["id"] == "B"], text["type_id"], overflow_too=False))
        elif add_special:
            name, type_id = piece["SpecialToken"]["id"], piece["SpecialToken"]["type_id"]
            special = step["special_tokens"][name]
            pairs = zip(special["ids"], special["tokens"], strict=True)
            filled.append([SpecialSlot(id, token, type_id) for id, token in pairs])
    return filled


def _retyped(group: list[Slot], type_id: int, *, overflow_too: bool) -> list[Slot]:
    return [
        TextSlot(slot.index, type_id, type_id)
        if overflow_too and isinstance(slot, TextSlot)
        else replace(slot, type_id=type_id)
        for slot in group
    ]
