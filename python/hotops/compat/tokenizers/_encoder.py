"""Makes `Encoding`s: the engine gives each text's ids, and the rest is applied here."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from typing import Any

import numpy as np

from hotops._native import _C
from hotops.compat.tokenizers._encoding import Details, Encoding, Run, overflow_order, windows
from hotops.tokenizer._arguments import checked_batch, thread_count
from hotops.tokenizer._lengths import Padding, Truncation
from hotops.tokenizer._post_processor import PostProcessor, SpecialSlot, TextSlot


@dataclass(frozen=True)
class Encoder:
    """One call's options. Its encodings keep it, so a later change of the tokenizer misses them."""

    engine: _C.Tokenizer
    processor: PostProcessor
    truncation: Truncation | None
    padding: Padding | None
    split_special: bool
    add_special: bool

    def encode(self, inputs: Iterable[Any], is_pretokenized: bool) -> list[Encoding]:
        """An input is a sequence or a pair of them, and a sequence is a text or a list of words."""
        rows = [_sequences(each, is_pretokenized) for each in checked_batch("input", inputs)]
        sequences = list(chain.from_iterable(rows))
        texts = tuple(chain.from_iterable(sequences) if is_pretokenized else sequences)
        ids = iter(
            self.engine.encode_lists(texts, thread_count(None), False, self.split_special, False)
        )
        if is_pretokenized:
            runs = (
                Run(list(chain(*islice(ids, len(words)))), partial(self._trace_words, words))
                for words in sequences
            )
        else:
            runs = (Run(next(ids), partial(self._trace, text)) for text in sequences)
        return self.post_process([[[next(runs)] for _ in row] for row in rows])

    def post_process(self, rows: list[list[Sequence[Run]]]) -> list[Encoding]:
        """Truncates, adds special tokens and pads. A row has the runs of one sequence or two."""
        filler = cache(lambda slot: Run.filler(slot.id, slot.token, slot.type_id, 1, attention=1))
        layouts = cache(
            lambda is_pair: [
                filler(slot) if isinstance(slot, SpecialSlot) else slot
                for slot in self.processor.layout(is_pair, self.add_special)
            ]
        )
        encodings = [
            self._encoding(row, kept, layouts(len(row) == 2))
            for row, kept in zip(rows, self._kept_lengths(rows), strict=True)
        ]
        if pad := self.padding:
            width = pad.width(max(map(len, encodings), default=0))
            for encoding in encodings:
                encoding.pad(width, pad.direction, pad.pad_id, pad.pad_type_id, pad.pad_token)
        return encodings

    def _kept_lengths(self, rows: list[list[Sequence[Run]]]) -> list[list[int] | None]:
        """None for a row that stays whole."""
        result: list[list[int] | None] = [None] * len(rows)
        for size in (1, 2):
            if self.truncation and (
                chosen := [i for i, row in enumerate(rows) if len(row) == size]
            ):
                lengths = np.array([[len(Encoding(runs)) for runs in rows[i]] for i in chosen])
                special_count = self.processor.special_count(size == 2, self.add_special)
                kept = self.truncation.kept(lengths.T, special_count).T
                for i in np.flatnonzero((kept != lengths).any(axis=1)):
                    result[chosen[i]] = kept[i].tolist()
        return result

    def _encoding(
        self, row: list[Sequence[Run]], kept: list[int] | None, layout: list[Run | TextSlot]
    ) -> Encoding:
        if kept is None or self.truncation is None:
            return Encoding(self._laid_out(layout, [(runs, False) for runs in row]))
        cut = self.truncation
        wholes = [Encoding(runs) for runs in row]
        parts = [
            windows(len(whole), count, cut.stride, cut.direction)
            for whole, count in zip(wholes, kept, strict=True)
        ]
        firsts = [
            (whole._sliced(next(each))._runs, False)
            for whole, each in zip(wholes, parts, strict=True)
        ]

        def overflow() -> list[Encoding]:
            choices = [
                [first, *((whole._sliced(part)._runs, True) for part in each)]
                for first, whole, each in zip(firsts, wholes, parts, strict=True)
            ]
            # The windows are combined in the order in which the template has the texts.
            indices = [slot.index for slot in layout if isinstance(slot, TextSlot)]
            order = overflow_order([choices[index] for index in indices])
            return [
                Encoding(self._laid_out(layout, dict(zip(indices, picks, strict=True))))
                for picks in order
            ]

        return Encoding(self._laid_out(layout, firsts), overflow)

    def _laid_out(self, layout: list[Run | TextSlot], texts: Any) -> list[Run]:
        """`texts[index]` is a text's runs, and whether they are a window that overflowed."""
        row = []
        is_numbered = self.processor.exists or len(texts) == 2
        for slot in layout:
            if isinstance(slot, Run):
                row.append(slot)
                continue
            runs, overflowed = texts[slot.index]
            type_id = slot.overflow_type_id if overflowed else slot.type_id
            sequence = slot.index if is_numbered else None
            for run in runs or [_EMPTY]:
                row.append(run.relabelled(type_id, sequence, self.processor.trimmed))
        return row

    def _trace(self, text: str) -> Details:
        return Details(*self.engine.trace(text, self.split_special)[1:])

    def _trace_words(self, words: Sequence[str]) -> Details:
        traces = [self._trace(word) for word in words]
        return Details(
            [token for trace in traces for token in trace.tokens],
            [pair for trace in traces for pair in trace.offsets],
            [i for i, trace in enumerate(traces) for _ in trace.tokens],
        )


_EMPTY = Run([], lambda: Details([], [], []))


def _sequences(input: Any, is_pretokenized: bool) -> tuple[Any, ...]:
    if not is_pretokenized and isinstance(input, str):
        return (input,)
    if not isinstance(input, str | bytes) and isinstance(input, Iterable):
        items = tuple(input)
        are_texts = all(isinstance(item, str) for item in items)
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
