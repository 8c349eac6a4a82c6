"""Reads JSON Lines, and JSON files that hold an array of objects or objects one after another.

pyarrow parses a chunk's records together. It doesn't say which one it refuses, and some of its
versions refuse what Python writes, such as NaN. So Python's `json` decides on those records.
"""

import json
import re
from collections.abc import Generator, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json as arrow_json

from hotops.data._arrays import (
    Texts,
    bytes_of,
    column_texts,
    is_utf8,
    joined,
    null_rows,
    take,
    texts_from,
)
from hotops.data._blocks import is_slow_to_read, peeked, read_blocks, with_lf, without_start
from hotops.data._records import BEGIN, END, LINE, RecordReader, Records, line_chunks, screened
from hotops.data._source import (
    Checksum,
    Chunk,
    Documents,
    Fault,
    Part,
    Source,
    UnreadableError,
    no_documents,
)

_START_BYTES = 1 << 16
# Records that pyarrow refuses are tried again in this many groups, until a group is this small.
_GROUPS = 16
# The value of a key that an object has twice, with different values.
_AMBIGUOUS = object()


def jsonl_parts(source: Source, checksum: Checksum) -> list[Part]:
    chunks = line_chunks(source, read_blocks(source, checksum), _Parser(source, "lines").parse)
    return [Part(chunks, is_slow_to_read(source))]


def json_parts(source: Source, checksum: Checksum) -> list[Part]:
    return [Part(_json_chunks(source, read_blocks(source, checksum)), is_slow_to_read(source))]


def _json_chunks(source: Source, blocks: Iterator[bytes]) -> Generator[Chunk, None, None]:
    start, blocks = peeked(map(with_lf, blocks), _START_BYTES)
    if bracket := re.match(rb"\s*\[", start):
        yield Chunk(0, partial(no_documents, [], bracket[0].count(b"\n")))
        blocks, syntax = without_start(blocks, bracket.end()), "json elements"
    elif re.match(rb"\s*(\{|\{.*[,{\[])[ \t]*\n", start):  # The first object goes on.
        syntax = "json values"
    else:
        yield from line_chunks(source, blocks, _Parser(source, "lines").parse)
        return
    reader, count = RecordReader(source, blocks, syntax), 0
    for records in reader:
        yield Chunk(records.size, partial(_Parser(source, syntax, count).parse, records))
        count += len(records.table)
    rest = reader.rest.strip()
    if bracket and rest.startswith(b"]") and rest != b"]":
        line = rest[: -len(rest[1:].lstrip())].count(b"\n")
        raise UnreadableError("expected the file to end after its JSON array", line)
    if rest != (b"]" if bracket else b""):
        raise UnreadableError("the JSON is cut short, or a quote or bracket in it is not closed")


