"""The time and memory that loading a tokenizer.json takes, in a new process. Linux only."""

import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tokenizer.contenders import LOADERS, UnsupportedError, import_library


def loading_cost(library: str, path: Path, rounds: int) -> tuple[float, float] | None:
    """Milliseconds, and the MiB that the process's peak lies above its size before."""
    command = [sys.executable, "-m", __name__, library, str(path), str(rounds)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return json.loads(subprocess.check_output(command, env=environment))


def _mebibytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _measure(library: str, path: Path) -> tuple[float, float] | None:
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = _mebibytes("VmRSS")
    start = time.perf_counter()
    try:
        LOADERS[library](path, 1)
    except UnsupportedError:
        return None
    return (time.perf_counter() - start) * 1e3, _mebibytes("VmHWM") - before


def _measure_rounds(library: str, path: Path, rounds: int) -> tuple[float, float] | None:
    """Importing takes longer than loading, so all rounds but the last are forks of one import."""
    import_library(library)
    costs = []
    for _ in range(rounds - 1):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            costs.append(pool.submit(_measure, library, path).result())
    last = _measure(library, path)
    # A fork's peak also counts the library's code, which it has to map again.
    return last and (statistics.median(cost[0] for cost in [*costs, last]), last[1])


if __name__ == "__main__":
    print(json.dumps(_measure_rounds(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))))
