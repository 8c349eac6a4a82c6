"""Shifts and scales vectors whose differences float32 could not hold as they are.

The kernels compute in float32. It rounds away small differences on top of a large offset, and the
squares of tiny or huge values leave its range. Which codeword is nearest depends neither on the
origin nor on the unit, so such data is moved into float32's range first, in float64.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# The largest magnitude in any input. Sums of squared distances stay finite in float64.
MAX_VALUE = 1e140
# The square of a smaller difference is too close to float32's underflow to be trusted.
SMALLEST_DIFFERENCE = 2.0**-56
# Two different float32 values of at least this magnitude are at least SMALLEST_DIFFERENCE apart.
TINY = 2.0**-32
# Below this magnitude, the squared distances of the widest vectors don't overflow float32.
HUGE = 2.0**48
# Differences below this share of a column's range are float64's own rounding, as in 0.1 + 0.2.
FLOAT64_NOISE = 2.0**-46

# Scaled values stay below 2^32, so that later rows may lie far outside the training data.
_SCALED_EXPONENT = 32


class Rescaling(NamedTuple):
    """Maps a vector x to (x - offsets) * scales."""

    offsets: Tensor  # float64 [m, piece width]
    scales: Tensor  # float64 [m, 1]: powers of two, so scaling rounds nothing

    @classmethod
    def identity(cls, m: int, width: int) -> "Rescaling":
        offsets = torch.zeros((m, width // m), dtype=torch.float64, device="cpu")
        return cls(offsets, offsets.new_ones((m, 1)))

    @classmethod
    def around(cls, rows: Tensor, m: int, extremes: Tensor | None = None) -> "Rescaling":
        """One that suits float64 `rows`, and any others that lie within the rows of `extremes`."""
        medians, spreads = medians_and_spreads(rows)
        offsets = torch.where(medians.abs() > 16 * spreads, medians, 0)
        covered = rows if extremes is None else torch.cat([rows, extremes])
        sizes = (covered - offsets).abs().reshape(len(covered), m, -1)
        largest = sizes.amax((0, 2))
        needs_scale = (largest > HUGE) | is_tiny(sizes).any(2).any(0)
        return cls(offsets.view(m, -1), torch.where(needs_scale, scale_for(largest), 1)[:, None])

    def to(self, device: torch.device) -> "Rescaling":
        return Rescaling(self.offsets.to(device), self.scales.to(device))

    def apply(self, rows: Tensor) -> Tensor:
        """The float32 rows that the kernels read."""
        pieces = rows.double().reshape(rows.shape[0], *self.offsets.shape)
        return ((pieces - self.offsets) * self.scales).float().flatten(1)

    def undo(self, rows: Tensor) -> Tensor:
        """The float64 rows in the data's own units."""
        pieces = rows.double().reshape(rows.shape[0], *self.offsets.shape)
        return (pieces / self.scales + self.offsets).flatten(1)


def medians_and_spreads(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's median and median absolute deviation.

    Repeated values count once, so that a placeholder such as 0 for "missing" can't be the median.
    """
    values = rows.sort(0).values
    values[1:][values[1:] == values[:-1]] = torch.nan
    medians = values.nanmedian(0).values
    return medians, (values - medians).abs().nanmedian(0).values


def check_fits_float64(name: str, values: NDArray[Any]) -> None:
    """Refuses digits that only np.longdouble holds, since no later check could see them."""
    if values.itemsize <= 8:
        return
    # NaN and huge values get an error of their own.
    usable = values[np.abs(values) <= MAX_VALUE]
    if (rounded := usable != usable.astype(np.float64)).any():
        raise ValueError(
            f"{name} holds the {values.dtype} value {usable[rounded][0]!s}, and rounding it to "
            "float64 could merge distinct rows. Subtract any large offset, then convert the data "
            "with astype('float64')"
        )


def is_tiny(values: Tensor) -> Tensor:
    return (values != 0) & (values.abs() < TINY)


def scale_for(largest: Tensor) -> Tensor:
    """The power of two that brings each float64 magnitude just below 2^32."""
    exponents = (_SCALED_EXPONENT - largest.frexp().exponent.long()).clamp(max=1023)
    # Built from its bits, since torch.ldexp may round.
    return ((exponents + 1023) << 52).view(torch.float64)
