"""Reads the text columns of Parquet and Arrow files."""

import os
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hotops.data._arrays import column_texts, is_utf8, joined, null_rows, offsets_of, take
from hotops.data._blocks import check_signature
from hotops.data._compressed import DECOMPRESSORS
from hotops.data._source import Checksum, Chunk, Documents, Part, Source, UnreadableError

_TEXT_TYPE = re.compile("(large_)?(string|binary)(_view)?|null")
# The footer has only encoded sizes. Rows from a dictionary can be any number of times larger.
_MAX_BATCH_ROWS = 256
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
# Without the first two, a row group's whole column is read at once.
PARQUET_OPTIONS = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}


def parquet_parts(source: Source, checksum: Checksum) -> list[Part]:
    from pyarrow.parquet import ParquetFile  # It takes as long to import as the rest of pyarrow.

    with _opened(source, "Parquet") as raw, ParquetFile(raw) as file:
        metadata, file_bytes = file.metadata, raw.size()
        paths = [_column_path(file.schema_arrow, field) for field in source.options.field]
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]

    def check_rows(rows: int, claimed: int) -> None:
        if rows != claimed:
            field = source.options.field[0]
            raise ValueError(f"the footer claims {claimed:,} rows, but {field!r} has {rows:,}")

    def batches(run: list[int], first_row: int) -> Iterator[Any]:
        claimed = sum(groups[index].num_rows for index in run)
        size = sum(groups[index].total_byte_size for index in run)
        batch_rows = min(claimed // max(size // source.chunk_bytes, 1) + 1, _MAX_BATCH_ROWS)
        rows = 0
        with _opened(source) as raw, ParquetFile(raw, metadata=metadata, **PARQUET_OPTIONS) as file:
            for batch in file.iter_batches(batch_rows, run, source.options.field, False):
                rows += len(batch)
                # pyarrow reads only parts of the file, and out of order.
                checksum.keep_up(file_bytes * (first_row + rows) // max(metadata.num_rows, 1))
                yield batch
            check_rows(rows, claimed)
            if not run or run[-1] == len(groups) - 1:
                check_rows(first_row + rows, metadata.num_rows)

    parts, first_row = [], 0
    for run in _runs([group.total_byte_size for group in groups], source.chunk_bytes):
        parts.append(Part(_chunks(source, paths, batches(run, first_row)), is_slow=True))
        first_row += sum(groups[index].num_rows for index in run)
    return parts


def _runs(sizes: list[int], least: int) -> list[list[int]]:
    """The row groups' numbers, with small neighbours in one list."""
    runs: list[list[int]] = [[]]
    total = 0
    for index, size in enumerate(sizes):
        if total >= least:
            runs.append([])
            total = 0
        runs[-1].append(index)
        total += size
    return runs


def arrow_parts(source: Source, checksum: Checksum) -> list[Part]:
    with _opened(source, "Arrow") as raw:
        schema, _ = _arrow_batches(raw)
        paths = [_column_path(schema, field) for field in source.options.field]

    def batches() -> Iterator[Any]:
        with _opened(source) as raw:
            for whole in _arrow_batches(raw)[1]:
                batch = whole.select(list(dict.fromkeys(path[0] for path in paths)))
                _check_layout(batch)
                checksum.keep_up(raw.tell())
                step = source.chunk_bytes * len(batch) // max(batch.nbytes, 1) + 1
                yield from (batch.slice(first, step) for first in range(0, len(batch), step))

    return [Part(_chunks(source, paths, batches()), is_slow=False)]


def _arrow_batches(raw: Any) -> tuple[Any, Iterable[Any]]:
    if (file := arrow_file(raw)) is None:
        return arrow_stream(raw)
    return file.schema, map(file.get_batch, range(file.num_record_batches))


def arrow_file(raw: Any, fields: list[int] | None = None) -> Any:
    """A reader of Arrow's file format, which is also called Feather. None for the stream format."""
    if raw.read_at(6, 0) != b"ARROW1":
        return None
    raw.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
    return pa.ipc.open_file(raw, options=options)


def arrow_stream(raw: Any) -> tuple[Any, Iterator[Any]]:
    """The schema and the batches."""
    raw.seek(0)
    try:
        stream = pa.ipc.open_stream(raw, options=pa.ipc.IpcReadOptions(use_threads=False))
    except (pa.ArrowInvalid, OSError) as error:
        raise ValueError(f"this is not an Arrow file, or it is damaged: {error}") from None

    def batches() -> Iterator[Any]:
        yield from stream
        # pyarrow stops without complaint at a cut between batches, and at the first stream's end.
        if raw.tell() != raw.size():
            raise ValueError("expected the file to end after its Arrow stream")
        if raw.read_at(len(_END_OF_STREAM), raw.size() - len(_END_OF_STREAM)) != _END_OF_STREAM:
            raise ValueError("the Arrow stream is cut short")

    return stream.schema, batches()


def _check_layout(batch: Any) -> None:
    """An Arrow file's offsets are used as they are stored, so damaged ones would crash."""
    for column in batch.columns:
        try:
            column.validate(full=True)
        except pa.ArrowInvalid as error:
            if "UTF8" not in str(error):  # That is found again later, with its row.
                raise


@contextmanager
def _opened(source: Source, kind: str | None = None) -> Iterator[Any]:
    try:
        if kind and (not source.path.is_file() or source.path.suffix.lower() in DECOMPRESSORS):
            raise ValueError(f"{kind} can't be read from a pipe or a compressed file. Unpack it")
        with pa.OSFile(os.fsencode(source.path)) as raw:
            if kind:
                check_signature(raw.read(256), kind)
            yield raw
    except (pa.ArrowException, OSError, ValueError) as error:
        raise UnreadableError(error, None) from None


def _column_path(schema: Any, field: str) -> list[str]:
    """A column with dots in its name comes before a nested field."""
    path = [field] if field in schema.names else field.split(".")
    kind = pa.struct(list(schema))
    for name in path:
        if not pa.types.is_struct(kind):
            raise ValueError(f"expected a struct on the way to {field!r}, got {kind}")
        names = [column.name for column in kind]
        if names.count(name) != 1:
            raise ValueError(
                f"expected one {name!r} among the columns {names!r:.200}. Name the --field"
            )
        kind = kind.field(name).type
    if not _TEXT_TYPE.fullmatch(str(kind.value_type if pa.types.is_dictionary(kind) else kind)):
        raise ValueError(f"expected text in {field!r}, got {kind}")
    return path


def _chunks(
    source: Source, paths: list[list[str]], batches: Iterator[Any]
) -> Generator[Chunk, None, None]:
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        size += batch.nbytes
        if 2 * size >= source.chunk_bytes:
            yield Chunk(size, partial(_parse, source, paths, held))
            held, size = [], 0
    if held:
        yield Chunk(size, partial(_parse, source, paths, held))


def _parse(source: Source, paths: list[list[str]], batches: list[Any]) -> Documents:
    table = pa.Table.from_batches(batches)
    columns = [
        column_texts(pc.struct_field(table[first], others) if others else table[first])
        for first, *others in paths
    ]
    texts = joined(columns, source.options.separator)
    problems: dict[int, str] = {}
    is_long = np.diff(offsets_of(texts)) > source.options.max_document_bytes
    problems |= dict.fromkeys(np.flatnonzero(is_long).tolist(), source.too_long)
    for field, column in zip(source.options.field, columns, strict=True):
        nulls = np.flatnonzero(null_rows(column)).tolist()
        problems |= dict.fromkeys(nulls, f"expected text in {field!r}, got null")
    if not is_utf8(texts):
        for row, text in enumerate(texts.to_pylist()):
            try:
                (text or b"").decode()
            except UnicodeDecodeError as error:
                problems[row] = f"invalid UTF-8 at byte {error.start}"
    rows = np.arange(len(texts))
    if problems:
        rows = np.delete(rows, list(problems))
        texts = take(texts, rows)
    return Documents(texts, rows, list(problems.items()), len(table))
