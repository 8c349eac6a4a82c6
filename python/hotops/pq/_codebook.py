"""Checks of codewords and cluster centres, and the codewords in the form that the kernels read.

Codewords are float32, unless float32 can't tell them apart. Then they are float64, and the kernels
get a rescaled copy, which depends on nothing but the codewords.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotops.pq._rescaling import (
    FLOAT64_NOISE,
    HUGE,
    MAX_VALUE,
    SMALLEST_DIFFERENCE,
    TINY,
    Rescaling,
    check_fits_float64,
    medians_and_spreads,
    scale_for,
)

MAX_CODEWORDS = 256
MAX_CENTERS = 1_000_000
MAX_SEED = 2**63 - 1

_FLOAT32_MAX = torch.finfo(torch.float32).max


def checked_codewords(codewords: object) -> Tensor:
    """A copy on the CPU of an encoder's own codewords: float64 if they are or need to be."""
    given = _checked_array(codewords)
    if given.dtype == np.float32 and _are_ordinary(given):
        return torch.from_numpy(np.array(given, order="C"))
    wide = torch.from_numpy(np.array(given, dtype=np.float64, order="C"))
    return wide if given.dtype == np.float64 or _rescaling_helps(wide) else wide.float()


def imported_codewords(codewords: object) -> Tensor:
    """A copy on the CPU of codewords from elsewhere: float32 if that keeps them apart."""
    wide = torch.from_numpy(np.array(_checked_array(codewords), dtype=np.float64, order="C"))
    chosen = wide if _rescaling_helps(wide) else wide.float()
    # Two of 256 random codewords can merge by chance, and then either is a good code.
    if (merged := _count_in_kernels(chosen) < 0.9 * _count_in_float64(wide)).any():
        raise ValueError(
            f"float32 would merge the codewords of subspace {merged.argmax()}, even after "
            "shifting and scaling them: some lie too close together for how far apart others are"
        )
    return chosen


def _checked_array(codewords: object) -> NDArray[Any]:
    given = _as_numpy(codewords)
    if given.dtype.kind not in "biuf":
        raise TypeError(f"expected codewords to hold real numbers, but got {given.dtype}")
    if given.ndim != 3 or given.size == 0 or given.shape[1] > MAX_CODEWORDS:
        raise ValueError(
            f"expected codewords of shape [m, k, piece width] with k from 1 to {MAX_CODEWORDS}, "
            f"but got {list(given.shape)}"
        )
    check_fits_float64("codewords", given)
    usable = np.abs(given, dtype=np.float64) <= MAX_VALUE
    if not usable.all():
        subspace, index, _ = np.argwhere(~usable)[0]
        raise ValueError(
            f"codeword {index} of subspace {subspace} holds NaN, infinity or a value beyond "
            f"±{MAX_VALUE:.0e}"
        )
    return given


def for_encoding(codewords: Tensor, device: torch.device) -> tuple[Tensor, Rescaling | None]:
    """float32 codewords, and the rescaling that rows need before they are compared with them."""
    if codewords.dtype == torch.float32:
        return codewords.to(device), None
    rows, m = as_rows(codewords), len(codewords)
    rescaling = Rescaling.around(rows, m)
    return as_codewords(rescaling.apply(rows), m).to(device), rescaling.to(device)


def for_clustering(codewords: Tensor) -> tuple[Tensor, float]:
    """float32 codewords, and how many times further apart they are than the real ones."""
    if codewords.dtype == torch.float32:
        return codewords, 1.0
    offsets, scales = Rescaling.around(as_rows(codewords), len(codewords))
    shifted = codewords - offsets[:, None]
    # A distance is a sum over the subspaces, so all of them need the same scale.
    scale = 1.0 if (scales == 1).all() else float(scale_for(shifted.abs().amax()))
    return (shifted * scale).float(), scale


def as_rows(codewords: Tensor) -> Tensor:
    """[m, k, piece width] as k vectors of the full width."""
    return codewords.transpose(0, 1).flatten(1)


