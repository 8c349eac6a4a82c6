"""near_duplicates: its arguments, and its steps in order."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from hotops._arguments import checked_bool, checked_choice, checked_int
from hotops.pq._dedup.buckets import MAX_CLUSTERS
from hotops.pq._dedup.clustering import Settings, make_buckets
from hotops.pq._dedup.recall import count_found
from hotops.pq._dedup.report import DuplicateReport
from hotops.pq._dedup.scan import scan
from hotops.pq._dedup.search import search
from hotops.pq._dedup.thresholds import Thresholds, checked_others, checked_threshold
from hotops.pq._dedup.tiles import Tiles
from hotops.pq._dedup.verdicts import Verdicts
from hotops.pq._io.source import Array, Data, Source
from hotops.pq._run import Device, plan_run
from hotops.pq._vector_space import METRICS

RECALL_ROWS = 2000


def near_duplicates(
    X: Data,
    threshold: float,
    *,
    metric: str = "cosine",
    clusters: int | None = None,
    probes: int | None = None,
    seed: int = 0,
    return_report: bool = False,
    other_thresholds: Iterable[float] | None = None,
    recall_rows: int | None = None,
    verbose: int = 0,
    device: Device = "auto",
    memory_budget: int | None = None,
    batch_size: int = 0,
) -> Any:
    """For each row, the int64 index of the row that stands for it: its own, if it is kept.

    Rows are taken in order. A row is removed if an earlier, kept row is found within the threshold,
    and the earliest such row stands for it. Exact copies are always found.

    Args:
        X: An array, a tensor or a source of chunks. The result is of the same kind.
        threshold: The least cosine similarity of duplicates, or their largest Euclidean distance.
        metric: "cosine" or "l2".
        clusters: How many clusters to search in. With 1, all pairs are compared. By default it
            follows from the number of rows.
        probes: In how many of its nearest clusters each row is looked up. By default it is chosen
            from the data, to find at least 99% of the pairs.
        seed: Seeds the samples and the clustering.
        return_report: Whether to return a `DuplicateReport` too.
        other_thresholds: The report counts the rows that each of these would remove. By default
            they are a few stricter ones.
        recall_rows: The report's recall is measured on this many rows, by default 2,000.
    """
    checked_choice("metric", metric, METRICS)
    threshold = checked_threshold("threshold", threshold, metric)
    settings = _checked_settings(metric, clusters, probes, seed)
    if checked_bool("return_report", return_report):
        others = checked_others(other_thresholds, threshold, metric)
        recall_rows = (
            RECALL_ROWS if recall_rows is None else checked_int("recall_rows", recall_rows)
        )
    elif other_thresholds is None and recall_rows is None:
        others, recall_rows = [], 0
    else:
        raise ValueError("other_thresholds and recall_rows have no effect without return_report")

    source = Source("X", X, rereads=True)
    tiles = Tiles(plan_run(source, device, memory_budget, batch_size, verbose), source.width)
    rows, is_zero, scale = scan(source, metric, [threshold, *others], tiles)
    count, ids = len(is_zero), np.flatnonzero(~is_zero)
    thresholds = Thresholds.of(others, threshold, metric, scale)
    buckets = make_buckets(rows, ids, count, thresholds, settings, tiles)
    verdicts = Verdicts(count, thresholds)
    verdicts.remove_copies(np.flatnonzero(is_zero))
    search(rows, buckets, verdicts, tiles)

    representatives: Array = verdicts.representatives
    if not source.is_numpy:
        representatives = torch.from_numpy(representatives).to(source.device)
    if not return_report:
        return representatives
    found, pairs = count_found(rows, ids, buckets, thresholds, recall_rows, seed, tiles)
    return representatives, DuplicateReport(
        rows=count,
        threshold=threshold,
        removed=verdicts.removed(),
        clusters=buckets.layout.clusters,
        probes=buckets.layout.probes[thresholds.main],
        recall_rows=min(recall_rows, len(ids)),
        recall_pairs=pairs,
        recall=found / pairs if pairs else None,
    )


def _checked_settings(metric: str, clusters: int | None, probes: int | None, seed: int) -> Settings:
    if clusters is not None:
        clusters = checked_int("clusters", clusters, 1, MAX_CLUSTERS)
    if probes is not None:
        probes = checked_int("probes", probes, 1, clusters or MAX_CLUSTERS)
    return Settings(metric, clusters, probes, checked_int("seed", seed))
