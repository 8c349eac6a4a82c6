"""Checksums of a source that don't depend on how its rows are cut into chunks or shards.

Each is a sum, modulo 2^64, of one term for each row. The term depends on the row's index too.
"""

import torch
from torch import Tensor

_ODD_MULTIPLIER = 0x2545F4914F6CDD1D


class CodeChecksum:
    """Changes with any code, and with the order of the rows. With `skip` it stays 0.

    Checkpoints store it, so its definition is part of their format.
    """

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


class ValueChecksum:
    """The same for rows of numbers. Equal values give the same checksum in any dtype."""

    SCRATCH_BYTES = 24  # for each value

    def __init__(self, device: torch.device, *, skip: bool = False) -> None:
        self.skip = skip
        self.total = torch.zeros((), dtype=torch.int64, device=device)

    def add(self, first_row: int, rows: Tensor) -> None:
        if self.skip:
            return
        column_keys = torch.ops.hotops._pq_row_keys(rows, 0, rows.shape[1], 0, 1)
        row_keys = torch.ops.hotops._pq_row_keys(rows, first_row, len(rows), 0, 0)
        row_hashes = _mix(rows.double().view(torch.int64) ^ column_keys).sum(1)
        self.total += _mix(row_hashes ^ row_keys).sum()


def _mix(words: Tensor) -> Tensor:
    """Scrambles int64 words in place, one to one, so that two changes don't cancel in a sum."""
    for _ in range(2):
        words ^= (words >> 32).bitwise_and_(0xFFFFFFFF)
        words *= _ODD_MULTIPLIER
    return words
