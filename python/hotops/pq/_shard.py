"""One rank's rows in a fit, and the exact ways to combine its results with the others'."""

import itertools

import torch
import torch.distributed as dist
from torch import Tensor

from hotops._lockstep import Lockstep, carries
from hotops.pq._io.source import Source

_COUNTING_ROWS = 1 << 18


class Shard:
    """Rows are numbered through all ranks' sources in rank order. This one's start at `start`."""

    def __init__(self, ranks: Lockstep, source: Source, device: torch.device) -> None:
        self.ranks = ranks
        self.start = 0
        self._source = source
        self._other_rows = 0
        self._backend_device = device
        if ranks.group is None:
            return
        ranks.agree(**{f"the width of {source.name}": source.width, "the device": device.type})
        if not carries(ranks.group, device.type):
            self._backend_device = torch.device("cuda" if device.type == "cpu" else "cpu")
        # Random keys need the rows' numbers in the very first pass.
        if source.count is None:
            for _ in source.slices(_COUNTING_ROWS):
                pass
        counts = ranks.exchange(source.count or 0)
        self.start = sum(counts[: ranks.rank])
        self._other_rows = sum(counts) - counts[ranks.rank]

    @property
    def total_rows(self) -> int:
        """The row count over all ranks. The source must have been read once."""
        return self._other_rows + (self._source.count or 0)

    def add_up(self, integers: Tensor) -> Tensor:
        """Sums a contiguous tensor over the ranks, in place."""
        return self._reduce(integers, "SUM")

    def total(self, integers: Tensor) -> Tensor:
        """As `add_up`, but it leaves `integers` as they are."""
        return integers if self.ranks.group is None else self.add_up(integers.clone())

    def maximum(self, values: Tensor) -> Tensor:
        return self._reduce(values, "MAX")

    def concatenated(self, part: Tensor) -> tuple[Tensor, int]:
        """All ranks' parts joined along the first dimension, and where this rank's starts."""
        if self.ranks.group is None:
            return part, 0
        bounds = [0, *itertools.accumulate(self.ranks.exchange(len(part)))]
        start = bounds[self.ranks.rank]
        whole = part.new_empty((bounds[-1], *part.shape[1:]), device=self._backend_device)
        whole[start : start + len(part)] = part
        # Unlike all_gather, broadcasts need no padding to the longest part.
        with self.ranks.collective():
            for rank, (begin, end) in enumerate(itertools.pairwise(bounds)):
                if end > begin:
                    dist.broadcast(whole[begin:end], group=self.ranks.group, group_src=rank)
        return whole.to(part.device), start

    def first_by_key(self, keys: Tensor, rows: Tensor, count: int) -> Tensor:
        """For each list, the `count` floating-point rows of all ranks that have the smallest keys.

        `keys` is [lists, candidates], ascending, and `rows` is [lists, candidates, width]. Only the
        winners' rows are sent.
        """
        if self.ranks.group is None:
            return rows[:, :count]
        all_keys, start = self.concatenated(keys.T)
        winners = all_keys.T.argsort(dim=1, stable=True)[:, :count] - start
        lists, places = torch.where((winners >= 0) & (winners < keys.shape[1]))
        chosen = rows.new_zeros((*winners.shape, rows.shape[2]))
        chosen[lists, places] = rows[lists, winners[lists, places]]
        # As integers, adding the other ranks' zeros keeps every bit, even the sign of a zero.
        self.add_up(chosen.view(torch.int32))
        return chosen

    def _reduce(self, values: Tensor, operation: str) -> Tensor:
        if self.ranks.group is None:
            return values
        sent = values.to(self._backend_device)
        with self.ranks.collective():
            dist.all_reduce(sent, getattr(dist.ReduceOp, operation), self.ranks.group)
        return values.copy_(sent)
