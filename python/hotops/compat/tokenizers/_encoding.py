"""An encoded text. Its ids are stored, and its other columns are computed lazily."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, count, product
from typing import Any

from hotops._arguments import checked_choice, checked_int
from hotops.compat.tokenizers._runs import WHOLE, Run
from hotops.tokenizer._inputs import SIDES
from hotops.tokenizer._post_processor import Offsets


class Encoding:
    """As `tokenizers.Encoding`."""

    def __init__(
        self, runs: Sequence[Run] = (), overflow: Callable[[], list["Encoding"]] = list, /
    ) -> None:
        self._runs = runs
        self._find_overflow = overflow

    @property
    def ids(self) -> list[int]:
        ids: list[int] = []
        for run in self._runs:
            ids += run.ids
        return ids

    @property
    def type_ids(self) -> list[int]:
        return self._repeated("type_id")

    @property
    def attention_mask(self) -> list[int]:
        return self._repeated("attention")

    @property
    def special_tokens_mask(self) -> list[int]:
        return self._repeated("special")

    @property
    def sequence_ids(self) -> list[int | None]:
        return self._repeated("sequence") if 0 in self._sequences() else [0] * len(self)

    @property
    def n_sequences(self) -> int:
        return len(self._sequences()) or 1

    @property
    def tokens(self) -> list[str]:
        return list(chain.from_iterable([run.tokens for run in self._runs]))

    @property
    def offsets(self) -> Offsets:
        return list(chain.from_iterable([run.offsets for run in self._runs]))

    @property
    def word_ids(self) -> list[int | None]:
        return list(chain.from_iterable([run.words for run in self._runs]))

    words = word_ids

    @cached_property
    def overflowing(self) -> list["Encoding"]:
        """The windows that truncation cut off."""
        return self._find_overflow()

    def token_to_sequence(self, token_index: int) -> int | None:
        found = self._locate(token_index)
        return found and (found[0].sequence or 0)

    def token_to_chars(self, token_index: int) -> tuple[int, int] | None:
        found = self._locate(token_index)
        return found and found[0].offsets[found[1]]

    def token_to_word(self, token_index: int) -> int | None:
        found = self._locate(token_index)
        return found and found[0].words[found[1]]

    def word_to_tokens(self, word_index: int, sequence_index: int = 0) -> tuple[int, int] | None:
        found = [i for i, _, word in self._walk(sequence_index) if word == word_index]
        return (found[0], found[-1] + 1) if found else None

    def word_to_chars(self, word_index: int, sequence_index: int = 0) -> tuple[int, int] | None:
        found = [pair for _, pair, word in self._walk(sequence_index) if word == word_index]
        return (found[0][0], found[-1][1]) if found else None

    def char_to_token(self, char_pos: int, sequence_index: int = 0) -> int | None:
        walk = self._walk(sequence_index)
        return next((i for i, (begin, end), _ in walk if begin <= char_pos < end), None)

    def char_to_word(self, char_pos: int, sequence_index: int = 0) -> int | None:
        token_index = self.char_to_token(char_pos, sequence_index)
        return None if token_index is None else self.token_to_word(token_index)

    def set_sequence_id(self, sequence_id: int) -> None:
        self._runs = [run.derived(sequence=sequence_id) for run in self._runs]

    def pad(
        self,
        length: int,
        direction: str = "right",
        pad_id: int = 0,
        pad_type_id: int = 0,
        pad_token: str = "[PAD]",
    ) -> None:
        """Pads this encoding and those that overflow from it to `length`, in place."""
        checked_choice("direction", direction, SIDES)
        if (missing := length - len(self)) > 0:
            pads = Run.filler(pad_id, pad_token, pad_type_id, missing, attention=0)
            self._runs = [pads, *self._runs] if direction == "left" else [*self._runs, pads]
        if (unpadded := self._take_overflow()) is not list:
            options = length, direction, pad_id, pad_type_id, pad_token
            self._find_overflow = partial(_padded, unpadded, *options)

    def truncate(self, max_length: int, stride: int = 0, direction: str = "right") -> None:
        """Keeps `max_length` tokens, in place. The rest overflows, `stride` tokens overlapping."""
        checked_choice("direction", direction, SIDES)
        checked_int("stride", stride)
        if checked_int("max_length", max_length) >= len(self):
            return
        first, *rest = windows(len(self), max_length, stride, direction)
        whole = Encoding(self._runs)
        self._take_overflow()
        self._runs = whole._sliced(first)._runs
        self._find_overflow = lambda: list(map(whole._sliced, rest)) if max_length else [whole]

    @staticmethod
    def merge(encodings: Iterable["Encoding"], growing_offsets: bool = True) -> "Encoding":
        """Joins the encodings. `growing_offsets` makes each start where the one before ended."""
        choices = [[Encoding(each._runs), *each.overflowing] for each in encodings]

        def joined(parts: Iterable[Encoding]) -> list[Run]:
            runs: list[Run] = []
            for part in parts:
                last = next((run for run in reversed(runs) if run.ids), None)
                shift = last.offsets[-1][1] if last and growing_offsets else 0
                move = partial(_shifted, shift)
                runs += [run.derived(move=move) for run in part._runs]
            return runs

        return Encoding(
            joined(each[0] for each in choices),
            lambda: [Encoding(joined(parts)) for parts in overflow_order(choices)],
        )

    def __len__(self) -> int:
        return sum([len(run.ids) for run in self._runs])

    def __repr__(self) -> str:
        return f"Encoding(num_tokens={len(self)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoding, (self._runs, partial(list, self.overflowing))

    def _repeated(self, label: str) -> list[Any]:
        values: list[Any] = []
        for run in self._runs:
            values += [getattr(run, label)] * len(run.ids)
        return values

    def _sequences(self) -> set[int]:
        return {run.sequence for run in self._runs if run.sequence is not None}

    def _placed_runs(self) -> Iterator[tuple[int, Run]]:
        start = 0
        for run in self._runs:
            yield start, run
            start += len(run.ids)

    def _locate(self, token_index: int) -> tuple[Run, int] | None:
        """The token's run and its place there, if it belongs to a sequence."""
        for start, run in self._placed_runs():
            if start <= token_index < start + len(run.ids):
                belongs = run.sequence is not None or not self._sequences()
                return (run, token_index - start) if belongs else None
        return None

    def _walk(self, sequence: int) -> Iterator[tuple[int, tuple[int, int], int | None]]:
        """A sequence's tokens as (index, offsets, word). An unknown sequence means all tokens."""
        is_known = sequence in self._sequences()
        for start, run in self._placed_runs():
            if run.sequence == sequence or not is_known:
                yield from zip(count(start), run.offsets, run.words)

    def _sliced(self, part: slice) -> "Encoding":
        """As in `tokenizers`, a part no longer knows its sequences."""
        if part is WHOLE:
            return self
        return Encoding(
            [
                run.derived(slice(max(part.start - start, 0), part.stop - start), sequence=None)
                for start, run in self._placed_runs()
                if start < part.stop
            ]
        )

    def _take_overflow(self) -> Callable[[], list["Encoding"]]:
        """Drops the cached `overflowing`, and returns a function that gives its current value."""
        found = self.__dict__.pop("overflowing", None)
        return self._find_overflow if found is None else partial(list, found)


