"""Measures what the clustering misses, by comparing a sample of rows with all rows."""

from collections.abc import Iterator

import numpy as np

from hotops.pq._dedup.buckets import Buckets
from hotops.pq._dedup.rows import Ids, Rows, random_places
from hotops.pq._dedup.thresholds import Thresholds
from hotops.pq._dedup.tiles import Tiles, within

_SAMPLE_DRAW = 1
# Only a sampled row's first pairs count. One large group of duplicates would otherwise outweigh all
# the other rows, and take quadratic time.
_MOST_PAIRS_OF_A_ROW = 100


def count_found(
    rows: Rows,
    ids: Ids,
    buckets: Buckets,
    thresholds: Thresholds,
    sample_rows: int,
    seed: int,
    tiles: Tiles,
) -> tuple[int, int]:
    """How many of the sample's near pairs the search compares, and how many there are."""
    sample = ids[np.sort(random_places(len(ids), sample_rows, seed, _SAMPLE_DRAW))]
    found = total = 0
    for start in range(0, len(sample), tiles.indexed_rows):
        part = sample[start : start + tiles.indexed_rows]
        for one, other in _near_pairs(rows, part, ids, thresholds.radii[thresholds.main], tiles):
            found += int(buckets.are_compared(one, other, thresholds.main).sum())
            total += len(one)
    return found, total


def _near_pairs(
    rows: Rows, sample: Ids, ids: Ids, radius: float, tiles: Tiles
) -> Iterator[tuple[Ids, Ids]]:
    vectors = rows.take(sample)
    index = tiles.index(vectors)
    room = np.full(len(sample), _MOST_PAIRS_OF_A_ROW)
    with tiles.progress("Measuring the recall", len(ids)) as bar:
        for start, piece in rows.pieces(ids, tiles.query_rows(len(sample))):
            found = within(index, piece, radius)
            places, others = found.indexed, ids[start + found.queries]
            (order,) = np.nonzero(sample[places] != others)
            order = order[places[order].argsort(kind="stable")]
            places, others = places[order], others[order]
            counted = np.arange(len(places)) - places.searchsorted(places) < room[places]
            yield sample[places[counted]], others[counted]
            room -= np.bincount(places[counted], minlength=len(room))
            if not room.all():
                (places,) = np.nonzero(room)
                if len(places) == 0:
                    return
                sample, room, vectors = sample[places], room[places], vectors[places.tolist()]
                index = tiles.index(vectors)
            bar.update(len(piece))
