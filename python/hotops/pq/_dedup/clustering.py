"""Fits the clusters on a sample, chooses the number of probes, and labels all rows.

Every decision rests on the index's exact distances or on NumPy's arithmetic on the host, so none
depends on the device or the thread count. What is decided for one threshold ignores the others.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotops.pq._dedup.buckets import MAX_CLUSTERS, Buckets, Layout, probes_needed
from hotops.pq._dedup.rows import HeldRows, Ids, Rows, gathered, random_places
from hotops.pq._dedup.search import search
from hotops.pq._dedup.thresholds import Thresholds
from hotops.pq._dedup.tiles import Tiles
from hotops.pq._dedup.verdicts import Verdicts
from hotops.pq._float_kmeans import KMeans

_EXHAUSTIVE_ROWS = 20_000
_TRAINING_ROWS_FOR_A_CLUSTER = 32
_ITERATIONS = 4
_SAMPLE_DRAW = 0

# The probes are chosen to find this share of trial pairs that lie exactly at the threshold.
_TRIAL_PAIRS, _TRIAL_RECALL = 4096, 0.995
_FEWEST_PROBES, _USUAL_PROBES, _MOST_PROBES = 2, 16, 128
# A cluster may join a crowd if this share of its pairs is near.
_CROWDED_SHARE = 0.25
_PAIRS_AT_ONCE = 1024


@dataclass(frozen=True)
class Settings:
    metric: str
    clusters: int | None
    probes: int | None
    seed: int


def make_buckets(
    rows: Rows, ids: Ids, count: int, thresholds: Thresholds, settings: Settings, tiles: Tiles
) -> Buckets:
    """For the rows `ids`, of `count` rows in all."""
    clusters = settings.clusters or _default_clusters(len(ids))
    if clusters == 1:
        labels = np.ones((count, 1), np.uint16)
        labels[ids] = 0
        return Buckets(Layout.one_cluster(len(thresholds.radii)), labels)
    if clusters > len(ids):
        kind = "rows" if len(ids) == count else "rows that aren't all zeros"
        raise ValueError(
            f"expected at most as many clusters as the {len(ids)} {kind}, got {clusters}"
        )

    layout, index = _fit(rows, ids, clusters, thresholds, settings, tiles)
    probes = max(layout.probes)
    labels = np.full((count, probes), layout.clusters, np.uint16)
    with tiles.progress("Assigning", len(ids)) as bar:
        for start, piece in rows.pieces(ids, tiles.query_rows(max(probes, layout.clusters // 16))):
            labels[ids[start : start + len(piece)]] = tiles.nearest(index, piece, probes)
            bar.update(len(piece))
    return Buckets(layout, labels)


def _default_clusters(count: int) -> int:
    # Labelling costs `clusters` distances a row, and comparing costs probes * count / clusters.
    return 1 if count <= _EXHAUSTIVE_ROWS else min(2 * math.isqrt(count), MAX_CLUSTERS)


def _fit(
    rows: Rows, ids: Ids, clusters: int, thresholds: Thresholds, settings: Settings, tiles: Tiles
) -> tuple[Layout, Any]:
    """The layout, and an index of the centres."""
    training_rows = _TRAINING_ROWS_FOR_A_CLUSTER * clusters
    places = random_places(len(ids), training_rows + _TRIAL_PAIRS, settings.seed, _SAMPLE_DRAW)
    in_order = np.sort(places)
    sample = gathered(rows, ids[in_order], tiles.query_rows(), torch.device("cpu"))
    sample = sample[torch.from_numpy(in_order.searchsorted(places))]
    # A row lies unusually deep inside a cluster that it has helped to make, so trials use others.
    training, trial = sample[:training_rows], sample[-_TRIAL_PAIRS:]

    run = tiles.run
    kmeans = KMeans(
        clusters, _ITERATIONS, metric=settings.metric, seed=settings.seed, verbose=run.verbose
    )
    limits: dict[str, Any] = {"memory_budget": run.budget, "batch_size": run.batch_size}
    kmeans.fit(training, device=run.device, compute_labels=False, **limits)
    centers = torch.from_numpy(_distinct(np.asarray(kmeans.cluster_centers_, np.float32)))
    index = tiles.index(centers)

    homes = tiles.nearest(index, training, 1)[:, 0]
    tried, near = _near_counts(training.numpy(), homes, len(centers), thresholds.radii)
    leaders = [
        _leaders(centers, tried, counts, radius, tiles)
        for counts, radius in zip(near, thresholds.radii, strict=True)
    ]
    if settings.probes is None:
        trials = _Trials(trial, settings.metric, index, len(centers), tiles)
        probes = list(map(trials.probes, thresholds.radii, leaders))
    else:
        probes = [min(settings.probes, len(centers))] * len(leaders)
    return Layout(probes, leaders, near[0] > 0), index


def _distinct(centers: NDArray[np.float32]) -> NDArray[np.float32]:
    """A repeated centre would get no members, and only use up probes."""
    return centers[sorted({center.tobytes(): i for i, center in enumerate(centers)}.values())]


def _near_counts(
    sample: NDArray[np.float32], homes: NDArray[np.int32], clusters: int, radii: list[float]
) -> tuple[Ids, list[Ids]]:
    """How many random pairs of each cluster's members were tried, and were near at each radius."""
    order = homes.argsort(kind="stable")
    same_home = homes[order[1:]] == homes[order[:-1]]
    first, second = order[:-1][same_home], order[1:][same_home]
    distances = np.empty(len(first))
    for start in range(0, len(first), _PAIRS_AT_ONCE):
        part = slice(start, start + _PAIRS_AT_ONCE)
        distances[part] = np.square(sample[first[part]] - sample[second[part]]).sum(1)
    homes = homes[first]
    near = [np.bincount(homes[distances <= radius], minlength=clusters) for radius in radii]
    return np.bincount(homes, minlength=clusters), near


