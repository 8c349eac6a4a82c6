"""Sums of float32 values in integers, which are the same in any order and on any device."""

import math

import numpy as np
import torch
from torch import Tensor

from hotops.pq._shard import Shard

# The op rounds in float64, whose significand limits a term.
_MOST_BITS = 50
# A mean keeps at least this many bits of its column's small values.
_PRECISION_BITS = 20
_SAMPLE_ROWS = 1024


class ExactSum:
    """Adds values that aren't negative, with a separate sum for each exponent."""

    def __init__(self, device: torch.device) -> None:
        self.significands = torch.zeros(256, dtype=torch.int64, device=device)

    def add(self, values: Tensor) -> None:
        bits = values.view(torch.int32).long()
        exponents = (bits >> 23).clamp_(min=1)
        self.significands.index_add_(0, exponents, bits - ((exponents - 1) << 23))

    def total(self) -> float:
        parts = enumerate(self.significands.tolist())
        return math.ldexp(sum(part << exponent for exponent, part in parts), -150)


def fixed_point_scales(sample: Tensor, magnitudes: Tensor, rows: int) -> Tensor:
    """The float64 scales [words, width] for sums of `rows` values up to each column's magnitude.

    Each word holds what the one before it rounded away. One word suffices unless a column spans
    many orders of magnitude, as it does if a huge value stands for "missing".
    """
    bits = min(_MOST_BITS, 62 - rows.bit_length())
    _, large = np.frexp(magnitudes.numpy(force=True))
    words = 1
    for column, exponent in zip(
        sample[:_SAMPLE_ROWS].abs().T.numpy(force=True), large, strict=True
    ):
        if len(distinct := np.unique(column[column > 0])) > 0:
            _, small = math.frexp(distinct[len(distinct) // 16])
            words = max(words, math.ceil((exponent - small + _PRECISION_BITS) / bits))
    exponents = bits * np.arange(1, words + 1)[:, None] - large
    return torch.from_numpy(np.ldexp(1.0, exponents)).to(magnitudes.device)


class ClusterSums:
    """Each cluster's size and the sum of its rows."""

    def __init__(self, clusters: int, scales: Tensor) -> None:
        words, width = scales.shape
        self._scales = scales
        self._sums = scales.new_zeros((words, clusters, width), dtype=torch.int64)
        self.sizes = self._sums.new_zeros(clusters)

    def add(self, rows: Tensor, labels: Tensor) -> None:
        self.sizes.index_add_(0, labels, torch.ones_like(labels, dtype=torch.int64))
        for word, (scales, sums) in enumerate(zip(self._scales, self._sums, strict=True)):
            torch.ops.hotops._pq_add_to_clusters(rows, labels, scales, sums)
            if word + 1 < len(self._sums):
                # These are the values' low bits, so float32 holds them exactly.
                rows = (rows - (rows * scales).round_().div_(scales)).float()

    def add_up(self, shard: Shard) -> None:
        shard.add_up(self.sizes)
        shard.add_up(self._sums)

    def means(self) -> Tensor:
        """In float64, and zero for an empty cluster."""
        means = self._sums[0].double().div_(self._scales[0])
        for scales, sums in zip(self._scales[1:], self._sums[1:], strict=True):
            means += sums.double().div_(scales)
        return means.div_(self.sizes.clamp(min=1).double()[:, None])
