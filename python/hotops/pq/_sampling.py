"""Random draws from streamed rows that don't depend on how the rows are cut into chunks."""

import torch
from torch import Tensor

from hotops.pq._shard import Shard

SURVEY_SAMPLE = 0
# Iteration i re-seeds with the draw STARTING_CENTERS + i.
STARTING_CENTERS = 1

_TAKEN_KEY = -1


class RowDraw:
    """Keeps the `count` rows with the smallest random keys, in the order of their keys.

    `taken` are rows that count towards `count` but aren't returned. Drawn rows get their dtype.
    """

    def __init__(self, shard: Shard, count: int, seed: int, draw: int, taken: Tensor) -> None:
        self._shard = shard
        self._count = count
        self._seed = seed
        self._draw = draw
        self._threshold = torch.iinfo(torch.int64).max
        self._keys = [taken.new_full((len(taken),), _TAKEN_KEY, dtype=torch.int64)]
        self._rows = [taken]
        self._unmerged = 0

    def offer(self, first_row: int, rows: Tensor, weights: Tensor | None = None) -> None:
        """With `weights`, a row's chance grows with its weight (priority sampling)."""
        first_row += self._shard.start
        keys = torch.ops.hotops._pq_row_keys(rows, first_row, len(rows), self._seed, self._draw)
        if weights is not None:
            # Positive floats sort like their bits.
            keys = keys.double().add_(1).div_(weights.double()).view(torch.int64)
        (chosen,) = torch.where(keys <= self._threshold)
        if len(chosen) > self._count:
            chosen = self._best(keys, rows, chosen)
        if len(chosen) > 0:
            self._keys.append(keys[chosen])
            self._rows.append(rows[chosen].to(self._rows[0].dtype))
            self._unmerged += len(chosen)
        if self._unmerged >= self._count:
            self._merge()

    def rows(self) -> Tensor:
        """The draw from the rows of all ranks."""
        keys, rows = self._drawn()
        return self._shard.first_by_key(keys[None], rows[None], self._count)[0]

    def _drawn(self) -> tuple[Tensor, Tensor]:
        self._merge()
        is_new = self._keys[0] != _TAKEN_KEY
        return self._keys[0][is_new], self._rows[0][is_new]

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


class DistinctCodeDraw(RowDraw):
    """Draws codes that differ from each other and from `taken`."""

    def rows(self) -> Tensor:
        keys, codes = self._drawn()
        if self._shard.ranks.group is None:
            return codes
        # Ranks may have drawn the same code, so their draws are merged to remove the repeats.
        is_taken = self._keys[0] == _TAKEN_KEY
        self._keys = [self._keys[0][is_taken], self._shard.concatenated(keys)[0]]
        self._rows = [self._rows[0][is_taken], self._shard.concatenated(codes)[0]]
        return self._drawn()[1]

    def _eligible(self, rows: Tensor, candidates: Tensor) -> Tensor:
        return candidates[_first_occurrences(rows[candidates])]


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
