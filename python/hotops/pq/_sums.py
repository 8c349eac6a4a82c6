"""Sums of float32 values in integers, which are the same in any order and on any device."""

import functools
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
# Distances have a separate sum for each exponent of float32.
_EXPONENTS = 256


class Tally:
    """Each cluster's size, and the exact sum of the rows' distances to their centres."""

    def __init__(self, clusters: int, device: torch.device) -> None:
        # In one tensor, so that the ranks add it up in one step.
        self._all = torch.zeros(_EXPONENTS + 2 * clusters, dtype=torch.int64, device=device)
        self._significands = self._all[:_EXPONENTS]
        self._counts = self._all[_EXPONENTS:].view(clusters, 2)
        # The second counts the rows that equal their centre.
        self.sizes, self.exact_matches = self._counts.unbind(1)

    def clear(self) -> None:
        self._all.zero_()

    def add(self, labels: Tensor, distances: Tensor) -> None:
        torch.ops.hotops._pq_tally(labels, distances, self._counts, self._significands)

    def add_up(self, shard: Shard) -> None:
        shard.add_up(self._all)

    def inertia(self) -> float:
        parts = enumerate(self._significands.tolist())
        return math.ldexp(sum(part << exponent for exponent, part in parts if part), -150)


def fixed_point_scales(sample: Tensor, magnitudes: Tensor, rows: int) -> Tensor:
    """The float64 scales [words, width] for sums of `rows` values up to each column's magnitude.

    Each word holds what the one before it rounded away. One word suffices unless a column spans
    many orders of magnitude, as it does if a huge value stands for "missing".
    """
    bits = min(_MOST_BITS, 62 - rows.bit_length())
    _, large = np.frexp(magnitudes.numpy(force=True))
    # A column's small values are those a sixteenth of the way up its distinct magnitudes.
    columns = np.sort(sample[:_SAMPLE_ROWS].abs().T.contiguous().numpy(force=True))
    ranks = (np.diff(columns, prepend=np.float32(0)) > 0).cumsum(1)
    places = (ranks > ranks[:, -1:] // 16).argmax(1)
    _, small = np.frexp(columns[np.arange(len(columns)), places])
    spans = (large - small)[ranks[:, -1] > 0]
    words = math.ceil(((spans + _PRECISION_BITS) / bits).max(initial=1))
    exponents = bits * np.arange(1, words + 1)[:, None] - large
    return torch.from_numpy(np.ldexp(1.0, exponents)).to(magnitudes.device)


class ClusterSums:
    """The sum of each cluster's rows on this rank."""

    def __init__(self, clusters: int, scales: Tensor) -> None:
        words, width = scales.shape
        self._sums = scales.new_zeros((words, clusters, width), dtype=torch.int64)
        self._words = list(zip(scales, self._sums, strict=True))

    def add(self, rows: Tensor, labels: Tensor, old_labels: Tensor | None = None) -> None:
        """With `old_labels`, under which the rows were added before, it moves them instead."""
        for word, (scales, sums) in enumerate(self._words, 1):
            torch.ops.hotops._pq_add_to_clusters(rows, labels, old_labels, scales, sums)
            if word < len(self._words):
                # These are the values' low bits, so float32 holds them exactly.
                rows = (rows - (rows * scales).round_().div_(scales)).float()

    def means(self, shard: Shard, sizes: Tensor) -> Tensor:
        """Over all ranks, in float64, and zero for an empty cluster."""
        parts = (shard.total(sums) / scales for scales, sums in self._words)
        means: Tensor = functools.reduce(Tensor.add_, parts)
        return means.div_(sizes.clamp(min=1)[:, None])
