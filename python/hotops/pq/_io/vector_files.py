"""Reads .npy and .fvecs files as memory-mapped tables of vectors.

A format is one function in `_READERS`. It checks a file and returns a function that maps it.
"""

import io
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hotops.pq._io.source import UnusableRowError

_Mapper: TypeAlias = Callable[[], NDArray[Any]]

_ROWS_PER_CHECK = 1 << 16
_MAX_HEADER_BYTES = 10_000


class VectorFiles:
    """Files that are read in order as one table.

    A memory map holds a file descriptor, so each file is mapped only while it is being read.
    """

    def __init__(self, paths: list[Path]) -> None:
        self._files = [_VectorFile(path) for path in paths]
        self.shapes = [file.shape for file in self._files]
        self.width = self.shapes[0][1]
        for path, (_, width) in zip(paths, self.shapes, strict=True):
            if width != self.width:
                raise ValueError(
                    f"{path}: expected {self.width} columns as in {paths[0]}, but got {width}"
                )
        self._starts = np.cumsum([0, *(rows for rows, _ in self.shapes)])
        self.count = int(self._starts[-1])

    def chunks(self, rows: range) -> Callable[[], Iterator[NDArray[Any]]]:
        """A source of chunks that holds `rows`, which are numbered through all the files."""

        def read() -> Iterator[NDArray[Any]]:
            if not rows:
                yield np.empty((0, self.width), np.uint8)
            for file, first_row in zip(self._files, self._starts.tolist(), strict=False):
                start, stop = rows.start - first_row, min(rows.stop - first_row, file.shape[0])
                start = start if start >= 0 else start % rows.step
                if start < stop:
                    yield file.map()[start : stop : rows.step]
                    file.check_unchanged()

        return read

    @contextmanager
    def naming_bad_rows(self, rows: range) -> Iterator[None]:
        """Turns an error about a row of `chunks(rows)` into one that names its file."""
        try:
            yield
        except UnusableRowError as error:
            row = rows[error.row]
            index = self._starts.searchsorted(row, side="right") - 1
            raise ValueError(
                f"{self._files[index].path}: row {row - self._starts[index]} holds {error.content}"
            ) from None


class _VectorFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._version = self._current_version()
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise ValueError("expected a regular file, but this is a folder, device or pipe")
            if path.stat().st_size == 0:
                raise ValueError("the file is empty")
            if path.suffix.lower() not in _READERS:
                raise ValueError(f"expected a name that ends in {' or '.join(_READERS)}")
            self._map = _READERS[path.suffix.lower()](path)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        self.shape: tuple[int, ...] = self.map().shape

    def map(self) -> NDArray[Any]:
        self.check_unchanged()
        return self._map()

    def check_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise ValueError(f"{self.path}: the file changed while the job was reading it")

    def _current_version(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns


def _read_npy(path: Path) -> _Mapper:
    with path.open("rb") as file:
        start = io.BytesIO(file.read(_MAX_HEADER_BYTES))
    shape, is_fortran, dtype = _npy_header(start)
    if len(shape) != 2 or shape[0] < 0 or shape[1] < 1 or dtype.kind not in "biuf":
        raise ValueError(
            "expected real numbers of shape [rows, columns], "
            f"but got {dtype!s:.80} of shape {list(shape)!s:.80}"
        )
    rows, columns = map(int, shape)
    claimed, held = rows * columns * dtype.itemsize, path.stat().st_size - start.tell()
    # NumPy would read the first of several arrays in one file, and say nothing of the others.
    if claimed != held:
        advice = ". Give each array a file of its own" if held > claimed else ""
        raise ValueError(
            f"not a whole .npy file: its header claims {dtype} of shape {[rows, columns]}, which "
            f"takes {claimed:,} bytes, but {held:,} follow{advice}"
        )
    offset = start.tell()
    return lambda: np.memmap(path, dtype, "r", offset, (rows, columns), "F" if is_fortran else "C")


def _npy_header(start: io.BytesIO) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    npy = np.lib.format
    # Version 3 differs from 2 only in how it encodes the names of a record's fields.
    readers = {
        1: npy.read_array_header_1_0,
        2: npy.read_array_header_2_0,
        3: npy.read_array_header_2_0,
    }
    try:
        return readers[npy.read_magic(start)[0]](start)
    except Exception as error:  # NumPy parses it as Python, which fails in many ways.
        raise ValueError(
            f"not a whole .npy file: its first {_MAX_HEADER_BYTES:,} bytes hold no valid header "
            f"({error!r:.200})"
        ) from None


def _read_fvecs(path: Path) -> _Mapper:
    """Each record is a little-endian int32 width, then that many float32 values."""
    size = path.stat().st_size
    with path.open("rb") as file:
        width = int.from_bytes(file.read(4), "little", signed=True)
    if width < 1 or size % (4 * (width + 1)) != 0:
        raise ValueError(
            f"not a whole .fvecs file: it starts with the width {width}, "
            f"but its {size} bytes aren't a whole number of such vectors"
        )

    def map_records() -> NDArray[Any]:
        return np.memmap(path, "<i4", mode="r").reshape(-1, width + 1)

    records = map_records()
    for start in range(0, len(records), _ROWS_PER_CHECK):
        (others,) = np.nonzero(records[start : start + _ROWS_PER_CHECK, 0] != width)
        if len(others) > 0:
            row = start + others[0]
            raise ValueError(
                f"expected every vector to have {width} values, but row {row} has {records[row, 0]}"
            )
    return lambda: map_records()[:, 1:].view("<f4")


_READERS: dict[str, Callable[[Path], _Mapper]] = {".npy": _read_npy, ".fvecs": _read_fvecs}
