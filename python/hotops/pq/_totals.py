"""Sums over a pass that don't depend on how the rows are cut into chunks."""

import math

import torch
from torch import Tensor

from hotops.pq._shard import Shard


class Inertia:
    """A sum of distances in fixed point, the same in any order.

    It has two words, as one far codeword would round all ordinary distances away in the first.
    """

    def __init__(self, largest_distance: float, shard: Shard, device: torch.device) -> None:
        self._shard = shard
        _, distance_bits = math.frexp(largest_distance)
        self._word = 1 << (62 - shard.total_rows.bit_length())
        self._scale = math.ldexp(self._word, -distance_bits)
        self._sums = torch.zeros(2, dtype=torch.int64, device=device)

    def add(self, distances: Tensor) -> None:
        scaled = distances.double().mul_(self._scale)
        self._sums[0].add_(scaled.long().sum())
        self._sums[1].add_(scaled.frac_().mul_(self._word).long().sum())

    def total(self) -> float:
        """Over all ranks."""
        whole, fraction = map(int, self._shard.add_up(self._sums.clone()).tolist())
        return (whole + fraction / self._word) / self._scale


class Checksum:
    """Changes with any code, and with the order of the rows. With `skip` it stays 0."""

    def __init__(self, device: torch.device, *, skip: bool = False) -> None:
        self.skip = skip
        self.total = torch.zeros((), dtype=torch.int64, device=device)

    def add(self, first_row: int, codes: Tensor) -> None:
        if self.skip:
            return
        digits = codes.new_zeros(len(codes), dtype=torch.int64)
        for column in codes.unbind(1):
            digits.mul_(257).add_(column)
        keys = torch.ops.hotops._pq_row_keys(codes, first_row, len(codes), 0, 0)
        self.total += digits.mul_(keys | 1).sum()
