"""Records a benchmark's results as JSON, one plot and printed tables."""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import json
import multiprocessing
import os
import platform
import shlex
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

import hotops
from common.tables import Row, Table, format_result
from common.timing import copy_rate
from hotops._atomic import replacing
from tokenizer.contenders import tokenizers_1_version

PEER_PACKAGES = (
    "triton",
    "liger-kernel",
    "tokenizers",
    "gigatoken",
    "tiktoken",
    "chelombus",
    "faiss-cpu",
    "scikit-learn",
)


class Entry(NamedTuple):
    """The arguments of `Report.add`, as another process returns them."""

    table: str
    case: str
    results: Mapping[str, float | str]
    unit: str


class Report:
    """Writes `name`.json after every row, so that an interrupted run keeps its results.

    With `echo`, each row is also printed as it comes. Without `gpu`, none is started or named.
    """

    def __init__(self, name: str, out: Path, *, echo: bool = False, gpu: bool = True) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self._stem = out / name
        self._echo = echo
        self._command = _command()
        self._machine = machine_facts(gpu=gpu)
        self._tables: dict[str, Table] = {}
        self._unfinished: list[str] = []
        self._start = time.perf_counter()

    def add(
        self, table: str, case: str, results: Mapping[str, float | str], *, unit: str = "µs"
    ) -> None:
        """Adds one row. `results` is keyed by contender: OURS, the peers and maybe CEILING."""
        self._tables.setdefault(table, Table(table, unit)).rows.append(Row(case, dict(results)))
        self._write()
        if self._echo:
            cells = (f"{name} {format_result(result)}" for name, result in results.items())
            print(f"{table}, {unit}: {case}: {', '.join(cells)}", flush=True)

    @contextlib.contextmanager
    def section(self, name: str) -> Iterator[None]:
        """A block whose failure lets the next one run. The record names it until it has ended."""
        self._unfinished.append(name)
        self._write()
        try:
            yield
        except Exception:
            traceback.print_exc()
        else:
            self._unfinished.remove(name)
            self._write()
        print(f"({name} ended at {time.perf_counter() - self._start:.0f} s)", flush=True)

    def add_sections(self, sections: Mapping[str, Callable[[], list[Entry]]], jobs: int) -> None:
        """Runs them in forked processes, `jobs` at a time, and adds their rows in order."""
        context = multiprocessing.get_context("fork")
        with ProcessPoolExecutor(jobs, context, signal.signal, (signal.SIGTERM, _end)) as pool:
            futures = {name: pool.submit(measure) for name, measure in sections.items()}
            try:
                for name, future in futures.items():
                    with self.section(name):
                        for table, case, results, unit in future.result():
                            self.add(table, case, results, unit=unit)
            except KeyboardInterrupt:
                _end_children()  # Or the pool would finish all of its work first.
                raise

    def finish(self) -> None:
        """Prints the tables and draws `name`.png. Exits with an error if a section failed."""
        print(f"\n{self._machine.get('gpu', self._machine['cpu'])}, torch {torch.__version__}")
        for table in self._tables.values():
            print(f"\n{table.as_text()}", flush=True)
        try:
            from common.plots import plot_tables
        except ModuleNotFoundError as error:
            print(f"\nNo plot: {error}")
        else:
            if tables := list(self._tables.values()):
                plot_tables(self._stem.name, tables, self._stem.with_suffix(".png"))
        if self._unfinished:
            raise SystemExit(f"failed: {'; '.join(self._unfinished)}")

    def _write(self) -> None:
        tables = [dataclasses.asdict(table) for table in self._tables.values()]
        record = {"command": self._command, "machine": self._machine, "tables": tables}
        if self._unfinished:
            record["unfinished"] = self._unfinished
        with replacing(self._stem.with_suffix(".json")) as partial:
            partial.write_text(json.dumps(record, indent=1, ensure_ascii=False) + "\n", "utf-8")


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser with the options that all benchmarks share."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--out", type=Path, default=Path("runs/benchmarks"), help="folder for the JSON and the plot"
    )
    return parser


def require_gpu() -> None:
    # Counting doesn't start CUDA, so the caller may still fork.
    if not torch.cuda.device_count():
        raise SystemExit("this benchmark needs a GPU, and torch finds none")


def machine_facts(*, gpu: bool = True) -> dict[str, object]:
    facts: dict[str, object] = {
        "cpu": _cpu_name(),
        "cpu_count": os.cpu_count(),
        "python": platform.python_version(),
        "build": hotops.build_info(),
        "peers": {
            package.name: package.version
            for name in PEER_PACKAGES
            # The first on the path is the one that is imported.
            for package in list(importlib.metadata.distributions(name=name))[:1]
        }
        | tokenizers_1_version(),
    }
    if gpu and torch.cuda.is_available():
        facts |= {"gpu": torch.cuda.get_device_name(), "copy_bytes_per_second": copy_rate()}
    return facts


def _end_children() -> None:
    for child in multiprocessing.active_children():
        child.terminate()


def _end(*_: object) -> None:
    """A worker's own workers would otherwise wait for it forever."""
    _end_children()
    os._exit(1)


def _command() -> str:
    """Without folders, which mean nothing on another machine."""
    script, *options = (Path(word).name for word in sys.argv)
    if "--out" in options:
        start = options.index("--out")
        del options[start : start + 2]
    return shlex.join(["python", f"benchmarks/{script}", *options])


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
