"""Reads the files that hold nothing but vectors, as memory maps: .npy, .fvecs, .fbin and kin."""

import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotops.pq._io.vectors import Vectors, as_slice

_ROWS_PER_CHECK = 1 << 16
_MAX_HEADER_BYTES = 10_000


def read_npy(path: Path) -> Vectors:
    shape, is_fortran, dtype, offset = _npy_header(path)
    if len(shape) != 2 or shape[0] < 0 or shape[1] < 1 or dtype.kind not in "biuf":
        raise ValueError(
            "expected real numbers of shape [rows, columns], "
            f"but got {dtype!s:.80} of shape {list(shape)!s:.80}"
        )
    rows, columns = map(int, shape)
    return _read_matrix(path, offset, dtype, rows, columns, is_fortran)


def flat_npy_length(path: Path) -> int | None:
    """The length of a one-dimensional .npy file, such as one of labels. None for any other file."""
    if path.suffix.lower() != ".npy" or not path.is_file():
        return None
    try:
        shape = _npy_header(path)[0]
    except ValueError:
        return None
    return shape[0] if len(shape) == 1 else None


def _npy_header(path: Path) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
    """The shape, whether the order is Fortran's, the dtype and where the values start."""
    with path.open("rb") as file:
        start = io.BytesIO(file.read(_MAX_HEADER_BYTES))
    npy = np.lib.format
    # Version 3 differs from 2 only in how it encodes the names of a record's fields.
    readers = {
        1: npy.read_array_header_1_0,
        2: npy.read_array_header_2_0,
        3: npy.read_array_header_2_0,
    }
    try:
        return *readers[npy.read_magic(start)[0]](start), start.tell()
    except Exception as error:  # NumPy parses it as Python, which fails in many ways.
        raise ValueError(
            f"not a whole .npy file: its first {_MAX_HEADER_BYTES:,} bytes hold no valid header "
            f"({error!r:.200})"
        ) from None


def read_bin(dtype: str, path: Path) -> Vectors:
    """The row count and the width as little-endian uint32, then the values."""
    with path.open("rb") as file:
        header = file.read(8)
    if len(header) < 8 or header[4:] == bytes(4):
        raise ValueError(f"not a whole {path.suffix} file: it starts with no row count and width")
    rows, width = struct.unpack("<II", header)
    return _read_matrix(path, 8, np.dtype(dtype), rows, width, is_fortran=False)


def _read_matrix(
    path: Path, offset: int, dtype: np.dtype[Any], count: int, width: int, is_fortran: bool
) -> Vectors:
    claimed, held = count * width * dtype.itemsize, path.stat().st_size - offset
    # NumPy would read the first of several arrays in one file, and say nothing of the others.
    if claimed != held:
        advice = ". Give each array a file of its own" if held > claimed else ""
        raise ValueError(
            f"not a whole {path.suffix} file: its header claims {dtype} of shape {[count, width]}, "
            f"which takes {claimed:,} bytes, but {held:,} follow{advice}"
        )

    def read(rows: range) -> Iterator[NDArray[Any]]:
        table = np.memmap(path, dtype, "r", offset, (count, width), "F" if is_fortran else "C")
        yield table[as_slice(rows)]

    return Vectors(count, width, read)


def read_vecs(dtype: str, path: Path) -> Vectors:
    """Each record is a little-endian int32 width, then that many values."""
    size = path.stat().st_size
    with path.open("rb") as file:
        width = int.from_bytes(file.read(4), "little", signed=True)
    record_bytes = 4 + width * np.dtype(dtype).itemsize
    if width < 1 or size % record_bytes != 0:
        raise ValueError(
            f"not a whole {path.suffix} file: it starts with the width {width}, "
            f"but its {size} bytes aren't a whole number of such vectors"
        )
    checked: set[range] = set()

    def read(rows: range) -> Iterator[NDArray[Any]]:
        records = np.memmap(path, np.uint8, mode="r").reshape(-1, record_bytes)
        widths = records[:, :4].view("<i4")[:, 0]
        # Checking only the rows that are read spares each rank a pass over the whole file.
        if rows not in checked and _first_other(widths[as_slice(rows)], width) is not None:
            row = _first_other(widths, width)  # The records after this one start elsewhere.
            raise ValueError(
                f"expected every vector to have {width} values, but row {row} has {widths[row]}"
            )
        checked.add(rows)
        yield records[as_slice(rows), 4:].view(dtype)

    return Vectors(size // record_bytes, width, read)


def _first_other(widths: NDArray[Any], width: int) -> int | None:
    for start in range(0, len(widths), _ROWS_PER_CHECK):
        (others,) = np.nonzero(widths[start : start + _ROWS_PER_CHECK] != width)
        if len(others) > 0:
            return start + int(others[0])
    return None
