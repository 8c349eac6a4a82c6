"""Pieces of unequal width, for an m that doesn't divide the vectors' width.

The first `width % m` pieces are one column wider than the others. The kernels read pieces of one
width, so each of the others gets a last column of zeros, which adds nothing to any distance.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

DEFAULT_M = 8


@dataclass(frozen=True)
class Padding:
    width: int
    m: int

    @classmethod
    def of(cls, width: int, m: int) -> "Padding | None":
        """None if the pieces are equal."""
        # The default must work on any data, and a few empty pieces cost little.
        if m > max(width, DEFAULT_M):
            raise ValueError(f"expected m to be at most the vectors' width, {width}, but got {m}")
        return None if width % m == 0 else cls(width, m)

    @property
    def piece_width(self) -> int:
        return self.width // self.m + 1

    @property
    def padded_width(self) -> int:
        return self.m * self.piece_width

    def add(self, rows: Tensor) -> Tensor:
        """[n, width] to [n, padded width], in the same dtype."""
        count, wide, piece_width = rows.shape[0], self.width % self.m, self.piece_width
        if rows.shape[1:] != (self.width,):
            raise ValueError(f"expected rows of {self.width} columns, but got {list(rows.shape)}")
        pieces = rows.new_zeros((count, self.m, piece_width))
        pieces[:, :wide] = rows[:, : wide * piece_width].reshape(count, wide, piece_width)
        narrow = rows[:, wide * piece_width :]
        pieces[:, wide:, :-1] = narrow.reshape(count, self.m - wide, piece_width - 1)
        return pieces.flatten(1)

    def remove(self, rows: Tensor) -> Tensor:
        """The inverse of `add`."""
        wide = self.width % self.m
        pieces = rows.reshape(rows.shape[0], self.m, self.piece_width)
        return torch.cat([pieces[:, :wide].flatten(1), pieces[:, wide:, :-1].flatten(1)], 1)

    def given_column(self, padded_column: int) -> int:
        """A column's number before padding."""
        return padded_column - max(0, padded_column // self.piece_width - self.width % self.m)


def without_padding(rows: Tensor, padding: Padding | None) -> Tensor:
    return rows if padding is None else padding.remove(rows)
