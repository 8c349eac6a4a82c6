"""Says which rows are compared: in each bucket, every member with every visitor.

Each cluster is a bucket. A row is a member of its nearest cluster, its home, and visits the few
nearest, its probes. Members therefore count as visitors too.

k-means cuts a large group of near-duplicates into many clusters, between which its rows fall at
random. Such clusters together make one more bucket, a crowd, in which all rows are members.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from hotops.pq._dedup.rows import Ids

# Labels are 16-bit, and one more is needed for the rows that aren't searched.
MAX_CLUSTERS = 65_535
# A sorted visit has its row above this many bits, which say which of the row's probes it is.
_PROBE_BITS = 16


class Visits(NamedTuple):
    """A bucket's visitors, in the order of the rows."""

    rows: Ids
    masks: NDArray[np.int32]  # the thresholds at which each visits
    is_member: NDArray[np.bool_]

    def part(self, chosen: slice | NDArray[np.bool_]) -> "Visits":
        places = chosen if isinstance(chosen, slice) else np.flatnonzero(chosen)
        return Visits(self.rows[places], self.masks[places], self.is_member[places])


class Layout(NamedTuple):
    """What the clustering has decided. The first two fields have an entry for each threshold."""

    probes: list[int]
    leaders: list[Ids]  # for each cluster, the one that leads its crowd, or else itself
    is_dense: NDArray[np.bool_]  # the clusters in which many pairs may be near

    @classmethod
    def one_cluster(cls, thresholds: int) -> "Layout":
        return cls([1] * thresholds, [np.zeros(1, np.int64)] * thresholds, np.ones(1, bool))

    @property
    def clusters(self) -> int:
        return len(self.is_dense)


class Buckets:
    """The clusters, and after them the crowds.

    `labels` has each row's nearest clusters, nearest first. A row that isn't searched has the
    label `layout.clusters` throughout.
    """

    def __init__(self, layout: Layout, labels: NDArray[np.uint16]) -> None:
        self.layout = layout
        self._labels = labels
        self._by_cluster = np.empty(labels.size, np.int64)
        ends = torch.ops.hotops._pq_sort_visits(*map(torch.from_numpy, (labels, self._by_cluster)))
        self._starts = np.concatenate([[0], ends.numpy()[: layout.clusters]])
        self._rank_masks = np.zeros(labels.shape[1], np.int32)
        crowds: dict[tuple[int, ...], int] = {}
        for bit, (probes, leaders) in enumerate(zip(layout.probes, layout.leaders, strict=True)):
            self._rank_masks[:probes] |= 1 << bit
            for leader in np.flatnonzero(np.bincount(leaders) > 1):
                clusters = tuple(np.flatnonzero(leaders == leader).tolist())
                crowds[clusters] = crowds.get(clusters, 0) | 1 << bit
        self._crowds = [(np.array(clusters), mask) for clusters, mask in crowds.items()]

        members = np.bincount(labels[:, 0], minlength=layout.clusters)
        crowd_sizes = np.array([members[clusters].sum() for clusters in self._all_crowds()], int)
        self.sizes: Ids = np.concatenate([np.diff(self._starts), crowd_sizes])
        self.is_dense = np.concatenate([layout.is_dense, np.ones(len(crowds), bool)])

    def visits(self, bucket: int) -> Visits:
        if bucket < self.layout.clusters:
            places = self._by_cluster[self._starts[bucket] : self._starts[bucket + 1]]
            rows, ranks = places >> _PROBE_BITS, places & (1 << _PROBE_BITS) - 1
            return Visits(rows, self._rank_masks.take(ranks), ranks == 0)
        clusters, mask = self._crowds[bucket - self.layout.clusters]
        parts = (visits.rows[visits.is_member] for visits in map(self.visits, clusters))
        rows = np.sort(np.concatenate(list(parts)))
        return Visits(rows, np.full(len(rows), mask, np.int32), np.ones(len(rows), bool))

    def least(self, values: Ids, rows: Ids) -> Ids:
        """For each row, the least of the `values` of the buckets that it visits."""
        at_home = values[: self.layout.clusters].copy()
        for bucket, clusters in enumerate(self._all_crowds(), self.layout.clusters):
            at_home[clusters] = np.minimum(at_home[clusters], values[bucket])
        labels = self._labels[rows]
        least = at_home[labels[:, 0]]
        for column in labels.T[1:]:
            np.minimum(least, values[column], out=least)
        return least

    def are_compared(self, first: Ids, second: Ids, threshold: int) -> NDArray[np.bool_]:
        """For pairs of rows, at the threshold with that place."""
        needed = probes_needed(
            self._labels[first], self._labels[second], self.layout.leaders[threshold]
        )
        return needed <= self.layout.probes[threshold]

    def _all_crowds(self) -> list[Ids]:
        return [clusters for clusters, _ in self._crowds]


def probes_needed(first: NDArray[np.integer], second: NDArray[np.integer], leaders: Ids) -> Ids:
    """How many probes it takes to compare each pair of rows, given by their labels.

    It is one more than the number of labels if those are too few.
    """
    meets = (first == second[:, :1]) | (second == first[:, :1])
    meets[:, 0] |= leaders[first[:, 0]] == leaders[second[:, 0]]
    needed: Ids = np.where(meets.any(1), meets.argmax(1), meets.shape[1]) + 1
    return needed
