"""The whole pipeline on a billion rows in host memory, with and without a GPU memory budget."""

import contextlib
import time
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from common.tables import OURS
from hotops.pq import PQEncoder, PQKMeans
from pq.checks import check_codes, check_labels
from pq.inputs import perturbed_on_host, short
from pq.summary import PEAK_MEMORY, PIPELINE
from pq.trial import Bench

GIB = 1 << 30
BUDGET = 4 * GIB
ITERATIONS = 5


def run(bench: Bench) -> None:
    start = time.perf_counter()
    rows = perturbed_on_host(bench.mqn, bench.rows(1_000_000_000))
    print(f"Made {rows.nbytes / 1e9:.1f} GB of rows in {time.perf_counter() - start:.1f} s")

    codes, labels = _pipeline(bench, "default budget", rows, None)
    bench.add_distinct_share(PIPELINE, torch.from_numpy(codes).to(bench.device))
    del codes
    _, budget_labels = _pipeline(bench, "4 GiB budget", rows, BUDGET)
    if not np.array_equal(labels, budget_labels):
        raise AssertionError("the memory budget changed the labels")
    print(f"Both budgets give the same {len(labels):,} labels")


def _pipeline(
    bench: Bench, case: str, rows: NDArray, budget: int | None
) -> tuple[NDArray, NDArray]:
    title = f"{PIPELINE} on {short(len(rows))} rows"
    run = {"device": bench.device, "memory_budget": budget}
    stage_seconds = []

    @contextlib.contextmanager
    def stage(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        stage_seconds.append(time.perf_counter() - start)
        bench.report.add(title, f"{case}: {name}", {OURS: stage_seconds[-1]}, unit="s")

    encoder = PQEncoder(m=6)
    kmeans = PQKMeans(encoder, bench.clusters(100_000), ITERATIONS, tol=0)
    training_rows = rows[: bench.rows(50_000_000)]
    with _watched_gpu_memory(bench, case, budget):
        with stage(f"train the encoder on {short(len(training_rows))} rows"):
            encoder.fit(training_rows, verbose=0, **run)
        with stage("encode"):
            codes = encoder.transform(rows, verbose=0, **run)
        with stage(f"{ITERATIONS} iterations at {short(kmeans.k)} centres, and the assignment"):
            labels = kmeans.fit_predict(codes, **run)
        bench.report.add(title, f"{case}: total", {OURS: sum(stage_seconds)}, unit="s")

    check_codes(encoder, rows, codes, bench.device)
    checked = check_labels(kmeans, codes, labels, bench.device)
    print(
        f"{checked:,} sampled codes and labels equal brute force. {kmeans.n_iter_} iterations, "
        f"mean distance {kmeans.inertia_ / len(rows):.3f}, "
        f"{np.sum(kmeans.cluster_sizes_ == 0):,} of {kmeans.k:,} clusters empty"
    )
    return codes, labels


@contextlib.contextmanager
def _watched_gpu_memory(bench: Bench, case: str, budget: int | None) -> Iterator[None]:
    """Records the block's peak, and makes torch's allocator refuse to go beyond the budget."""
    if bench.device.type != "cuda":
        yield
        return
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    if budget is not None:
        _, total = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(min(1.0, (reserved + budget) / total))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    for name, peak in [
        ("in tensors", torch.cuda.max_memory_allocated() - allocated),
        ("with torch's cache", torch.cuda.max_memory_reserved() - reserved),
    ]:
        bench.report.add(PEAK_MEMORY, f"{case}: {name}", {OURS: peak / GIB}, unit="GiB")
