"""The time and memory that loading a tokenizer.json takes, in a new process. Linux only."""

import importlib
import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tokenizer_contenders import LOADERS, UnsupportedError


def loading_cost(library: str, path: Path, rounds: int) -> tuple[float, float] | None:
    """Milliseconds, and the MiB that the process's peak lies above its size before."""
    command = [sys.executable, __file__, library, str(path)]
    costs = [json.loads(subprocess.check_output(command)) for _ in range(rounds)]
    if costs[0] is None:
        return None
    milliseconds, mebibytes = map(statistics.median, zip(*costs, strict=True))
    return milliseconds, mebibytes


def _mebibytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _measure(library: str, path: Path) -> tuple[float, float] | None:
    importlib.import_module(library)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = _mebibytes("VmRSS")
    start = time.perf_counter()
    try:
        LOADERS[library](path, 1)
    except UnsupportedError:
        return None
    return (time.perf_counter() - start) * 1e3, _mebibytes("VmHWM") - before


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1], Path(sys.argv[2]))))
