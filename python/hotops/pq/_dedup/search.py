"""Finds the near pairs in all buckets, in rounds that list a bounded number of them.

A bucket's pairs are found in the order of their earlier rows. Most buckets are finished in one
step. One with too many pairs stops early, and goes on once the round's pairs are resolved. By then
most of its rows are known to be removed. They can remove no others, so a million equal rows cost
a few million pairs.

The budget changes only the order of the work, never the verdicts.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from hotops.pq._dedup.buckets import Buckets, Visits
from hotops.pq._dedup.rows import HeldRows, Ids, Rows
from hotops.pq._dedup.tiles import Matches, Tiles
from hotops.pq._dedup.verdicts import Pairs, Verdicts

# A round lists this many pairs for each row, as far as the budget allows.
_FEWEST_PAIRS, _MOST_PAIRS = 2, 16
# A step takes a block of visitors as the earlier rows. In a dense bucket the blocks start small and
# stay below a share of the members, since the exact distance of each near pair is slow to compute.
_FIRST_DENSE_BLOCK = 4
_DENSE_BLOCK_MEMBERS, _DENSE_BLOCKS = 256, 16
_GROWTH = 4
# This many visitors show whether the removals of a round have thinned a dense bucket out.
_TRIED_VISITORS = 32


def search(rows: Rows, buckets: Buckets, verdicts: Verdicts, tiles: Tiles) -> None:
    """Completes the verdicts."""
    _Search(rows, buckets, verdicts, tiles).run()


class _Search:
    def __init__(self, rows: Rows, buckets: Buckets, verdicts: Verdicts, tiles: Tiles) -> None:
        self._rows = rows
        self._buckets = buckets
        self._verdicts = verdicts
        self._tiles = tiles
        self._count = count = len(verdicts.alive)
        sizes = buckets.sizes
        # A bucket has found all its pairs whose earlier row is below its frontier.
        self._frontiers = np.zeros(len(sizes), np.int64)
        self._is_dense = buckets.is_dense.copy()
        self._blocks = np.where(buckets.is_dense, _FIRST_DENSE_BLOCK, sizes)
        pairs = min(max(tiles.listed_pairs, _FEWEST_PAIRS * count), _MOST_PAIRS * count)
        self._allowances = (sizes * (pairs / max(1, int(sizes.sum())))).astype(np.int64) + 1

    def run(self) -> None:
        sizes, room = self._buckets.sizes, self._allowances
        with self._tiles.progress("Comparing", int(sizes.sum())) as bar:
            # No pair can wait in the bucket with the lowest frontier, so each round moves it.
            while (unfinished := self._frontiers < self._count).any():
                chosen = np.flatnonzero(unfinished & (room > 0)).tolist()
                for group in self._groups(chosen, bar):
                    self._advance_group(group, room, bar)
                room = self._allowances - self._verdicts.resolve(
                    lambda rows: rows > self._buckets.least(self._frontiers, rows), len(sizes)
                )

    def _groups(self, chosen: list[int], bar: "tqdm[Any]") -> Iterator[dict[int, Visits]]:
        """Buckets whose open visits fit the budget together, or one alone whose visits don't."""
        capacity = 0 if isinstance(self._rows, HeldRows) else self._tiles.held_rows
        group: dict[int, Visits] = {}
        size = 0
        for bucket in chosen:
            visits = self._open_visits(bucket)
            if not (visits.is_member.any() and self._verdicts.alive_of(visits.rows).any()):
                self._finish(bucket, bar)
                continue
            if group and size + len(visits.rows) > capacity:
                yield group
                group, size = {}, 0
            group[bucket] = visits
            size += len(visits.rows)
        if group:
            yield group

    def _open_visits(self, bucket: int) -> Visits:
        """Those that may still remove a row, be removed, or get an earlier representative."""
        visits, frontier = self._buckets.visits(bucket), self._frontiers[bucket]
        if frontier == 0:
            return visits
        visits = visits.part(slice(visits.rows.searchsorted(frontier), None))
        is_alive = self._verdicts.alive[visits.rows] & visits.masks != 0
        return visits.part(is_alive | (self._verdicts.representatives[visits.rows] > frontier))

    def _advance_group(self, group: dict[int, Visits], room: Ids, bar: "tqdm[Any]") -> None:
        rows, parts = self._rows, [visits.rows for visits in group.values()]
        if not isinstance(rows, HeldRows) and sum(map(len, parts)) <= self._tiles.held_rows:
            ids = np.unique(np.concatenate(parts))
            rows = HeldRows(rows.take(ids), ids)
        for bucket, visits in group.items():
            left = self._advance(rows, bucket, visits, room[bucket])
            if len(left) > 0:
                self._frontiers[bucket] = left[0]
            else:
                self._finish(bucket, bar)

    def _finish(self, bucket: int, bar: "tqdm[Any]") -> None:
        self._frontiers[bucket] = self._count
        bar.update(int(self._buckets.sizes[bucket]))

    def _advance(self, rows: Rows, bucket: int, visits: Visits, room: int) -> Ids:
        """Lists pairs until the room is used up. Returns the visitors that were not reached."""
        if self._frontiers[bucket] > 0 and self._estimated_pairs(rows, bucket, visits) < room / 2:
            self._is_dense[bucket], self._blocks[bucket] = False, len(visits.rows)
        most_members = max(
            _DENSE_BLOCK_MEMBERS, int(np.count_nonzero(visits.is_member)) // _DENSE_BLOCKS
        )
        while len(visits.rows) > 0 and room > 0:
            block = min(int(self._blocks[bucket]), len(visits.rows))
            if self._is_dense[bucket]:
                members = visits.is_member[:block].cumsum()
                block = int(members.searchsorted(most_members, "right"))
            found, count = [], 0
            for pairs in self._pairs(rows, bucket, visits.part(slice(block)), visits):
                found.append(pairs)
                count += len(pairs.earlier)
                if block > 1 and count > self._allowances[bucket]:
                    self._is_dense[bucket], self._blocks[bucket] = True, -(-block // _GROWTH**2)
                    break
            else:
                self._verdicts.listed += [pairs for pairs in found if len(pairs.earlier) > 0]
                visits, room = visits.part(slice(block, None)), room - count
                self._blocks[bucket] = block * (_GROWTH if count * _GROWTH <= room else 1)
        return visits.rows

    def _estimated_pairs(self, rows: Rows, bucket: int, visits: Visits) -> int:
        step = -(-len(visits.rows) // _TRIED_VISITORS)
        tried = visits.part(slice(None, None, step))
        return step * sum(len(pairs.earlier) for pairs in self._pairs(rows, bucket, tried, visits))

    def _pairs(self, rows: Rows, bucket: int, block: Visits, visits: Visits) -> Iterator[Pairs]:
        """Those among `visits` whose earlier row is in `block`, and not yet removed."""
        radii = self._verdicts.thresholds.radii
        members = visits.part(visits.is_member)
        alive = self._verdicts.alive_of(block.rows)
        if len(block.rows) == len(visits.rows) and (alive & 1).all():
            # The usual case. One comparison gives the pairs in which either row is the earlier.
            for found in self._tiles.matches(rows, members.rows, visits.rows, radii[0]):
                yield self._as_pairs(bucket, members, visits, found, either_order=True)
            return
        # A row is compared only as loosely as it can still remove others.
        alive &= block.masks
        loosest = alive & -alive
        for bit, radius in enumerate(radii):
            for is_member, later in ((True, visits), (False, members)):
                earlier = block.part((loosest == 1 << bit) & (block.is_member == is_member))
                for found in self._tiles.matches(rows, earlier.rows, later.rows, radius):
                    yield self._as_pairs(bucket, earlier, later, found, either_order=False)

    def _as_pairs(
        self, bucket: int, indexed: Visits, queries: Visits, found: Matches, *, either_order: bool
    ) -> Pairs:
        one, other = indexed.rows[found.indexed], queries.rows[found.queries]
        earlier, later = np.minimum(one, other), np.maximum(one, other)
        masks = self._verdicts.thresholds.met_by(found.distances) & self._verdicts.alive_of(earlier)
        masks &= indexed.masks[found.indexed] & queries.masks[found.queries]
        wanted = one < other
        if either_order:  # Two members are found both ways round.
            wanted |= ~queries.is_member[found.queries]
        pairs = Pairs(earlier, later, masks, np.full(len(masks), bucket, np.int32))
        return pairs.part(wanted & (masks != 0))
