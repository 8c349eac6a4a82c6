"""python -m hotops dedup: vector files in, each row's representative out."""

import argparse
from pathlib import Path

from hotops._cli.common import exiting_cleanly, refuse_repeats
from hotops._cli.vectors import add_vector_arguments
from hotops.pq._dedup.files import dedup_files
from hotops.pq._dedup.near_duplicates import RECALL_ROWS
from hotops.pq._vector_space import METRICS

_OPTIONS = (
    *("threshold", "metric", "other_thresholds", "recall_rows", "clusters", "probes", "seed"),
    *("device", "memory_budget"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    refuse_repeats(parser)
    add_vector_arguments(parser)
    add = parser.add_argument
    add(
        "-t",
        "--threshold",
        type=float,
        required=True,
        help="the least cosine similarity of duplicates, or for l2 their largest distance",
    )
    add(
        "-o",
        "--output",
        type=Path,
        required=True,
        help="the .npy file to write: for each row, the int64 index of the row that stands for it",
    )
    add("--metric", choices=METRICS, default="cosine", help="(cosine)")
    add(
        "--other-thresholds",
        type=float,
        nargs="*",
        metavar="THRESHOLD",
        help="also count the rows that these would remove (a few stricter ones)",
    )
    add(
        "--recall-rows",
        type=int,
        metavar="ROWS",
        help=f"measure the recall by brute force on this many rows ({RECALL_ROWS})",
    )
    add("-k", "--clusters", type=int, help="1 compares all pairs (chosen from the row count)")
    add("--probes", type=int, help="clusters to look each row up in (chosen for 99%% recall)")
    add("--seed", type=int, default=0, help="seeds every random choice (0)")
    add("--device", default="auto", help="auto, cpu, gpu or cuda:N (auto)")
    add("--memory-budget", type=int, metavar="BYTES", help="working memory on the device")
    add("-q", "--quiet", action="store_true", help="show no progress")


def run(arguments: argparse.Namespace) -> None:
    options = {name: getattr(arguments, name) for name in _OPTIONS}
    with exiting_cleanly("dedup"):
        report = dedup_files(
            arguments.files,
            arguments.columns,
            arguments.output,
            verbose=not arguments.quiet,
            **options,
        )
    print(report)