def windows(length: int, kept: int, stride: int, direction: str) -> Iterator[slice]:
    """The part of `length` tokens that truncation keeps, then those that overflow."""
    if kept >= length:
        yield slice(0, length)
    elif kept == 0:
        yield from (slice(0, 0), slice(0, length))
    elif stride >= kept:
        raise ValueError(
            f"stride: expected less than the {kept} tokens that are kept, got {stride}"
        )
    else:
        for begin in range(0, length - stride, kept - stride):
            end = min(begin + kept, length)
            yield slice(begin, end) if direction == "right" else slice(length - end, length - begin)


def overflow_order(choices: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
    """All combinations of the sequences' windows except the first, in `tokenizers`' order."""
    kept: tuple[Any, ...] = ()
    order: list[tuple[Any, ...]] = []
    for each in choices:
        order = [(*before, window) for before, window in product(order, each)]
        order += [(*kept, window) for window in each[1:]]
        kept = (*kept, each[0])
    return order


def _padded(find: Callable[[], list[Encoding]], *options: Any) -> list[Encoding]:
    encodings = find()
    for encoding in encodings:
        encoding.pad(*options)
    return encodings


def _shifted(shift: int, tokens: list[str], offsets: Offsets) -> Offsets:
    return [(begin + shift, end + shift) for begin, end in offsets]
