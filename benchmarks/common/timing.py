"""Measures one call: its time on the GPU, its time on the wall clock, and its memory."""

import functools
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

Call = Callable[[], object]
Span = tuple[torch.cuda.Event, torch.cuda.Event]

WARMUP_CALLS = 3
# About a millisecond, which is longer than Python and autograd need to queue any contender.
HEAD_START_CYCLES = 2_000_000
COPY_BYTES = 1 << 30
PRODUCT_SIDE = 8192


def device_time_us(call: Call, *, prepare: Call | None = None, repeats: int = 15) -> float:
    """The median time that `call` keeps the GPU busy, starting from a cold L2 cache.

    `prepare` runs before each call, outside the timed region. A call that waits for the GPU is
    charged for the gap that it causes.
    """
    spans = []
    for _ in range(WARMUP_CALLS + repeats):
        if prepare is not None:
            prepare()
        spans.append(_queue_timed(call))
    return _median_us(spans[WARMUP_CALLS:])


def device_times_in_turns_us(
    contenders: Mapping[str, Call], *, rounds: int = 5
) -> dict[str, float]:
    """As device_time_us, for warm calls whose large products make the GPU lower its clock.

    The contenders take turns in a shuffled order, so that none always inherits another's heat.
    """
    spans: dict[str, list[Span]] = {name: [] for name in contenders}
    for seed in range(rounds):
        for name in random.Random(seed).sample(list(contenders), len(contenders)):
            spans[name].append(_queue_timed(contenders[name]))
    return {name: _median_us(spans[name]) for name in contenders}


def wall_times_us(
    contenders: Mapping[str, Call],
    *,
    calls: int = 100,
    rounds: int = 9,
    warmup_calls: int = WARMUP_CALLS,
) -> dict[str, float]:
    """Each contender's median wall time a call. They take turns, so drift hits them alike."""
    for call in contenders.values():
        for _ in range(min(calls, warmup_calls)):
            call()
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            samples[name].append(_mean_wall_time_us(call, calls))
    return {name: statistics.median(times) for name, times in samples.items()}


@functools.cache
def copy_rate() -> float:
    """Bytes read plus bytes written a second, in a large device-to-device copy."""
    source = torch.randint(256, (COPY_BYTES,), dtype=torch.uint8, device="cuda")
    destination = torch.empty_like(source)
    return 2 * COPY_BYTES / (1e-6 * device_time_us(lambda: destination.copy_(source)))


def ceiling_us(bytes_moved: float) -> float:
    """The time that this much memory traffic takes at the copy rate."""
    return 1e6 * bytes_moved / copy_rate()


@functools.cache
def product_rate(dtype: torch.dtype) -> float:
    """Floating-point operations a second, in a large matrix product."""
    left, right = torch.randn(2, PRODUCT_SIDE, PRODUCT_SIDE, dtype=dtype, device="cuda")
    return 2 * PRODUCT_SIDE**3 / (1e-6 * device_time_us(lambda: left @ right.T))


def extra_peak_mib(call: Call) -> float:
    """The most GPU memory that `call` holds at once, its results included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def _queue_timed(call: Call) -> Span:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # Evicting by a read leaves no dirty lines for the call to write back.
    _l2_evictor().sum()
    # The GPU spins while the host queues the call, so launch overhead stays out of the span.
    torch.cuda._sleep(HEAD_START_CYCLES)
    start.record()
    call()
    end.record()
    return start, end


def _median_us(spans: Sequence[Span]) -> float:
    torch.cuda.synchronize()
    return 1e3 * statistics.median(start.elapsed_time(end) for start, end in spans)


@functools.cache
def _l2_evictor() -> torch.Tensor:
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    return torch.rand(l2_bytes, device="cuda")  # Four bytes each: four times the cache.


def _mean_wall_time_us(call: Call, calls: int) -> float:
    _wait_for_gpu()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    _wait_for_gpu()
    return 1e6 * (time.perf_counter() - start) / calls


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
