"""python -m hotops cluster: vector files in, labels and a model out."""

import argparse
import dataclasses
from pathlib import Path

from hotops._cli.common import exiting_cleanly, refuse_repeats
from hotops._cli.vectors import add_vector_arguments
from hotops.pq._cluster_files import Options, cluster_files

# The options that only the clustering's iterations use, with their defaults.
_ITERATION_OPTIONS = {"tol": 1e-3, "empty_clusters": "keep", "checkpoint": None}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    refuse_repeats(parser)
    add_vector_arguments(parser)
    add = parser.add_argument
    add("-k", "--clusters", type=int, required=True, help="how many clusters to find")
    add("--labels", type=Path, required=True, help="the .npy file to write the int32 labels to")
    add("--model", type=Path, required=True, help="the file to write for PQKMeans.load")
    add("-m", "--m", type=int, default=8, help="pieces per vector; must divide its width (8)")
    add("--codewords", type=int, default=256, help="codewords per piece, at most 256 (256)")
    add("--encoder-iterations", type=int, default=20, help="the encoder's iteration limit (20)")
    add(
        "--encoder-rows",
        type=int,
        default=10_000_000,
        help="train the encoder on every nth row, leaving at least this many (10000000)",
    )
    add("--iterations", type=int, default=20, help="the clustering's iteration limit (20)")
    add("--tol", type=float, help="stop once at most this share of centre values changes (0.001)")
    add(
        "--empty-clusters",
        choices=["keep", "reseed"],
        help="reseed moves an empty cluster to a random code (keep)",
    )
    add("--seed", type=int, default=0, help="seeds every random choice (0)")
    add("--device", default="auto", help="auto, cpu, gpu or cuda:N (auto)")
    add("--memory-budget", type=int, metavar="BYTES", help="working memory on the device")
    add("--checkpoint", type=Path, help="save each iteration here, and resume from it if it exists")
    add("-q", "--quiet", action="store_true", help="show no progress")


def run(arguments: argparse.Namespace) -> None:
    values = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(Options)}
    with exiting_cleanly("cluster"):
        for name, default in _ITERATION_OPTIONS.items():
            if values[name] is None:
                values[name] = default
            elif arguments.iterations == 0:
                raise ValueError(f"--{name.replace('_', '-')} has no effect with --iterations 0")
        kmeans = cluster_files(Options(**values))
    if kmeans is not None and kmeans.cluster_sizes_ is not None:
        print(
            f"{kmeans.cluster_sizes_.sum():,} rows in {kmeans.k:,} clusters: inertia "
            f"{kmeans.inertia_:.6g}, stopped by {kmeans.stop_reason_} at iteration {kmeans.n_iter_}"
        )
