"""Maps .npy and .fvecs files into memory as tables of vectors."""

import io
import stat
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ROWS_PER_CHECK = 1 << 16
_MAX_HEADER_BYTES = 10_000


def open_vectors(path: Path) -> NDArray[Any]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError("expected a regular file, but this is a folder, device or pipe")
        if path.stat().st_size == 0:
            raise ValueError("the file is empty")
        if path.suffix.lower() == ".npy":
            return _open_npy(path)
        if path.suffix.lower() == ".fvecs":
            return _open_fvecs(path)
        raise ValueError("expected a name that ends in .npy or .fvecs")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _open_npy(path: Path) -> NDArray[Any]:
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
    return np.memmap(path, dtype, "r", start.tell(), (rows, columns), "F" if is_fortran else "C")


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


def _open_fvecs(path: Path) -> NDArray[Any]:
    """Each record is a little-endian int32 width, then that many float32 values."""
    size = path.stat().st_size
    with path.open("rb") as file:
        width = int.from_bytes(file.read(4), "little", signed=True)
    if width < 1 or size % (4 * (width + 1)) != 0:
        raise ValueError(
            f"not a whole .fvecs file: it starts with the width {width}, "
            f"but its {size} bytes aren't a whole number of such vectors"
        )
    records = np.memmap(path, "<i4", mode="r").reshape(-1, width + 1)
    for start in range(0, len(records), _ROWS_PER_CHECK):
        (others,) = np.nonzero(records[start : start + _ROWS_PER_CHECK, 0] != width)
        if len(others) > 0:
            row = start + others[0]
            raise ValueError(
                f"expected every vector to have {width} values, but row {row} has {records[row, 0]}"
            )
    return records[:, 1:].view("<f4")
