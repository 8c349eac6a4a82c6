"""Cuts the blocks of a text file into chunks of whole records, for any thread to parse."""

from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from hotops.data._arrays import Texts, byte_tensor, is_utf8, take, texts_at
from hotops.data._blocks import encoding_advice, is_transcoded, with_lf
from hotops.data._source import Chunk, Documents, Fault, Source, UnreadableError, no_documents

# The columns of a table of records. See csrc/core/data/records.h.
BEGIN, END, LINE, CELLS = range(4)


class Records(NamedTuple):
    text: bytes
    table: NDArray[np.int64]
    size: int  # the bytes of `text` that hold whole records
    lines: int  # the line ends among those

    def where(self, rows: NDArray[np.bool_] | slice) -> "Records":
        return self._replace(table=self.table[rows])

    def record(self, index: int) -> bytes:
        return self.text[self.table[index, BEGIN] : self.table[index, END]]

    def texts(self, with_line_ends: bool = False) -> Texts:
        extra = np.array([0, with_line_ends], np.int64)
        bounds = (self.table[:, [BEGIN, END]] + extra).ravel()
        if len(bounds) <= 2:
            return texts_at(self.text, bounds if len(bounds) else [0])
        return take(texts_at(self.text, bounds), np.arange(0, len(bounds), 2))

    def fault(self, index: int, problem: object) -> Fault:
        """A stray quote can make one record of many, so the message says how far it reaches."""
        lines = self.record(index).rstrip().count(b"\n") + 1
        reach = f" (the record has {lines:,} lines)" if lines > 1 else ""
        return int(self.table[index, LINE]), f"{problem}{reach}"


Parser: TypeAlias = Callable[[Records], Documents]


def find_records(text: bytes, syntax: str, delimiter: str = "") -> Records:
    *found, has_cr = torch.ops.hotops._find_records(byte_tensor(text), syntax, delimiter)
    if has_cr:  # Looking for one in Python would hold the GIL.
        return find_records(with_lf(text), syntax, delimiter)
    table, size, lines = found
    return Records(text, table.numpy(), size, lines)


def overlong_chunk(source: Source) -> Chunk:
    """Stands for a line or a file that is too long to hold, if it is to be skipped."""
    if not source.options.skip_bad_records:
        raise UnreadableError(source.too_long)
    return Chunk(0, partial(no_documents, [(0, source.too_long)], 1))


def line_chunks(
    source: Source, blocks: Iterator[bytes], parse: Parser
) -> Generator[Chunk, None, None]:
    """Looks only at the end of each block, as a file's chunks are read one after another."""

    def chunk(pieces: list[bytes]) -> Chunk:
        size = sum(map(len, pieces))
        return Chunk(size, lambda: parse(find_records(b"".join(pieces), "lines")))

    held: list[bytes] = []
    held_size, limit = 0, source.options.max_document_bytes
    for block in blocks:
        if held_size > limit:  # The rest of a line that is too long.
            if (first := with_lf(block).find(b"\n")) < 0:
                continue
            block = block[first + 1 + block.startswith(b"\r\n", first) :]
            held, held_size = [], 0
        last = block.rfind(b"\n")
        if end := max(last, block.rfind(b"\r", last + 1)) + 1:
            # The parser ignores the incomplete line. Joining whole blocks releases the GIL.
            yield chunk([*held, block])
            held, held_size = [], 0
        held.append(block[end:])
        held_size += len(block) - end
        if held_size > limit:
            held = []
            yield overlong_chunk(source)
    if 0 < held_size <= limit:
        yield chunk([*held, b"\n"])


class RecordReader:
    """Yields records that may span lines, from blocks with LF line ends.

    Afterwards, `rest` is what follows the last whole record.
    """

    def __init__(
        self, source: Source, blocks: Iterator[bytes], syntax: str, delimiter: str = ""
    ) -> None:
        self.rest = b""
        self._source = source
        self._blocks = blocks
        self._syntax = syntax
        self._delimiter = delimiter

    def __iter__(self) -> Iterator[Records]:
        limit = self._source.options.max_document_bytes
        held: list[bytes] = []
        held_size = 0
        for block in self._blocks:
            held.append(block)
            held_size += len(block)
            # Looking again after every block would take quadratic time in a long record.
            if held_size >= min(len(self.rest), limit - len(self.rest)):
                yield self._records(held)
                held, held_size = [], 0
            # Its end is unknown, so it can't be skipped. The margin is for the space after it.
            if len(self.rest) > limit + self._source.chunk_bytes:
                cause = "" if self._syntax == "paragraphs" else ", unless a quote is not closed"
                raise UnreadableError(self._source.too_long + cause)
        yield self._records([*held, b"\n\n"])

    def _records(self, blocks: list[bytes]) -> Records:
        records = find_records(b"".join([self.rest, *blocks]), self._syntax, self._delimiter)
        self.rest = records.text[records.size :]
        return records


def screened(source: Source, records: Records) -> tuple[Records, list[Fault]]:
    """The records that are valid UTF-8 and not too long, and the faults of the others."""
    table = records.table
    is_bad = table[:, END] - table[:, BEGIN] > source.options.max_document_bytes
    faults = [(line, source.too_long) for line in table[is_bad, LINE].tolist()]
    if not is_utf8(texts_at(records.text, [0, records.size])):
        for index in np.flatnonzero(~is_bad).tolist():
            if fault := _undecodable(source, records.record(index), int(table[index, LINE])):
                faults.append(fault)
                is_bad[index] = True
                if not source.options.skip_bad_records:
                    is_bad[index:] = True
                    break
    return records.where(~is_bad) if faults else records, faults


def _undecodable(source: Source, record: bytes, line: int) -> Fault | None:
    text = record.decode(errors="surrogatepass" if is_transcoded(source) else "surrogateescape")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        column = error.start - text.rfind("\n", 0, error.start)
        problem = f"cannot decode byte 0x{ord(text[error.start]) & 0xFF:02X} in column {column}"
        return line + text.count("\n", 0, error.start), f"{problem}. {encoding_advice(source)}"
    return None
