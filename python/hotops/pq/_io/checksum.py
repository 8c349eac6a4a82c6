"""Checksums of a source that don't depend on how its rows are cut into chunks."""

import torch
from torch import Tensor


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
