"""Times the iterations of KMeans alone, without its survey of the data and its start."""

from functools import partial

import torch
from torch import Tensor

from common.records import OURS, Failure, Results
from common.report import Report
from common.timing import wall_times_us
from hotops._lockstep import Lockstep
from hotops.pq import KMeans
from hotops.pq._io.source import Source
from hotops.pq._run import plan_run
from hotops.pq._shard import Shard
from hotops.pq._train_float_kmeans import Settings, Trainer
from pq.kmeans_summary import GPU_PEER, MEAN_ITERATION

ITERATIONS = 10
# Rows, width and clusters.
GPU_SHAPES = [
    (5_000_000, 128, 1000),
    (5_000_000, 128, 10_000),
    (1_000_000, 128, 100_000),
    (2_000_000, 384, 1000),
    (2_000_000, 384, 10_000),
    (1_000_000, 1024, 1000),
    (1_000_000, 1024, 10_000),
    (500_000, 1024, 100_000),
]
_CHECKED_ROWS = 100_000
# With more products than this in an iteration, a fit is long enough to be timed only once.
_LONG_ITERATION = 5e12


def new_trainers(rows: Tensor, start: Tensor, iterations: int, count: int) -> list[Trainer]:
    """Each can be timed once, since it keeps the rounded rows and the sums of its first pass."""
    source = Source("X", rows, rereads=True)
    run = plan_run(source, rows.device, None, 0, verbose=False)
    shard = Shard(Lockstep(None), source, run.device)
    settings = Settings(len(start), iterations, 0, "l2", 0)
    trainers = [Trainer(source, shard, run, None, settings, None) for _ in range(count)]
    for trainer in trainers:
        trainer._start = lambda: start
    return trainers


def with_flash_kmeans(rows: Tensor, start: Tensor, iterations: int) -> Tensor:
    from flash_kmeans import batch_kmeans_Euclid

    return batch_kmeans_Euclid(rows[None], len(start), iterations, init_centroids=start[None])[1][0]


def compare_on_gpu(report: Report, shape: tuple[int, int, int], device: str, rounds: int) -> None:
    """Both get the same Gaussian values: flash-kmeans in float16, in which it is fastest."""
    count, width, k = shape
    rounds = 1 if count * width * k > _LONG_ITERATION else rounds
    halves = torch.randn(count, width, dtype=torch.float16, device=device)
    rows = halves.float()
    trainers = new_trainers(rows, rows[:k], ITERATIONS, rounds)
    centers, iterations = {}, {GPU_PEER: ITERATIONS}

    def ours() -> None:
        state = trainers.pop().train()
        centers[OURS], iterations[OURS] = state.centers, len(state.history)

    def theirs(iterations: int = ITERATIONS) -> None:
        centers[GPU_PEER] = with_flash_kmeans(halves, halves[:k], iterations)

    new_trainers(rows, rows[:k], 1, 1)[0].train()
    contenders, results = {OURS: ours}, Results()
    try:
        theirs(1)
        contenders[GPU_PEER] = theirs
    except Exception as error:
        results[GPU_PEER] = Failure.of(error)
    times = wall_times_us(contenders, calls=1, rounds=rounds, warmup_calls=0)
    errors = list(map(partial(_error, rows[-_CHECKED_ROWS:]), centers.values()))
    if max(errors) > 1.01 * min(errors):
        raise AssertionError(f"the errors of {list(centers)} differ: {errors}")
    results |= {name: time / 1e3 / iterations[name] for name, time in times.items()}
    report.add(MEAN_ITERATION, {"rows": count, "width": width, "clusters": k}, results)


def _error(rows: Tensor, centers: Tensor) -> float:
    kmeans = KMeans(len(centers))
    kmeans.cluster_centers_ = centers.float()
    return -kmeans.score(rows, device=rows.device)