def as_codewords(rows: Tensor, m: int) -> Tensor:
    return rows.reshape(len(rows), m, -1).transpose(0, 1).contiguous()


def _are_ordinary(codewords: NDArray[np.float32]) -> bool:
    """A quick test that no value is huge, and that no column is on a tiny scale."""
    magnitudes = np.abs(codewords)
    has_tiny = ((magnitudes > 0) & (magnitudes < TINY)).any(1)
    # In a column with ordinary values too, differences that underflow are only rounding noise.
    is_small = magnitudes.max(1) < SMALLEST_DIFFERENCE / FLOAT64_NOISE
    return bool(magnitudes.max() < HUGE and not (has_tiny & is_small).any())


def _rescaling_helps(codewords: Tensor) -> bool:
    """Whether plain float32 would overflow on these float64 codewords, blur them or merge them."""
    rounded = codewords.float()
    # Half of float32's range leaves room for rounding.
    if not rounded.isfinite().all() or _ranges(codewords).square().sum() > _FLOAT32_MAX / 2:
        return True
    errors = as_rows((rounded - codewords).abs()).amax(0)
    _, spreads = medians_and_spreads(as_rows(codewords))
    if ((errors > spreads / 1024) & (spreads > 0)).any():
        return True
    return bool((_count_in_kernels(codewords) > _count_in_kernels(rounded)).any())


def _count_in_kernels(codewords: Tensor) -> NDArray[np.int64]:
    """How many codewords of each subspace the kernels can tell apart."""
    narrowed, _ = for_encoding(codewords, codewords.device)
    return _count_distinct(narrowed.double(), SMALLEST_DIFFERENCE)


def _count_in_float64(codewords: Tensor) -> NDArray[np.int64]:
    """How many codewords of each subspace differ by more than float64's rounding noise."""
    return _count_distinct(codewords, _ranges(codewords) * FLOAT64_NOISE)


def _count_distinct(codewords: Tensor, step: Tensor | float) -> NDArray[np.int64]:
    # Adding zero turns -0.0 into 0.0, so that equal values have equal bytes.
    grids = ((codewords - codewords[:, :1]) / step).round().nan_to_num().numpy() + 0.0
    return np.array([len({codeword.tobytes() for codeword in grid}) for grid in grids])


def _ranges(codewords: Tensor) -> Tensor:
    return codewords.amax(1, keepdim=True) - codewords.amin(1, keepdim=True)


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


def checked_float_centers(centers: object, count: int, *, imported: bool = False) -> Tensor:
    """A copy on the CPU of `count` vectors: float64 if they are or need to be.

    Centres that are `imported` from elsewhere become float32 if that keeps them apart.
    """
    given = _as_numpy(centers)
    if given.dtype.kind not in "biuf":
        raise TypeError(f"expected cluster_centers_ to hold real numbers, but got {given.dtype}")
    if given.ndim != 2 or len(given) != count or given.size == 0:
        raise ValueError(
            f"expected cluster_centers_ of shape [k, width] with k = {count}, "
            f"but got {list(given.shape)}"
        )
    # Columns share one scale here, so a tiny one beside ordinary ones is only noise to a distance.
    largest = float(np.abs(given, dtype=np.result_type(given, np.float32)).max())
    is_in_range = largest == 0 or TINY <= largest < HUGE
    if given.dtype == np.float32 and is_in_range and (not imported or _are_ordinary(given[None])):
        return torch.from_numpy(np.array(given, order="C"))
    check_fits_float64("cluster_centers_", given)
    wide = torch.from_numpy(np.array(given, dtype=np.float64, order="C"))
    if len(unusable := (~(wide.abs() <= MAX_VALUE)).nonzero()) > 0:
        raise ValueError(
            f"row {int(unusable[0, 0])} of cluster_centers_ holds NaN, infinity or a value beyond "
            f"±{MAX_VALUE:.0e}"
        )
    return wide.float() if imported and is_in_range and not _rescaling_helps(wide[None]) else wide


def _as_numpy(values: object) -> NDArray[Any]:
    if isinstance(values, Tensor):
        # NumPy has no bfloat16.
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)
