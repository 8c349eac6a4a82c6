"""The time and memory that loading a tokenizer.json takes, in a new process."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from common.processes import host_cost, in_child_process
from tokenizer.contenders import LOADERS, import_library


def loading_cost(library: str, path: Path, rounds: int) -> tuple[float, float]:
    """Milliseconds, and the rise of peak resident memory in MiB."""
    command = [sys.executable, "-m", __name__, library, str(path), str(rounds)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return json.loads(subprocess.check_output(command, env=environment))


def _measure(library: str, path: Path) -> tuple[float, float]:
    return host_cost(lambda: LOADERS[library](path, 1), time.perf_counter)


def _measure_rounds(library: str, path: Path, rounds: int) -> tuple[float, float]:
    # Importing takes longer than loading, so import once and fork for all rounds but the last.
    import_library(library)
    costs = [in_child_process(_measure, library, path) for _ in range(rounds - 1)]
    # Memory comes from the last round: a fork's peak also counts mapping the library's code again.
    costs.append(_measure(library, path))
    return statistics.median(milliseconds for milliseconds, _ in costs), costs[-1][1]


if __name__ == "__main__":
    print(json.dumps(_measure_rounds(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))))
