"""Measures one call's time on the device, its wall time and its GPU memory."""

import contextlib
import functools
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

Call = Callable[[], object]
# Gives a call's time in µs, once the device has finished the call.
Timer = Callable[[], float]

WARMUP_CALLS = 3
# About a millisecond, which is longer than Python and autograd need to queue any contender.
HEAD_START_CYCLES = 2_000_000
# The CPU is timed only in dry runs, so its sizes are small.
COPY_BYTES = {"cuda": 1 << 30, "cpu": 1 << 20}
MATMUL_SIZE = {"cuda": 8192, "cpu": 64}


def device_time_us(
    call: Call, device: str, *, prepare: Call | None = None, repeats: int = 15
) -> float:
    """The median time that `call` keeps the device busy, starting from a cold L2 cache.

    `prepare` runs before each call, outside the timed region. If a call synchronizes, the GPU's
    idle time counts too.
    """
    timers = []
    for _ in range(WARMUP_CALLS + repeats):
        if prepare is not None:
            prepare()
        timers.append(_launch_timed(call, device))
    return _median_us(timers[WARMUP_CALLS:])


def interleaved_device_times_us(
    contenders: Mapping[str, Call], device: str, *, rounds: int = 5
) -> dict[str, float]:
    """As device_time_us, for warmed-up calls whose large matmuls make the GPU lower its clock.

    The contenders take turns in a shuffled order, so that throttling affects them equally.
    """
    timers: dict[str, list[Timer]] = {name: [] for name in contenders}
    for seed in range(rounds):
        for name in random.Random(seed).sample(list(contenders), len(contenders)):
            timers[name].append(_launch_timed(contenders[name], device))
    return {name: _median_us(timers[name]) for name in contenders}


def sustained_times_us(
    contenders: Mapping[str, Call], device: str, *, rounds: int = 7, turn_us: float = 20_000
) -> dict[str, float]:
    """Each contender's median time per call while the GPU never rests, as in training.

    They take turns of about `turn_us` in a shuffled order, after two rounds that heat the GPU.
    """
    if device == "cpu":
        return wall_times_us(contenders, calls=1, rounds=1)
    alone = wall_times_us(contenders, calls=1, rounds=1)
    times: dict[str, list[Timer]] = {name: [] for name in contenders}
    for seed in range(2 + rounds):
        for name in random.Random(seed).sample(list(contenders), len(contenders)):
            times[name].append(_launch_turn(contenders[name], math.ceil(turn_us / alone[name])))
    return {name: _median_us(times[name][2:]) for name in contenders}


def wall_times_us(
    contenders: Mapping[str, Call],
    *,
    calls: int = 100,
    rounds: int = 9,
    warmup_calls: int = WARMUP_CALLS,
) -> dict[str, float]:
    """Each contender's median wall time per call. They take turns, so drift affects all equally."""
    for call in contenders.values():
        for _ in range(min(calls, warmup_calls)):
            call()
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            samples[name].append(_mean_wall_time_us(call, calls))
    return {name: statistics.median(times) for name, times in samples.items()}


def wall_time_us(call: Call, **options: int) -> float:
    """As wall_times_us, for one contender."""
    return wall_times_us({"call": call}, **options)["call"]


def consecutive_times_us(call: Call, device: str, calls: int) -> list[float]:
    """The wall time from the end of one call's work to the end of the next's.

    As in training, the host may run ahead of the GPU, also of the work that is already queued.
    """
    if device == "cpu":
        return [_mean_wall_time_us(call, 1) for _ in range(calls)]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(calls + 1)]
    events[0].record()
    for event in events[1:]:
        call()
        event.record()
    _wait_for_gpu()
    return [1e3 * start.elapsed_time(end) for start, end in itertools.pairwise(events)]


@functools.cache
def memory_bandwidth(device: str) -> float:
    """Bytes read plus bytes written per second, in a large device-to-device copy."""
    source = torch.randint(256, (COPY_BYTES[device],), dtype=torch.uint8, device=device)
    destination = torch.empty_like(source)
    return 2 * source.nbytes / (1e-6 * device_time_us(lambda: destination.copy_(source), device))


def memory_ceiling_us(bytes_moved: float, device: str) -> float:
    """The time that this much memory traffic takes at the full memory bandwidth."""
    return 1e6 * bytes_moved / memory_bandwidth(device)


@functools.cache
def matmul_flops(dtype: torch.dtype, device: str) -> float:
    """Floating-point operations per second, in a large square matmul."""
    size = MATMUL_SIZE[device]
    left, right = torch.randn(2, size, size, dtype=dtype, device=device)
    return 2 * size**3 / (1e-6 * device_time_us(lambda: left @ right.T, device))


def extra_peak_mib(call: Call) -> float:
    """The most GPU memory that `call` holds at once, its results included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _launch_timed(call: Call, device: str) -> Timer:
    if device == "cpu":
        elapsed_us = _mean_wall_time_us(call, 1)
        return lambda: elapsed_us
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # Flushing L2 with a read leaves no dirty lines for the call to write back.
    _l2_flush_buffer().sum()
    # The GPU spins while the host queues the call, so launch overhead is not timed.
    torch.cuda._sleep(HEAD_START_CYCLES)
    start.record()
    call()
    end.record()
    return lambda: 1e3 * start.elapsed_time(end)


def _launch_turn(call: Call, calls: int) -> Timer:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(calls):
        call()
    end.record()
    return lambda: 1e3 * start.elapsed_time(end) / calls


def _median_us(timers: Sequence[Timer]) -> float:
    _wait_for_gpu()
    return statistics.median(timer() for timer in timers)


@functools.cache
def _l2_flush_buffer() -> torch.Tensor:
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    return torch.rand(l2_bytes, device="cuda")  # In float32, this is four times the cache's size.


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
