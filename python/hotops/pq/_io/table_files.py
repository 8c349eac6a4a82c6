"""Reads vectors from the columns of Parquet and Arrow files, a batch of rows at a time."""

import itertools
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa
from numpy.typing import NDArray

from hotops.data._tables import PARQUET_OPTIONS, arrow_file, arrow_stream
from hotops.pq._io.table_columns import Column, chosen_columns, side_by_side
from hotops.pq._io.vectors import Vectors, rows_in

# Takes the columns, the rows that are wanted and a hint of how many to decode at once. Yields
# batches that cover those rows, each after the number of its first row.
_Batches: TypeAlias = Callable[[list[Column], range, int], Generator[tuple[int, Any], None, None]]

_BATCH_VALUES = 1 << 21


def read_parquet(path: Path, names: Sequence[str]) -> Vectors:
    from pyarrow.parquet import ParquetFile  # It takes as long to import as the rest of pyarrow.

    with _opened(pa.OSFile, path) as raw, ParquetFile(raw) as file:
        schema, footer = file.schema_arrow, file.metadata
        sizes = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
        if sum(sizes) != footer.num_rows or min(sizes, default=0) < 0:
            raise ValueError(
                f"the footer claims {footer.num_rows:,} rows, but lists {sum(sizes):,}"
            )
    starts = [0, *itertools.accumulate(sizes)]

    def batches(
        columns: list[Column], rows: range, batch_rows: int
    ) -> Generator[tuple[int, Any], None, None]:
        chosen = [column.name for column in columns]

        def is_wanted(group: int) -> bool:
            return bool(rows_in(rows, starts[group], sizes[group]))

        # Thousands of footers would take much memory, so this one is read again.
        with _opened(pa.OSFile, path) as raw, ParquetFile(raw, **PARQUET_OPTIONS) as file:
            for wanted, run in itertools.groupby(range(len(sizes)), is_wanted):
                if not wanted:
                    continue
                groups = list(run)
                first, end = starts[groups[0]], starts[groups[-1] + 1]
                for batch in file.iter_batches(batch_rows, groups, chosen, use_threads=False):
                    yield first, batch
                    first += len(batch)
                if first != end:
                    raise ValueError(
                        f"the footer claims rows up to {end:,}, but there are {first:,}"
                    )

    return _vectors(schema, starts[-1], names, batches)


def read_arrow(path: Path, names: Sequence[str]) -> Vectors:
    """The file is mapped, so passing over a batch that isn't compressed reads only its header."""
    with _opened(pa.memory_map, path) as raw:
        if (file := arrow_file(raw)) is not None:
            schema, count = file.schema, file.count_rows()
            return _vectors(schema, count, names, _file_batches(path, schema.names))
        schema, stream = arrow_stream(raw)
        count = sum(map(len, stream))

    def batches(
        columns: list[Column], rows: range, batch_rows: int
    ) -> Generator[tuple[int, Any], None, None]:
        first = 0
        with _opened(pa.memory_map, path) as raw:
            for batch in arrow_stream(raw)[1]:
                yield first, batch
                first += len(batch)

    return _vectors(schema, count, names, batches)


def _file_batches(path: Path, all_names: list[str]) -> _Batches:
    starts = [0]  # The footer doesn't say where batches start, so the first pass notes that.

    def batches(
        columns: list[Column], rows: range, batch_rows: int
    ) -> Generator[tuple[int, Any], None, None]:
        chosen = {column.path[0] for column in columns}
        with _opened(pa.memory_map, path) as raw:
            file = arrow_file(
                raw, [place for place, name in enumerate(all_names) if name in chosen]
            )
            for number in range(file.num_record_batches):
                first, is_new = starts[number], number + 1 == len(starts)
                if is_new or rows_in(rows, first, starts[number + 1] - first):
                    batch = file.get_batch(number)
                    if is_new:
                        starts.append(first + len(batch))
                    yield first, batch

    return batches


def _vectors(schema: Any, count: int, names: Sequence[str], batches: _Batches) -> Vectors:
    if count == 0:  # pandas gives the columns of an empty table no type.
        return Vectors(0, None, lambda rows: iter(()))
    columns = chosen_columns(schema, names)
    with closing(batches(columns, range(1), 1)) as start:
        top = next((batch for _, batch in start if len(batch) > 0), None)
        if top is None:
            raise ValueError(f"the file claims {count:,} rows, but has none")
        widths = [column.width_in(top) for column in columns]
    batch_rows = max(1, _BATCH_VALUES // sum(widths))

    def read(rows: range) -> Iterator[NDArray[Any]]:
        with closing(batches(columns, rows, batch_rows)) as opened:
            for first, batch in opened:
                # An Arrow file may be one huge batch.
                for offset in range(0, len(batch), batch_rows):
                    if own := rows_in(rows, first + offset, min(batch_rows, len(batch) - offset)):
                        start, stop = offset + own[0], offset + own[-1] + 1
                        parts = [
                            column.rows(batch, start, stop, first, width)[:: rows.step]
                            for column, width in zip(columns, widths, strict=True)
                        ]
                        numbers = range(first + start, first + stop, rows.step)
                        yield side_by_side(columns, parts, numbers)
                if first + len(batch) > rows[-1]:
                    return

    return Vectors(count, sum(widths), read, tuple(column.name for column in columns))


@contextmanager
def _opened(opener: Callable[[Any], Any], path: Path) -> Iterator[Any]:
    with opener(os.fsencode(path)) as raw:
        yield raw
