"""What is known of each row so far, and the near pairs that wait to be resolved."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from hotops.pq._dedup.rows import Ids
from hotops.pq._dedup.thresholds import Thresholds


class Pairs(NamedTuple):
    earlier: Ids
    later: Ids
    masks: NDArray[np.int32]  # the thresholds at which each pair is near
    buckets: NDArray[np.int32]  # where each was found

    def part(self, chosen: Ids | NDArray[np.bool_]) -> "Pairs":
        return Pairs(
            self.earlier[chosen], self.later[chosen], self.masks[chosen], self.buckets[chosen]
        )


class Verdicts:
    def __init__(self, count: int, thresholds: Thresholds) -> None:
        self.thresholds = thresholds
        # The thresholds at which a row is not known to be removed.
        self.alive = np.full(count, thresholds.all_mask, np.int32)
        self.representatives = np.arange(count, dtype=np.int64)
        self.listed: list[Pairs] = []
        self._has_resolved = False

    def alive_of(self, rows: Ids) -> NDArray[np.int32]:
        """For rows that are searched. It saves most searches their scattered reads of `alive`."""
        if self._has_resolved:
            return self.alive[rows]
        return np.full(len(rows), self.thresholds.all_mask, np.int32)

    def remove_copies(self, rows: Ids) -> None:
        """Makes the first of these equal rows stand for the others."""
        self.alive[rows[1:]] = 0
        self.representatives[rows] = rows[:1]

    def resolve(self, lacks_pairs: Callable[[Ids], NDArray[np.bool_]], buckets: int) -> Ids:
        """Applies the listed pairs as far as they decide. Returns how many wait in each bucket.

        `lacks_pairs` marks the rows whose pairs with earlier rows aren't all found yet.
        """
        if not self.listed:
            return np.zeros(buckets, np.int64)
        pairs = Pairs(*map(np.concatenate, zip(*self.listed, strict=True)))
        self.listed, self._has_resolved = [], True
        pairs = pairs.part(torch.from_numpy(pairs.earlier).argsort(stable=True).numpy())
        rows = pairs.earlier[np.diff(pairs.earlier, prepend=-1) != 0]
        undecided = np.zeros(len(self.alive), np.int32)
        undecided[rows[lacks_pairs(rows)]] = self.thresholds.all_mask
        arrays = (*pairs[:3], self.alive, undecided, self.representatives)
        masks = torch.ops.hotops._pq_resolve_pairs(
            *map(torch.from_numpy, arrays), 1 << self.thresholds.main
        ).numpy()
        self.listed = [pairs._replace(masks=masks).part(masks != 0)]
        return np.bincount(self.listed[0].buckets, minlength=buckets)

    def removed(self) -> dict[float, int]:
        return {
            value: len(self.alive) - int(np.count_nonzero(self.alive & (1 << bit)))
            for bit, value in enumerate(self.thresholds.values)
        }