class _Parser:
    def __init__(self, source: Source, syntax: str, earlier_records: int = 0) -> None:
        self._source = source
        self._options = source.options
        self._syntax = syntax
        self._earlier_records = earlier_records

    def parse(self, all_records: Records) -> Documents:
        records, faults = screened(self._source, all_records)
        if len(records.table) == 0:
            return no_documents(faults, records.lines)
        problems: dict[int, str] = {}
        texts = self._texts(records, problems, is_dense=not faults)
        lines = records.table[:, LINE]
        if texts.null_count:
            kept = np.flatnonzero(~null_rows(texts))
            texts, lines = take(texts, kept), lines[kept]
        faults += [self._fault(all_records, *problem) for problem in problems.items()]
        return Documents(texts, lines, faults, records.lines)

    def _texts(self, records: Records, problems: dict[int, str], is_dense: bool) -> Texts:
        """Null where a record has no document. `problems` says why, by the record's first byte."""
        count = len(records.table)
        if problems and not self._options.skip_bad_records:
            return pa.nulls(count, pa.large_binary())
        texts = self._parse_together(records, is_dense)
        if texts is not None:
            nulls = np.flatnonzero(null_rows(texts)).tolist()
            if all(self._parse_one(records, index, problems) is None for index in nulls):
                return texts
        if count <= _GROUPS:
            return texts_from([self._parse_one(records, index, problems) for index in range(count)])
        step = max(_GROUPS, -(-count // _GROUPS))
        groups = (records.where(slice(first, first + step)) for first in range(0, count, step))
        return pa.concat_arrays([self._texts(group, problems, is_dense) for group in groups])

    def _parse_together(self, records: Records, is_dense: bool) -> Texts | None:
        """`is_dense` says that no record has been taken out from between these."""
        table, fields = records.table, self._options.field
        if (np.frombuffer(records.text, np.uint8)[table[:, BEGIN]] != ord("{")).any():
            return None
        if is_dense and self._syntax != "json elements":
            data = pa.py_buffer(records.text)[int(table[0, BEGIN]) : int(table[-1, END])]
        else:
            data = bytes_of(records.texts())
        try:
            reading = arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1)
            parsed = arrow_json.read_json(pa.BufferReader(data), reading, _parsing(tuple(fields)))
            texts = joined([_column(parsed, field) for field in fields], self._options.separator)
        except (pa.ArrowException, OverflowError):
            return None
        # pyarrow doesn't go by lines, and some of its versions let an unpaired surrogate pass.
        return texts if len(texts) == len(table) and is_utf8(texts) else None

    def _parse_one(self, records: Records, index: int, problems: dict[int, str]) -> bytes | None:
        # Files that were joined end to end have byte-order marks on later lines too.
        text = records.record(index).decode().removeprefix("\ufeff").rstrip()
        if not text or (problems and not self._options.skip_bad_records):
            return None
        expected = "one JSON object a line" if self._syntax == "lines" else "a JSON object"
        try:
            record = json.loads(text, object_pairs_hook=_object)
            if not isinstance(record, dict):
                raise ValueError(f"expected {expected}, got {text!r:.60}")
            texts = (_field_text(record, field) for field in self._options.field)
            return self._options.separator.encode().join(texts)
        except json.JSONDecodeError as error:
            place = f"its line {error.lineno}, " * (error.lineno > 1) + f"column {error.colno}"
            near = text[max(0, error.pos - 20) : error.pos + 20]
            problem = f"expected {expected}: {error.msg} ({place}, near {near!r})"
        except RecursionError:
            problem = "the JSON is nested too deeply"
        except ValueError as error:
            problem = str(error)
        if self._source.format == "jsonl" and (text == "{" or text.startswith("[")):
            problem += ". For a JSON array or indented objects, pass --format json"
        problems[int(records.table[index, BEGIN])] = problem
        return None

    def _fault(self, records: Records, begin: int, problem: str) -> Fault:
        index = int(records.table[:, BEGIN].searchsorted(begin))
        if self._syntax == "json elements":  # A whole array is often on one line.
            problem = f"element {self._earlier_records + index + 1} of the array: {problem}"
        return records.fault(index, problem)


@cache
def _parsing(fields: tuple[str, ...]) -> Any:
    """Other fields are ignored, so their types may change from record to record."""
    paths = [[field] for field in fields] + [field.split(".") for field in fields]
    schema = pa.schema(list(_type_with(paths)))
    return arrow_json.ParseOptions(schema, unexpected_field_behavior="ignore")


def _type_with(paths: Sequence[Sequence[str]]) -> Any:
    if not all(paths):
        return pa.large_string()
    names = dict.fromkeys(path[0] for path in paths)
    return pa.struct({x: _type_with([path[1:] for path in paths if path[0] == x]) for x in names})


def _column(table: Any, field: str) -> Texts:
    """A key with dots in its name comes before a nested field."""
    first, *others = field.split(".")
    if not others:
        return column_texts(table[field])
    return column_texts(pc.coalesce(table[field], pc.struct_field(table[first], others)))


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        record |= {key: _AMBIGUOUS for key, value in pairs if value != record[key]}
    return record


def _field_text(record: dict[str, Any], field: str) -> bytes:
    path = field.split(".")
    if record.get(field) is not None or (field in record and path[0] not in record):
        path = [field]
    value: Any = record
    for key in path:
        if not isinstance(value, dict):
            break
        if key not in value:
            names = f"{list(value)!r:.200}" + f" on the way to {field!r}" * (len(path) > 1)
            has_records = any(
                isinstance(x, list) and x and isinstance(x[0], dict) for x in value.values()
            )
            advice = ". If a list holds the records, save that list alone" * has_records
            raise ValueError(f"no {key!r} among the fields {names}. Name the --field{advice}")
        value, path = value[key], path[1:]
    if value is _AMBIGUOUS:
        raise ValueError(f"{field!r} is there twice, with different values")
    if path or not isinstance(value, str):
        expected = "an object on the way to" if path else "text in"
        raise ValueError(f"expected {expected} {field!r}, got {json.dumps(value, default=str):.60}")
    try:
        return value.encode()
    except UnicodeEncodeError as error:
        code = ord(value[error.start])
        raise ValueError(f"{field!r} holds the unpaired surrogate \\u{code:04x}") from None
