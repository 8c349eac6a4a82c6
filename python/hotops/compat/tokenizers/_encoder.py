"""Makes `Encoding`s: the engine gives each text's ids, and the rest is applied here."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, chain, islice, pairwise
from typing import Any, TypeAlias

import numpy as np

from hotops._native import _C
from hotops.compat.tokenizers._encoding import Encoding, overflow_order, windows
from hotops.compat.tokenizers._runs import WHOLE, Run, Text
from hotops.tokenizer._inputs import checked_batch, is_table, thread_count
from hotops.tokenizer._lengths import Padding, Truncation
from hotops.tokenizer._post_processor import PostProcessor, SpecialSlot, TextSlot

# One sequence or a pair.
Row: TypeAlias = Sequence[Text | Encoding]


@dataclass(frozen=True)
class Encoder:
    """One call's options. Encodings keep them, so later edits of the tokenizer have no effect."""

    engine: _C.Tokenizer
    processor: PostProcessor
    truncation: Truncation | None
    padding: Padding | None
    split_special: bool
    add_special: bool

    def encode(self, sequence: Any, pair: Any, is_pretokenized: bool) -> Encoding:
        # In a batch, a list of two texts would be a pair.
        if not is_pretokenized and not isinstance(sequence, str):
            raise TypeError(f"sequence: expected a str, got {type(sequence).__name__}")
        input = sequence if pair is None else (sequence, pair)
        return self.encode_batch([input], is_pretokenized)[0]

    def encode_batch(self, inputs: Iterable[Any], is_pretokenized: bool) -> list[Encoding]:
        """An input is a sequence or a pair of them, and a sequence is a text or a list of words."""
        rows = [_sequences(each, is_pretokenized) for each in checked_batch("input", inputs)]
        sequences = tuple(chain.from_iterable(rows))
        texts = self._of_words(sequences) if is_pretokenized else self._of_strings(sequences)
        return self.post_process([tuple(islice(texts, len(row))) for row in rows])

    def post_process(self, rows: Sequence[Row]) -> list[Encoding]:
        """Truncates, adds special tokens and pads."""
        kept = self._kept_lengths(rows)
        encodings = [
            self._truncated(row, kept[i]) if i in kept else Encoding(self._laid_out(row))
            for i, row in enumerate(rows)
        ]
        if pad := self.padding:
            width = pad.width(max(map(len, encodings), default=0))
            for encoding in encodings:
                encoding.pad(width, pad.direction, pad.pad_id, pad.pad_type_id, pad.pad_token)
        return encodings

    def _of_strings(self, strings: tuple[str, ...]) -> Iterator[Text]:
        engine, split = self.engine, self.split_special
        lists = engine.encode_lists(strings, thread_count(None), False, split, False)
        for ids, string in zip(lists, strings, strict=True):
            yield Text(ids, engine, split, string)

    def _of_words(self, sequences: Sequence[Sequence[str]]) -> Iterator[Text]:
        engine, split = self.engine, self.split_special
        all_words = tuple(chain.from_iterable(sequences))
        ids, edges = engine.encode_packed(all_words, thread_count(None), False, split, False)
        counts = np.diff(edges)
        for begin, end in pairwise(accumulate(map(len, sequences), initial=0)):
            own = ids[edges[begin] : edges[end]].tolist()
            yield Text(own, engine, split, all_words[begin:end], counts[begin:end])

    def _kept_lengths(self, rows: Sequence[Row]) -> dict[int, list[int]]:
        """For each row that is cut, how many tokens remain of each of its sequences."""
        result: dict[int, list[int]] = {}
        if self.truncation is None:
            return result
        for size in (1, 2):
            if not (chosen := [i for i, row in enumerate(rows) if len(row) == size]):
                continue
            special_count = self.processor.special_count(size == 2, self.add_special)
            room = self.truncation.max_length - special_count
            if long := [i for i in chosen if sum(map(len, rows[i])) > room]:
                lengths = np.array([list(map(len, rows[i])) for i in long])
                kept = self.truncation.kept(lengths.T, special_count).T.tolist()
                result.update(zip(long, kept, strict=True))
        return result

    def _windows(self, row: Row, kept: list[int]) -> list[Iterator[slice]]:
        assert self.truncation
        stride, direction = self.truncation.stride, self.truncation.direction
        return [windows(len(text), kept[i], stride, direction) for i, text in enumerate(row)]

    def _truncated(self, row: Row, kept: list[int]) -> Encoding:
        firsts = list(map(next, self._windows(row, kept)))
        return Encoding(self._laid_out(row, firsts), partial(Encoder._overflow, self, row, kept))

    def _overflow(self, row: Row, kept: list[int]) -> list[Encoding]:
        choices = list(map(list, self._windows(row, kept)))
        firsts = [each[0] for each in choices]
        # The windows are combined in the order in which the template has the texts.
        layout = self.processor.layout(len(row) == 2, self.add_special)
        indices = [slot.index for slot in layout if isinstance(slot, TextSlot)]
        return [
            Encoding(self._laid_out(row, dict(zip(indices, picks, strict=True)), firsts))
            for picks in overflow_order([choices[index] for index in indices])
        ]

    def _laid_out(
        self,
        row: Row,
        parts: Sequence[slice] | Mapping[int, slice] = (WHOLE, WHOLE),
        firsts: Sequence[slice] | None = None,
    ) -> list[Run]:
        """`firsts` holds the first windows, if this row is one that overflows."""
        processor, runs = self.processor, []
        trim = processor.trim
        for slot in processor.layout(len(row) == 2, self.add_special):
            if isinstance(slot, SpecialSlot):
                runs.append(_special_run(slot.id, slot.token, slot.type_id))
                continue
            text, part = row[slot.index], parts[slot.index]
            overflowed = firsts and part is not firsts[slot.index]
            type_id = slot.overflow_type_id if overflowed else slot.type_id
            # Without a post-processor, `tokenizers` numbers only the first windows of a pair.
            is_numbered = processor.exists or (len(row) == 2 and not overflowed)
            sequence = slot.index if is_numbered else None
            if isinstance(text, Text):
                ids = text.ids if part is WHOLE else text.ids[part]
                runs.append(Run(ids, text, part, type_id, sequence, trim))
            else:
                labels: dict[str, Any] = {"type_id": type_id} if processor.exists else {}
                pieces = text._sliced(part)._runs or [Run.filler(0, "", 0, 0, 0)]
                runs += [run.derived(move=trim, sequence=sequence, **labels) for run in pieces]
        return runs


@lru_cache(maxsize=256)
def _special_run(id: int, token: str, type_id: int) -> Run:
    return Run.filler(id, token, type_id, 1, attention=1)


def _sequences(input: Any, is_pretokenized: bool) -> tuple[Any, ...]:
    if not is_pretokenized and isinstance(input, str):
        return (input,)
    if not isinstance(input, str | bytes) and isinstance(input, Iterable) and not is_table(input):
        items = tuple(input)
        are_texts = all(issubclass(kind, str) for kind in set(map(type, items)))
        if are_texts and is_pretokenized:
            return (items,)
        if are_texts and len(items) == 2:
            return items
        if is_pretokenized and len(items) == 2:
            first, second = (_sequences(item, True) for item in items)
            if len(first) == len(second) == 1:
                return first + second
    expected = "a list of words" if is_pretokenized else "a str"
    raise TypeError(f"input: expected {expected} or a pair of them, got {input!r:.80}")
