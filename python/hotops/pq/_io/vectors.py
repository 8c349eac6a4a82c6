"""What the reader of any format says about a file of vectors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray


@dataclass(frozen=True)
class Vectors:
    count: int
    width: int | None  # None if the file has no row that would tell
    # Yields the rows of a range that isn't empty. The file is open only while it does.
    read: Callable[[range], Iterator[NDArray[Any]]]
    columns: tuple[str, ...] = ()  # the names of those that are read, if this is a table


def rows_in(rows: range, first: int, count: int) -> range:
    """Those of `rows` that are among the `count` rows from `first` on, counted from `first`."""
    start = rows.start - first
    return range(
        start if start >= 0 else start % rows.step, min(rows.stop - first, count), rows.step
    )


def as_slice(rows: range) -> slice:
    return slice(rows.start, rows.stop, rows.step)
