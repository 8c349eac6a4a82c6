"""Times the iterations of KMeans alone, and compares it with flash-kmeans on the GPU."""

from collections.abc import Callable

import torch
from numpy.typing import NDArray
from torch import Tensor

from common.records import OURS, Columns, Failure, Metric, Results
from common.report import Report
from common.timing import wall_times_us
from hotops._lockstep import Lockstep
from hotops.pq import KMeans
from hotops.pq._io.source import Source
from hotops.pq._run import plan_run
from hotops.pq._shard import Shard
from hotops.pq._train_float_kmeans import Settings, Trainer
from pq.kmeans_summary import GPU_ERROR, GPU_PEER, MEAN_ITERATION, WHOLE_FIT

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
# Each of these also runs with its rows in a few groups, this many standard deviations apart.
GROUPED_SHAPES = [(5_000_000, 128, 1000), (1_000_000, 1024, 1000)]
GROUPS, SEPARATIONS = 10, (3, 10)
FIT_SHAPE, FIT_ITERATIONS = (5_000_000, 128, 2000), 20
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


def with_flash_kmeans(rows: Tensor, k: int, iterations: int, start: Tensor | None = None) -> Tensor:
    from flash_kmeans import batch_kmeans_Euclid

    first = None if start is None else start[None]
    return batch_kmeans_Euclid(rows[None], k, iterations, init_centroids=first)[1][0]


def compare_iterations(
    report: Report, shape: tuple[int, int, int], separation: int, device: str, rounds: int
) -> None:
    """Both get the same values: flash-kmeans in float16, in which it is fastest."""
    count, width, k = shape
    rounds = 1 if count * width * k > _LONG_ITERATION else rounds
    halves = torch.randn(count, width, dtype=torch.float16, device=device)
    means = separation * torch.randn_like(halves[:GROUPS])
    halves += means[torch.randint(GROUPS, (count,), device=device)]
    rows = halves.float()
    trainers = new_trainers(rows, rows[:k], ITERATIONS, rounds)
    new_trainers(rows, rows[:k], 1, 1)[0].train()

    steps = {GPU_PEER: ITERATIONS}

    def ours() -> Tensor:
        state = trainers.pop().train()
        steps[OURS] = len(state.history)  # It stops if the centres no longer move.
        return state.centers

    def theirs(iterations: int = ITERATIONS) -> Tensor:
        return with_flash_kmeans(halves, k, iterations, halves[:k])

    case: Columns = {"rows": count, "width": width, "clusters": k, "separation": separation}
    _compare(report, MEAN_ITERATION, case, rows, ours, theirs, rounds, steps)


def compare_fits(report: Report, shape: tuple[int, int, int], device: str, rounds: int) -> None:
    """Each chooses its own start."""
    count, width, k = shape
    halves = torch.randn(count, width, dtype=torch.float16, device=device)
    rows = halves.float()

    def ours(iterations: int = FIT_ITERATIONS) -> NDArray:
        return KMeans(k, iterations, tol=0).fit(rows, device=device).cluster_centers_

    def theirs(iterations: int = FIT_ITERATIONS) -> Tensor:
        return with_flash_kmeans(halves, k, iterations)

    ours(1)
    case: Columns = {"rows": count, "width": width, "clusters": k, "iterations": FIT_ITERATIONS}
    _compare(report, WHOLE_FIT, case, rows, ours, theirs, rounds, {OURS: 1, GPU_PEER: 1})


def _compare(
    report: Report,
    metric: Metric,
    case: Columns,
    rows: Tensor,
    ours: Callable[[], Tensor | NDArray],
    theirs: Callable[..., Tensor],
    rounds: int,
    steps: dict[str, int],
) -> None:
    """The contenders return their centres. `theirs` may be given a number of iterations.

    Each time is divided by the contender's `steps`.
    """
    centers, results = {}, Results()
    contenders = {OURS: lambda: centers.update({OURS: ours()})}
    try:
        theirs(1)
        contenders[GPU_PEER] = lambda: centers.update({GPU_PEER: theirs()})
    except Exception as error:
        results[GPU_PEER] = Failure.of(error)
    times = wall_times_us(contenders, calls=1, rounds=rounds, warmup_calls=0)
    errors = {name: _error(rows[-_CHECKED_ROWS:], found) for name, found in centers.items()}
    if errors[OURS] > 1.05 * min(errors.values()):
        raise AssertionError(f"our clusters are worse: {errors}")
    report.add(metric, case, results | {name: us / 1e3 / steps[name] for name, us in times.items()})
    report.add(GPU_ERROR, case, results | errors)


def _error(rows: Tensor, centers: Tensor | NDArray) -> float:
    kmeans = KMeans(len(centers))
    kmeans.cluster_centers_ = torch.as_tensor(centers).float()
    return -kmeans.score(rows, device=rows.device) / len(rows)
