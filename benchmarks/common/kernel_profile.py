"""Lists where one call spends its time."""

import re

import torch
from torch.profiler import ProfilerActivity

from common.timing import Call

LINES = 32
NAME_LENGTH = 100


def top_kernels(call: Call, device: str | torch.device) -> str:
    """The GPU kernels, or the CPU ops, that take the most time."""
    on_gpu = torch.device(device).type == "cuda"
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity], acc_events=True) as profiler:
        call()
        torch.get_device_module(device).synchronize()
    kernels = [
        (row.self_device_time_total if on_gpu else row.self_cpu_time_total, row.count, row.key)
        for row in profiler.key_averages()
    ]
    lines = [
        f"{time_us:8.0f} µs {count:4} × {_short_name(name)}"
        for time_us, count, name in sorted(kernels, reverse=True)[:LINES]
    ]
    total_us = sum(time_us for time_us, _, _ in kernels)
    return "\n".join([*lines, f"{total_us:8.0f} µs in all kernels"])


def _short_name(name: str) -> str:
    return re.sub(r"^void |(\w+|\(anonymous namespace\))::", "", name)[:NAME_LENGTH]
