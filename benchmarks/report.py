"""Records a benchmark's results as JSON, one plot and printed tables."""

import argparse
import dataclasses
import importlib.metadata
import json
import os
import platform
from collections.abc import Mapping
from pathlib import Path

import torch

import hotops
from harness import copy_rate

OURS = "hotops"
CEILING = "ceiling"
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


@dataclasses.dataclass
class Row:
    """One case. A result is a number, or the reason why that contender has none."""

    case: str
    results: dict[str, float | str]

    @property
    def numbers(self) -> dict[str, float]:
        return {name: value for name, value in self.results.items() if not isinstance(value, str)}


@dataclasses.dataclass
class Table:
    """Cases that share a unit. A rate, such as "MB/s", is better when higher; all else lower."""

    title: str
    unit: str
    rows: list[Row] = dataclasses.field(default_factory=list)

    @property
    def contenders(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.results))

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith("/s")

    def advantage(self, row: Row, rivals: list[str]) -> float | None:
        """How many times better hotops is than the best of `rivals`."""
        theirs = [row.numbers[name] for name in rivals if name in row.numbers]
        ours = row.numbers.get(OURS)
        if not theirs or not ours:
            return None
        return ours / max(theirs) if self.is_rate else min(theirs) / ours


class Report:
    """Writes `name`.json after every row, so that an interrupted run keeps its results.

    With `echo`, each row is also printed as it comes.
    """

    def __init__(self, name: str, out: Path, *, echo: bool = False) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self._stem = out / name
        self._echo = echo
        self._machine = machine_facts()
        self._tables: dict[str, Table] = {}

    def add(
        self, table: str, case: str, results: Mapping[str, float | str], *, unit: str = "µs"
    ) -> None:
        """Adds one row. `results` is keyed by contender: OURS, the peers and maybe CEILING."""
        self._tables.setdefault(table, Table(table, unit)).rows.append(Row(case, dict(results)))
        tables = [dataclasses.asdict(table) for table in self._tables.values()]
        text = json.dumps({"machine": self._machine, "tables": tables}, indent=1)
        self._stem.with_suffix(".json").write_text(text + "\n")
        if self._echo:
            cells = (f"{name} {_format_result(result)}" for name, result in results.items())
            print(f"{table}, {unit}: {case}: {', '.join(cells)}", flush=True)

    def finish(self) -> None:
        """Prints the tables and draws `name`.png."""
        print(f"\n{self._machine.get('gpu', self._machine['cpu'])}, torch {torch.__version__}")
        for table in self._tables.values():
            print(f"\n{format_table(table)}", flush=True)
        try:
            from plot import plot_tables
        except ModuleNotFoundError as error:
            print(f"\nNo plot: {error}")
        else:
            plot_tables(list(self._tables.values()), self._stem.with_suffix(".png"))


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


def format_table(table: Table) -> str:
    peers = [name for name in table.contenders if name not in (OURS, CEILING)]
    columns = [[f"{table.title}, {table.unit}", *(row.case for row in table.rows)]]
    for name in table.contenders:
        columns.append([name, *(_format_result(row.results.get(name, "-")) for row in table.rows)])
    for heading, rivals, form in (("of ceiling", [CEILING], ".0%"), ("x best peer", peers, ".2f")):
        ratios = [table.advantage(row, rivals) for row in table.rows]
        if any(ratios):
            columns.append([heading, *(format(ratio, form) if ratio else "-" for ratio in ratios)])
    padded = [
        [(str.rjust if index else str.ljust)(cell, max(map(len, column))) for cell in column]
        for index, column in enumerate(columns)
    ]
    return "\n".join("  ".join(line) for line in zip(*padded, strict=True))


def _format_result(result: float | str) -> str:
    if isinstance(result, str):
        return result.partition(":")[0]  # The JSON keeps the detail after the colon.
    return format(result, ".0f" if result >= 100 else ".1f" if result >= 10 else "#.3g")


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
