"""The whole pipeline on a billion rows in host memory, with and without a GPU memory budget."""

import contextlib
import time
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from common.records import OURS
from hotops.pq import PQEncoder, PQKMeans
from pq.checks import check_codes, check_labels
from pq.inputs import perturbed_on_host
from pq.summary import PEAK_MEMORY, PIPELINE
from pq.trial import Bench

GIB = 1 << 30
BUDGET_GIB = 4
ITERATIONS = 5


def run(bench: Bench) -> None:
    start = time.perf_counter()
    rows = perturbed_on_host(bench.mqn, bench.rows(1_000_000_000))
    print(f"Made {rows.nbytes / 1e9:.1f} GB of rows in {time.perf_counter() - start:.1f} s")

    codes, labels = _pipeline(bench, rows, None)
    bench.add_distinct_share("billion", torch.from_numpy(codes).to(bench.device))
    del codes
    _, budget_labels = _pipeline(bench, rows, BUDGET_GIB)
    if not np.array_equal(labels, budget_labels):
        raise AssertionError("the memory budget changed the labels")
    print(f"Both budgets give the same {len(labels):,} labels")


def _pipeline(bench: Bench, rows: NDArray, budget_gib: int | None) -> tuple[NDArray, NDArray]:
    case = {"rows": len(rows), "budget_gib": budget_gib}
    run = {"device": bench.device, "memory_budget": budget_gib and budget_gib * GIB}
    stage_seconds = []

    @contextlib.contextmanager
    def stage(name: str, **sizes: int) -> Iterator[None]:
        start = time.perf_counter()
        yield
        stage_seconds.append(time.perf_counter() - start)
        bench.report.add(PIPELINE, case | {"stage": name, **sizes}, {OURS: stage_seconds[-1]})

    encoder = PQEncoder(m=6)
    kmeans = PQKMeans(encoder, bench.clusters(100_000), ITERATIONS, tol=0)
    training_rows = rows[: bench.rows(50_000_000)]
    with _watched_gpu_memory(bench, budget_gib):
        with stage("train", training_rows=len(training_rows)):
            encoder.fit(training_rows, verbose=0, **run)
        with stage("encode"):
            codes = encoder.transform(rows, verbose=0, **run)
        with stage("cluster", iterations=ITERATIONS, centres=kmeans.k):
            labels = kmeans.fit_predict(codes, **run)
        bench.report.add(PIPELINE, case | {"stage": "total"}, {OURS: sum(stage_seconds)})

    check_codes(encoder, rows, codes, bench.device)
    checked = check_labels(kmeans, codes, labels, bench.device)
    print(
        f"{checked:,} sampled codes and labels equal brute force. {kmeans.n_iter_} iterations, "
        f"mean distance {kmeans.inertia_ / len(rows):.3f}, "
        f"{np.sum(kmeans.cluster_sizes_ == 0):,} of {kmeans.k:,} clusters empty"
    )
    return codes, labels


@contextlib.contextmanager
def _watched_gpu_memory(bench: Bench, budget_gib: int | None) -> Iterator[None]:
    """Records the block's peak, and makes torch's allocator refuse to go beyond the budget."""
    if bench.device.type != "cuda":
        yield
        return
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    if budget_gib is not None:
        _, total = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(min(1.0, (reserved + budget_gib * GIB) / total))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    for name, peak in [
        ("allocated", torch.cuda.max_memory_allocated() - allocated),
        ("reserved", torch.cuda.max_memory_reserved() - reserved),
    ]:
        bench.report.add(
            PEAK_MEMORY, {"budget_gib": budget_gib, "memory": name}, {OURS: peak / GIB}
        )
