"""The thresholds of one call. A mask has one bit for each, and the lowest bit is the loosest."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotops._arguments import checked_share

_MOST_THRESHOLDS = 30
_USUAL_SIMILARITIES = (0.8, 0.9, 0.95, 0.98, 0.99, 1.0)
# Rounding to float32 can put the unit vectors of two parallel rows this far apart.
_PARALLEL_RADIUS = 2.0**-40


@dataclass(frozen=True)
class Thresholds:
    values: list[float]  # as the user gives them
    radii: list[float]  # the same as squared distances between the vectors that are compared
    main: int  # the place of the one that the representatives are for

    @classmethod
    def of(cls, values: Iterable[float], main: float, metric: str, scale: float) -> "Thresholds":
        """`scale` is the factor by which the rows are multiplied before they are compared."""
        ordered = sorted({main, *values}, reverse=metric == "l2")
        if metric == "cosine":
            radii = [max(2 - 2 * value, _PARALLEL_RADIUS) for value in ordered]
        else:
            largest = math.sqrt(np.finfo(np.float32).max)
            radii = [min(value * scale, largest) ** 2 for value in ordered]
        return cls(ordered, radii, ordered.index(main))

    @property
    def all_mask(self) -> int:
        return (1 << len(self.radii)) - 1

    def met_by(self, distances: NDArray[np.float32]) -> NDArray[np.int32]:
        missed = np.searchsorted(self.radii[::-1], distances.astype(np.float64))
        return (self.all_mask >> missed).astype(np.int32)


def checked_threshold(name: str, value: Any, metric: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"expected {name} to be a number, but got {value!r}")
    if metric == "cosine":
        return checked_share(f"{name}, a cosine similarity,", value)
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"expected {name} to be a finite distance of 0 or more, but got {value}")
    return float(value)


def checked_others(values: Any, threshold: float, metric: str) -> list[float]:
    """The thresholds to report on beside `threshold`. By default they are a few stricter ones."""
    if values is None:
        if metric == "l2":
            return [threshold / 2, threshold / 4, 0.0]
        return [value for value in _USUAL_SIMILARITIES if value > threshold]
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"expected other_thresholds to be a list of numbers, but got {values!r}")
    others = [checked_threshold("each other threshold", value, metric) for value in values]
    if (count := len({threshold, *others})) > _MOST_THRESHOLDS:
        raise ValueError(f"expected at most {_MOST_THRESHOLDS} thresholds, but got {count}")
    return others
