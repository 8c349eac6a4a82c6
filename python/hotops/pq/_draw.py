"""Random draws from streamed rows that don't depend on how the rows are cut into chunks."""

import torch
from torch import Tensor

ENCODER_SAMPLE = 0
# Iteration i re-seeds with the draw STARTING_CENTERS + i.
STARTING_CENTERS = 1

_TAKEN_KEY = -1


class RowDraw:
    """Keeps the `count` rows with the smallest random keys, in the order of their keys."""

    def __init__(self, count: int, seed: int, draw: int) -> None:
        self._count = count
        self._seed = seed
        self._draw = draw
        self._threshold = torch.iinfo(torch.int64).max
        self._keys: list[Tensor] = []
        self._rows: list[Tensor] = []
        self._unmerged = 0

    def offer(self, first_row: int, rows: Tensor) -> None:
        keys = torch.ops.hotops._pq_row_keys(rows, first_row, len(rows), self._seed, self._draw)
        (chosen,) = torch.where(keys <= self._threshold)
        if len(chosen) > self._count:
            chosen = self._best(keys, rows, chosen)
        if len(chosen) > 0:
            self._keys.append(keys[chosen])
            self._rows.append(self._stored(rows[chosen]))
            self._unmerged += len(chosen)
        if self._unmerged >= self._count:
            self._merge()

    def rows(self) -> Tensor:
        self._merge()
        return self._rows[0][self._keys[0] != _TAKEN_KEY]

    def _merge(self) -> None:
        keys, rows = torch.cat(self._keys), torch.cat(self._rows)
        best = self._best(keys, rows, torch.arange(len(keys), device=keys.device))
        self._keys, self._rows, self._unmerged = [keys[best]], [rows[best]], 0
        if len(best) == self._count:
            self._threshold = int(self._keys[0][-1])

    def _best(self, keys: Tensor, rows: Tensor, candidates: Tensor) -> Tensor:
        by_key = candidates[keys[candidates].argsort(stable=True)]
        return self._eligible(rows, by_key)[: self._count]

    def _eligible(self, rows: Tensor, candidates: Tensor) -> Tensor:
        return candidates

    def _stored(self, rows: Tensor) -> Tensor:
        return rows.float()


class DistinctCodeDraw(RowDraw):
    """Draws codes that differ from each other and from `taken`, which counts towards `count`."""

    def __init__(self, count: int, seed: int, draw: int, taken: Tensor) -> None:
        super().__init__(count, seed, draw)
        self._keys.append(taken.new_full((len(taken),), _TAKEN_KEY, dtype=torch.int64))
        self._rows.append(taken)

    def _eligible(self, rows: Tensor, candidates: Tensor) -> Tensor:
        return candidates[_first_occurrences(rows[candidates])]

    def _stored(self, rows: Tensor) -> Tensor:
        return rows


def _first_occurrences(codes: Tensor) -> Tensor:
    """Marks each distinct code's first row. torch.unique(dim=0) is far slower on the CPU."""
    count, m = codes.shape
    padded = codes.new_zeros(count, -(-m // 8) * 8)
    padded[:, :m] = codes
    words = padded.view(torch.int64)
    order = torch.arange(count, device=codes.device)
    for column in words.unbind(1):
        order = order[column[order].argsort(stable=True)]
    ordered = words[order]
    is_first = codes.new_ones(count, dtype=torch.bool)
    is_first[order[1:]] = (ordered[1:] != ordered[:-1]).any(1)
    return is_first
