"""Shows what ten times the input costs, in CPU time and peak memory, for each kind of file.

All the inputs are synthetic. Each measurement has a process of its own, and one thread.
With --corpus, it times `python -m hotops tokenize` on all cores instead.
"""

import argparse
import contextlib
import functools
import importlib.metadata
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch

from common.options import argument_parser, chosen_peers
from common.plots import dot_chart
from common.processes import host_cost, in_child_process
from common.records import OURS
from common.report import Measurement, Report
from files import corpus
from files.cases import CASES
from files.summary import CPU_TIME, PEAK_MEMORY, SCALES

# The warm-up file is this many times smaller than the smaller of the measured ones.
WARMUP_DIVISOR = 100


def write_input(name: str, folder: Path, count: int) -> Path:
    folder.mkdir()
    CASES[name].write(folder / name, count)
    return folder / name


def cost(name: str, warmup: Path, path: Path) -> tuple[float, float]:
    CASES[name].read(warmup)
    return host_cost(lambda: CASES[name].read(path), time.process_time)


def measure(name: str, rounds: int, tiny: bool) -> list[Measurement]:
    """All the work is done in child processes, so that none inherits freed memory to reuse."""
    warmup_count = CASES[name].count // WARMUP_DIVISOR
    count = warmup_count if tiny else CASES[name].count
    measurements = []
    with tempfile.TemporaryDirectory() as scratch:
        warmup = in_child_process(write_input, name, Path(scratch, "warmup"), warmup_count)
        paths = [
            in_child_process(write_input, name, Path(scratch, str(x)), x * count) for x in SCALES
        ]
        megabytes = float(f"{paths[0].stat().st_size / 1e6:.2g}")
        for scale, path in zip(SCALES, paths, strict=True):
            costs = [in_child_process(cost, name, warmup, path) for _ in range(rounds)]
            case = {"file": name, "base_megabytes": megabytes, "scale": scale}
            for metric, values in zip(
                (CPU_TIME, PEAK_MEMORY), zip(*costs, strict=True), strict=True
            ):
                measurements.append(Measurement(metric, case, {OURS: statistics.median(values)}))
    return measurements


def time_the_command(arguments: argparse.Namespace) -> None:
    report = Report("corpus", arguments.out, "cpu", [corpus.PEER])
    size = (
        (2, 2, 1) if arguments.tiny else (arguments.megabytes, arguments.threads, arguments.rounds)
    )
    for name in "pyarrow", "isal", corpus.PEER:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            report.record.machine["packages"][name] = importlib.metadata.version(name)
    with_peer = bool(chosen_peers(arguments, [corpus.PEER]))
    with report.section("corpus"), tempfile.TemporaryDirectory() as scratch:
        for measurement in corpus.measure(Path(scratch), *size, with_peer):
            report.add(*measurement)
    report.finish()


def main() -> None:
    parser = argument_parser(__doc__, [corpus.PEER])
    parser.add_argument("--corpus", action="store_true", help="time the tokenize command")
    parser.add_argument("--megabytes", type=int, default=2400, help="of text, for --corpus")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="for --corpus")
    parser.add_argument("--files", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    parser.add_argument("--jobs", type=int, default=1, help="files measured at once")
    arguments = parser.parse_args()
    if arguments.corpus:
        time_the_command(arguments)
        return
    import transformers

    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    transformers.LlamaForCausalLM  # noqa: B018  (imports it once, for all the children)

    report = Report("files", arguments.out, "cpu")
    options = (1 if arguments.tiny else arguments.rounds), arguments.tiny
    sections = {name: functools.partial(measure, name, *options) for name in arguments.files}
    report.run_sections(sections, arguments.jobs)
    report.finish(dot_chart)


if __name__ == "__main__":
    main()
