"""Lists where one call spends its time."""

import cProfile
import pstats
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity

from common.timing import Call

LINES = 32
NAME_LENGTH = 130


class Cost(NamedTuple):
    time_us: float
    calls: int
    name: str


class Profile:
    """Runs `call`, and records its GPU kernels or, if `device` is the CPU, its ops."""

    def __init__(self, call: Call, device: str | torch.device) -> None:
        self._on_gpu = torch.device(device).type == "cuda"
        activity = ProfilerActivity.CUDA if self._on_gpu else ProfilerActivity.CPU
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*clears events at the end of each cycle")
            with torch.profiler.profile(activities=[activity]) as self._profiler:
                call()
                torch.get_device_module(device).synchronize()

    def costs(self) -> list[Cost]:
        """Takes longer than the call itself."""
        time = "self_device_time_total" if self._on_gpu else "self_cpu_time_total"
        rows = self._profiler.key_averages()
        return [Cost(getattr(row, time), row.count, row.key) for row in rows if getattr(row, time)]


def top_kernels(call: Call, device: str | torch.device) -> str:
    """The GPU kernels, or the CPU ops, that take the most time."""
    return largest(Profile(call, device).costs())


def top_functions(call: Call) -> str:
    """The Python and built-in functions that take the most time, not counting their callees."""
    with cProfile.Profile() as profiler:
        call()
    return largest(
        Cost(1e6 * own_seconds, calls, f"{function} {Path(file).name}:{line}")
        for (file, line, function), (_, calls, own_seconds, *_) in pstats.Stats(
            profiler
        ).stats.items()
    )


def largest(costs: Iterable[Cost]) -> str:
    ranked = sorted(costs, reverse=True)
    lines = [f"{x.time_us:8.0f} µs {x.calls:4} × {_short_name(x.name)}" for x in ranked[:LINES]]
    total_us, calls = sum(x.time_us for x in ranked), sum(x.calls for x in ranked)
    return "\n".join([*lines, f"{total_us:8.0f} µs {calls:4} × in all"])


def _short_name(name: str) -> str:
    return re.sub(r"^void |(\w+|\(anonymous namespace\))::", "", name)[:NAME_LENGTH]
