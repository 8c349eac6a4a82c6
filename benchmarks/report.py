"""Records a benchmark's results as JSON, one plot and printed tables."""

import argparse
import dataclasses
import importlib.metadata
import json
import os
import platform
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

import torch

import hotops
from harness import copy_rate
from tables import Row, Table, format_result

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


class Report:
    """Writes `name`.json after every row, so that an interrupted run keeps its results.

    With `echo`, each row is also printed as it comes.
    """

    def __init__(self, name: str, out: Path, *, echo: bool = False) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self._stem = out / name
        self._echo = echo
        # Folders mean nothing on another machine.
        script, *options = (Path(word).name for word in sys.argv)
        self._command = shlex.join(["python", f"benchmarks/{script}", *options])
        self._machine = machine_facts()
        self._tables: dict[str, Table] = {}

    def add(
        self, table: str, case: str, results: Mapping[str, float | str], *, unit: str = "µs"
    ) -> None:
        """Adds one row. `results` is keyed by contender: OURS, the peers and maybe CEILING."""
        self._tables.setdefault(table, Table(table, unit)).rows.append(Row(case, dict(results)))
        tables = [dataclasses.asdict(table) for table in self._tables.values()]
        record = {"command": self._command, "machine": self._machine, "tables": tables}
        text = json.dumps(record, indent=1, ensure_ascii=False)
        self._stem.with_suffix(".json").write_text(text + "\n", "utf-8")
        if self._echo:
            cells = (f"{name} {format_result(result)}" for name, result in results.items())
            print(f"{table}, {unit}: {case}: {', '.join(cells)}", flush=True)

    def finish(self) -> None:
        """Prints the tables and draws `name`.png."""
        print(f"\n{self._machine.get('gpu', self._machine['cpu'])}, torch {torch.__version__}")
        for table in self._tables.values():
            print(f"\n{table.as_text()}", flush=True)
        try:
            from plot import plot_tables
        except ModuleNotFoundError as error:
            print(f"\nNo plot: {error}")
        else:
            plot_tables(
                self._stem.name, list(self._tables.values()), self._stem.with_suffix(".png")
            )


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser with the options that all benchmarks share."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--out", type=Path, default=Path("runs/benchmarks"), help="folder for the JSON and the plot"
    )
    return parser


def machine_facts() -> dict[str, object]:
    facts: dict[str, object] = {
        "cpu": _cpu_name(),
        "cpu_count": os.cpu_count(),
        "python": platform.python_version(),
        "build": hotops.build_info(),
        "peers": {
            package.name: package.version
            for name in PEER_PACKAGES
            for package in importlib.metadata.distributions(name=name)
        },
    }
    if torch.cuda.is_available():
        facts |= {"gpu": torch.cuda.get_device_name(), "copy_bytes_per_second": copy_rate()}
    return facts


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
