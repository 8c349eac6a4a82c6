"""Measures host memory, and runs a function in a forked process. Linux only."""

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def in_child_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def host_cost(call: Callable[[], object], clock: Callable[[], float]) -> tuple[float, float]:
    """The call's milliseconds on `clock`, and the MiB by which it raised peak resident memory."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = _status_mib("VmRSS"), clock()
    call()
    return (clock() - start) * 1e3, _status_mib("VmHWM") - before


def _status_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
