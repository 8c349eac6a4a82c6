"""Writes the figures in benchmarks/recorded into the README, the manual and the records' pages.

It fills each block from `<!-- recorded: NAME -->` to `<!-- end -->` with a summary of NAME.json.
`NAME/rows` stands for all of that record's rows, and `headlines` for the README's table.
"""

import argparse
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import files.summary
import gemm.summary
import loader.summary
import ngram.summary
import nn.summary
import optim.summary
import pq.dedup_summary
import pq.kmeans_summary
import pq.summary
import tokenizer.summary
import training.summary
from common.plots import Plot, bar_chart, dot_chart
from common.records import RECORDED, Record, RecordError
from common.tables import full_table, heading
from headlines import headlines

ROOT = Path(__file__).parents[1]
PLOTS = ROOT / "docs" / "plots"
BLOCK = re.compile(r"<!-- recorded: ([\w/]+) -->\n.*?<!-- end -->", re.DOTALL)


class Layout(NamedTuple):
    """How the manual shows a record: a few short tables, and a plot."""

    summary: Callable[[Record], list[str]]
    plot: Plot = bar_chart


LAYOUTS = {
    "nn": Layout(nn.summary.ops_summary, nn.summary.plot_ops),
    "nn_widths": Layout(lambda _: [], nn.summary.plot_widths),
    "step": Layout(training.summary.step_summary, training.summary.plot_steps),
    "families": Layout(training.summary.families_summary, training.summary.plot_steps),
    "loss_gaps": Layout(training.summary.loss_summary),
    "example": Layout(training.summary.example_summary),
    "gemm": Layout(gemm.summary.gemm_summary),
    "moe": Layout(gemm.summary.moe_summary),
    "moe_portable": Layout(gemm.summary.portable_moe_summary),
    "optim": Layout(optim.summary.summary, dot_chart),
    "ngram": Layout(ngram.summary.hash_summary, dot_chart),
    "engram": Layout(ngram.summary.engram_summary),
    "pq": Layout(pq.summary.summary, pq.summary.plot),
    "kmeans": Layout(pq.kmeans_summary.summary, dot_chart),
    "kmeans_gpu": Layout(pq.kmeans_summary.gpu_summary, dot_chart),
    "dedup": Layout(pq.dedup_summary.summary),
    "dedup_gpu": Layout(pq.dedup_summary.summary),
    "tokenizer": Layout(tokenizer.summary.encoding_summary, tokenizer.summary.plot),
    "tokenizer_gpu": Layout(tokenizer.summary.gpu_summary, tokenizer.summary.gpu_plot),
    "bpe_training": Layout(tokenizer.summary.training_summary),
    "loader": Layout(loader.summary.summary),
    "files": Layout(files.summary.summary, dot_chart),
    "corpus": Layout(files.summary.corpus_summary),
}


def pages() -> list[Path]:
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(RECORDED.glob("*.md"))]


def read_records() -> dict[str, Record]:
    paths = {name: RECORDED / f"{name}.json" for name in LAYOUTS}
    return {name: Record.read(path) for name, path in paths.items() if path.exists()}


def summary(record: Record) -> list[str]:
    link = f"[Command, method, plot and all rows](../benchmarks/recorded/{record.name}.md)"
    return [*LAYOUTS[record.name].summary(record), f"Measured on {record.device}. {link}."]


def all_rows(record: Record) -> list[str]:
    machine = record.machine
    hardware = f"{machine['cpu_count']} cores of {machine['cpu']}"
    if "gpu" in machine:
        bandwidth = machine["memory_bytes_per_second"] / 1e12
        hardware = f"{machine['gpu']} (memory bandwidth {bandwidth:.1f} TB/s) and {hardware}"
    versions = {"torch": machine["build"]["torch"], **machine["packages"]}
    paragraphs = [
        f"From `{record.command}`, on {hardware}.",
        f"Installed: {', '.join(map(' '.join, versions.items()))}.",
        f"![A plot of the tables below](../../docs/plots/{record.name}.png)",
    ]
    for table in record.tables:
        paragraphs += f"### {heading(table)}", full_table(table)
    return paragraphs


def block(label: str, records: Mapping[str, Record]) -> str:
    name = label.removesuffix("/rows")
    if label == "headlines":
        paragraphs = [headlines(records)]
    elif name in records:
        paragraphs = summary(records[name]) if name == label else all_rows(records[name])
    else:
        raise RecordError(f"a page asks for {label}, but the records are {', '.join(records)}")
    return "\n\n".join([f"<!-- recorded: {label} -->", *paragraphs, "<!-- end -->"])


def filled(text: str, records: Mapping[str, Record]) -> str:
    return BLOCK.sub(lambda match: block(match[1], records), text)


def publish(new: Sequence[Record], *, merge: bool = False) -> None:
    """Changes no file unless the new records have every figure that the pages show."""
    records = read_records()
    for record in new:
        if record.name not in LAYOUTS:
            raise RecordError(f"the record {record.name} needs a line in publish.py's LAYOUTS")
        if "--tiny" in record.command.split():
            raise RecordError(f"{record.name} is a dry run, whose figures mean nothing")
        if record.unfinished and not merge:
            raise RecordError(f"{record.name} is unfinished: {'; '.join(record.unfinished)}")
        old, finished = records.get(record.name), dataclasses.replace(record, unfinished=[])
        records[record.name] = old.updated_with(finished) if merge and old else finished
    try:
        texts = {page: filled(page.read_text("utf-8"), records) for page in pages()}
    except (KeyError, TypeError) as error:
        raise RecordError(f"a new record lacks a contender's figure: {error!r}") from error
    for name in {record.name for record in new}:
        (RECORDED / f"{name}.json").write_text(records[name].to_json(), "utf-8")
        LAYOUTS[name].plot(records[name]).savefig(PLOTS / f"{name}.png")
    for page, text in texts.items():
        page.write_text(text, "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "records", nargs="*", type=Path, help="new results to record and plot first"
    )
    parser.add_argument(
        "--merge",
        action="store_true",
        help="for a partial or unfinished run: keep the other figures",
    )
    arguments = parser.parse_args()
    try:
        publish([Record.read(path) for path in arguments.records], merge=arguments.merge)
    except RecordError as error:
        raise SystemExit(f"nothing was published: {error}") from error


if __name__ == "__main__":
    main()
