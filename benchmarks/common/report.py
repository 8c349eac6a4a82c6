"""Collects a benchmark's results as it runs, then prints and plots them."""

import contextlib
import multiprocessing
import os
import shlex
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from common.machine import machine_facts
from common.plots import Plot, bar_chart
from common.records import Columns, Metric, Record, Results, Row, Table
from common.tables import describe, format_result, full_table, heading
from hotops._atomic import replacing


class Measurement(NamedTuple):
    """The arguments of `Report.add`, as a worker process returns them."""

    metric: Metric
    case: Columns
    results: Results


class Report:
    """Writes `name`.json after every row, so that an interrupted run keeps its results."""

    def __init__(self, name: str, out: Path, device: str, peers: Sequence[str] = ()) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self.record = Record(name, _command(), machine_facts(device))
        self._path = out / f"{name}.json"
        self._peers = peers
        self._start = time.perf_counter()

    def add(
        self, metric: Metric, case: Columns, results: Results, *, compared: bool = True
    ) -> None:
        """Unless `compared`, the table doesn't say how many times better hotops is."""
        if self.record.find(metric) is None:
            self.record.tables.append(Table(*metric, peers=[], rows=[]))
        table = self.record[metric]
        table.rows.append(Row(case, dict(results)))
        table.peers = [name for name in table.contenders if compared and name in self._peers]
        self._write()
        cells = ", ".join(f"{name} {format_result(x)}" for name, x in results.items())
        print(f"{heading(table)}: {describe(case)}: {cells}", flush=True)

    @contextlib.contextmanager
    def section(self, name: str) -> Iterator[None]:
        """If the block fails, the run goes on, and the record lists the section as unfinished."""
        self.record.unfinished.append(name)
        self._write()
        try:
            yield
        except (Exception, SystemExit):  # Missing or unreadable data raises SystemExit.
            traceback.print_exc()
        else:
            self.record.unfinished.remove(name)
            self._write()
        print(f"({name} ended at {time.perf_counter() - self._start:.0f} s)", flush=True)

    def run_sections(
        self, sections: Mapping[str, Callable[[], list[Measurement]]], jobs: int
    ) -> None:
        """Runs them in forked processes, `jobs` at a time, and adds their rows in order."""
        context = multiprocessing.get_context("fork")
        on_terminate = signal.SIGTERM, _exit_with_children
        with ProcessPoolExecutor(jobs, context, signal.signal, on_terminate) as pool:
            futures = {name: pool.submit(measure) for name, measure in sections.items()}
            try:
                for name, future in futures.items():
                    with self.section(name):
                        for measurement in future.result():
                            self.add(*measurement)
            except KeyboardInterrupt:
                _terminate_children()  # Otherwise the pool would finish all of its work first.
                raise

    def finish(self, plot: Plot = bar_chart) -> None:
        """Prints the tables and draws `name`.png. Exits with an error if a section failed."""
        record = self.record
        print(f"\n{record.device}, torch {record.machine['build']['torch']}")
        for table in record.tables:
            print(f"\n{heading(table)}\n\n{full_table(table)}", flush=True)
        if record.tables:
            plot(record).savefig(self._path.with_suffix(".png"))
        if record.unfinished:
            raise SystemExit(f"failed: {'; '.join(record.unfinished)}")

    def _write(self) -> None:
        with replacing(self._path) as partial:
            partial.write_text(self.record.to_json(), "utf-8")


def _terminate_children() -> None:
    for child in multiprocessing.active_children():
        child.terminate()


def _exit_with_children(*_: object) -> None:
    """A worker may have workers of its own, which would otherwise wait for it forever."""
    _terminate_children()
    os._exit(1)


def _command() -> str:
    """The command line without folder names, which mean nothing on another machine."""
    script, *options = (Path(word).name for word in sys.argv if not word.startswith("--out="))
    if "--out" in options:
        start = options.index("--out")
        del options[start : start + 2]
    return shlex.join(["python", f"benchmarks/{script}", *options])