def _leaders(centers: Tensor, tried: Ids, near: Ids, radius: float, tiles: Tiles) -> Ids:
    """Crowded clusters make a crowd if their centres are near-duplicates themselves."""
    leaders = np.arange(len(centers))
    # A cluster that is too small to have a tried pair may join too. The largest clusters lead.
    crowded = np.flatnonzero(near >= _CROWDED_SHARE * tried)
    crowded = crowded[np.argsort(-near[crowded], kind="stable")]
    if near[crowded].any():
        verdicts = Verdicts(len(crowded), Thresholds([radius], [radius], 0))
        buckets = Buckets(Layout.one_cluster(1), np.zeros((len(crowded), 1), np.uint16))
        rows = HeldRows(centers[torch.from_numpy(crowded)].to(tiles.run.device))
        search(rows, buckets, verdicts, tiles)
        leaders[crowded] = crowded[verdicts.representatives]
    return leaders


class _Trials:
    """Makes pairs at any distance, by moving sampled rows in directions in which the rows vary."""

    def __init__(
        self, sample: Tensor, metric: str, index: Any, clusters: int, tiles: Tiles
    ) -> None:
        rows = sample.numpy()
        directions = np.roll(rows, 1, 0) - np.roll(rows, 2, 0)
        if metric == "cosine":
            directions -= (directions * rows).sum(1, keepdims=True) * rows
        directions = torch.ops.hotops._pq_normalize(torch.from_numpy(directions)).numpy()
        usable = np.isfinite(directions).all(1)
        self._rows, self._directions = rows[usable], directions[usable]
        self._metric = metric
        self._index = index
        self._clusters = clusters
        self._tiles = tiles
        self._labels: dict[int, NDArray[np.int32]] = {}

    def probes(self, radius: float, leaders: Ids) -> int:
        """The fewest that find enough of the pairs at this squared distance."""
        if len(self._rows) == 0:
            return min(_FEWEST_PROBES, self._clusters)
        if self._metric == "cosine":
            along, across = 1 - radius / 2, math.sqrt(radius * (1 - radius / 4))
        else:
            along, across = 1, math.sqrt(radius)
        moved = along * self._rows + across * self._directions
        for count in (min(limit, self._clusters) for limit in (_USUAL_PROBES, _MOST_PROBES)):
            if count not in self._labels:
                self._labels[count] = self._nearest(self._rows, count)
            needed = probes_needed(self._labels[count], self._nearest(moved, count), leaders)
            probes = int(np.quantile(needed, _TRIAL_RECALL, method="higher"))
            if probes <= count:
                break
        return min(max(probes, _FEWEST_PROBES), count)

    def _nearest(self, rows: NDArray[np.float32], count: int) -> NDArray[np.int32]:
        return self._tiles.nearest(self._index, torch.from_numpy(rows), count)
