"""The limits and checks of codewords and cluster centres."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

MAX_CODEWORDS = 256
MAX_CENTERS = 1_000_000
MAX_SEED = 2**63 - 1

_FLOAT32_MAX = np.finfo(np.float32).max


def checked_codewords(codewords: object) -> NDArray[np.float32]:
    """A float32 copy of finite codewords of shape [m, k, piece width]."""
    given = _as_numpy(codewords)
    if given.dtype.kind not in "biuf":
        raise TypeError(f"expected codewords to hold real numbers, but got {given.dtype}")
    if given.ndim != 3 or given.size == 0 or given.shape[1] > MAX_CODEWORDS:
        raise ValueError(
            f"expected codewords of shape [m, k, piece width] with k from 1 to {MAX_CODEWORDS}, "
            f"but got {list(given.shape)}"
        )
    usable = np.abs(given) <= _FLOAT32_MAX
    if not usable.all():
        subspace, index, _ = np.argwhere(~usable)[0]
        raise ValueError(f"codeword {index} of subspace {subspace} holds NaN or infinity")
    checked = np.array(given, dtype=np.float32, order="C")
    # Half of float32's range leaves room for rounding.
    if np.square(np.ptp(checked.astype(np.float64), axis=1)).sum() > _FLOAT32_MAX / 2:
        raise ValueError("the squared distances between the codewords would overflow float32")
    return checked


def checked_centers(centers: object, count: int, m: int, k: int) -> NDArray[np.uint8]:
    """A uint8 copy of `count` codes."""
    given = _as_numpy(centers)
    if given.dtype.kind not in "iu":
        raise TypeError(f"expected cluster_centers_ to hold integers, but got {given.dtype}")
    if given.shape != (count, m):
        raise ValueError(
            f"expected cluster_centers_ of shape [k, m] = [{count}, {m}], "
            f"but got {list(given.shape)}"
        )
    if given.min() < 0 or given.max() >= k:
        row, column = np.argwhere((given < 0) | (given >= k))[0]
        raise ValueError(
            f"expected codes from 0 to {k - 1}, "
            f"but row {row} of cluster_centers_ holds {given[row, column]}"
        )
    return np.array(given, dtype=np.uint8, order="C")


def _as_numpy(values: object) -> NDArray[Any]:
    if isinstance(values, Tensor):
        # NumPy has no bfloat16.
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    return np.asarray(values)
