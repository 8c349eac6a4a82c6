"""Reads CSV and TSV files whose first row names the columns."""

import codecs
import csv
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv as arrow_csv

from hotops.data._arrays import bytes_of, column_texts, flags_of, joined, offsets_of, take
from hotops.data._blocks import peeked, read_blocks, with_lf
from hotops.data._records import (
    BEGIN,
    CELLS,
    END,
    LINE,
    RecordReader,
    Records,
    find_records,
    screened,
)
from hotops.data._source import (
    Checksum,
    Chunk,
    Documents,
    Part,
    Source,
    UnreadableError,
    no_documents,
)

_HEADER_BYTES = 1 << 16
_DELIMITERS = ",\t;|"
_QUOTING_ADVICE = "Double each quote inside a quoted cell, or pass --no-quoting if none is quoted"
_AMBIGUITY = (
    "the lines between these quotes could be rows of their own. Pass --no-quoting if they are, "
    "or --delimiter '\\t' if they are one cell"
)


@dataclass(frozen=True)
class _Header:
    text: bytes
    line: int
    delimiter: str
    names: list[str]
    columns: list[int]  # of the fields


def csv_parts(source: Source, checksum: Checksum) -> list[Part]:
    return [Part(_chunks(source, map(with_lf, read_blocks(source, checksum))), is_slow=True)]


def _chunks(source: Source, blocks: Iterator[bytes]) -> Generator[Chunk, None, None]:
    start, blocks = peeked(blocks, _HEADER_BYTES)
    if len(start) < _HEADER_BYTES and not start.strip():
        return
    header = _header(source, start if len(start) == _HEADER_BYTES else start + b"\n")
    reader = RecordReader(source, blocks, _syntax(source), header.delimiter)
    follows_header = False
    for records in reader:
        rows = records if follows_header else records.where(slice(1, None))
        follows_header |= len(records.table) > 0
        yield Chunk(records.size, partial(_parse, source, header, rows))
    if reader.rest:
        raise UnreadableError(f"the file is cut short, or a quote is not closed. {_QUOTING_ADVICE}")


def _syntax(source: Source) -> str:
    return "unquoted csv" if source.options.no_quoting else "csv"


def _header(source: Source, start: bytes) -> _Header:
    """Without --delimiter, the right one is that which gives the fields a column each."""
    usual = "\t" if ".tsv" in map(str.lower, source.path.suffixes) else ","
    quoting: Any = csv.QUOTE_NONE if source.options.no_quoting else csv.QUOTE_MINIMAL
    refusals = [(0, 0, f"expected a header row in the first {_HEADER_BYTES:,} bytes")]
    for delimiter in source.options.delimiter or usual + _DELIMITERS:
        first = find_records(start, _syntax(source), delimiter).where(slice(1))
        if len(first.table) == 0:
            continue
        text, line = first.record(0), int(first.table[0, LINE])
        if faults := screened(source, first)[1]:
            raise UnreadableError(faults[0][1], faults[0][0])
        cells = [text.decode().replace("\0", "\ufffd")]  # Python 3.10's reader refuses a NUL.
        names = next(csv.reader(cells, delimiter=delimiter, quoting=quoting))
        try:
            columns = [_column_of(field, names) for field in source.options.field]
            return _Header(text, line, delimiter, names, columns)
        except ValueError as error:
            refusals.append((len(names), line, str(error)))
    _, line, problem = max(refusals, key=lambda refusal: refusal[0])
    raise UnreadableError(problem, line)


def _column_of(field: str, names: list[str]) -> int:
    """People type headers, so case and spaces count only if a name is there exactly."""
    found = [index for index, name in enumerate(names) if name == field] or [
        index for index, name in enumerate(names) if name.strip().casefold() == field.casefold()
    ]
    if len(found) != 1:
        raise ValueError(
            f"expected one {field!r} among the columns {names!r:.200}. The first row must name "
            "the columns: remove any rows above that, or name the --field or the --delimiter"
        )
    if found[0] > 0 and (name := names[found[0]]) != field and name.startswith(" "):
        raise ValueError(
            f"a space follows the delimiter before {field!r}, and would be part of each text. "
            f"Save the file without those spaces, or keep them with --field {name!r}"
        )
    return found[0]


def _parse(source: Source, header: _Header, records: Records) -> Documents:
    records, faults = screened(source, _without_repeated_headers(header, records))
    cells, width = records.table[:, CELLS], len(header.names)
    for index in np.flatnonzero(cells != width).tolist():
        problem = (
            f"expected the header's {width} cells, got {cells[index]}. "
            f"A cell that holds {header.delimiter!r} or a line end must be in quotes"
            if cells[index]
            else f"text follows a closing quote. {_QUOTING_ADVICE}"
        )
        faults.append(records.fault(index, problem))
        if not source.options.skip_bad_records:
            break
    records = records.where(cells == width)
    is_ambiguous = _may_be_several_rows(source, header, records)
    faults += [records.fault(index, _AMBIGUITY) for index in np.flatnonzero(is_ambiguous).tolist()]
    records = records.where(~is_ambiguous)
    if len(records.table) == 0:
        return no_documents(faults, records.lines)
    data = bytes_of(records.texts(with_line_ends=True))
    if data[:3].to_pybytes() == codecs.BOM_UTF8:  # pyarrow drops one, but this one is text.
        data = codecs.BOM_UTF8 + data.to_pybytes()
    wanted = list(map(str, header.columns))
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(data),
            arrow_csv.ReadOptions(
                use_threads=False,
                block_size=len(data) + 1,
                column_names=list(map(str, range(width))),
            ),
            arrow_csv.ParseOptions(
                delimiter=header.delimiter,
                quote_char=False if source.options.no_quoting else '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
            ),
            arrow_csv.ConvertOptions(
                include_columns=sorted(set(wanted)),
                column_types=dict.fromkeys(wanted, pa.large_binary()),
            ),
        )
    except (pa.ArrowException, OverflowError) as error:
        raise UnreadableError(f"cannot read from here on: {error}") from None
    columns = [column_texts(table[name]) for name in wanted]
    texts = joined(columns, source.options.separator)
    # Like a blank line, a row without text gives no document. Rows of totals and units are such.
    rows = np.flatnonzero(np.sum([np.diff(offsets_of(column)) for column in columns], axis=0))
    if len(rows) < len(texts):
        texts = take(texts, rows)
    return Documents(texts, records.table[rows, LINE], faults, records.lines)


def _may_be_several_rows(source: Source, header: _Header, records: Records) -> NDArray[np.bool_]:
    """In the many TSV files without quoting, two quotes would join the rows between them."""
    if header.delimiter != "\t" or len(header.names) == 1 or source.options.delimiter:
        return np.zeros(len(records.table), np.bool_)
    row = r"[^\t\n]+" + r"\t[^\t\n]*" * (len(header.names) - 1)
    return flags_of(pc.match_substring_regex(records.texts(), rf"^{row}(\n+{row})+$"))


def _without_repeated_headers(header: _Header, records: Records) -> Records:
    """Files that were joined end to end have them. With one column, such a row may be a text."""
    if len(header.names) == 1:
        return records
    is_kept = np.ones(len(records.table), np.bool_)
    text, ends = np.frombuffer(records.text, np.uint8), records.table[:, END]
    for expected in header.text, "\ufeff".encode() + header.text:
        rows = np.flatnonzero(ends - records.table[:, BEGIN] == len(expected))
        found = text[ends[rows, None] + np.arange(-len(expected), 0)]
        is_kept[rows] = (found != np.frombuffer(expected, np.uint8)).any(axis=1)
    return records.where(is_kept)
