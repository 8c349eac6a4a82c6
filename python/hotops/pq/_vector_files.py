"""Maps .npy and .fvecs files into memory as tables of vectors."""

from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ROWS_PER_CHECK = 1 << 16


def open_vectors(path: Path) -> NDArray[Any]:
    try:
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
    try:
        vectors: NDArray[Any] = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, TokenError) as error:
        raise ValueError(f"not a whole .npy file of numbers ({error})") from None
    if vectors.ndim != 2 or vectors.dtype.kind not in "biuf":
        raise ValueError(
            "expected real numbers of shape [rows, columns], "
            f"but got {vectors.dtype} of shape {list(vectors.shape)}"
        )
    return vectors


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
