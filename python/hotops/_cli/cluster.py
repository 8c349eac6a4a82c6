"""python -m hotops cluster: vector files in, labels and a model out."""

import argparse
from pathlib import Path

from hotops._cli.common import exiting_cleanly
from hotops.pq._cluster_files import cluster_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", type=Path, help=".npy or .fvecs files, read in order as one table")
    add("-k", "--clusters", type=int, required=True, help="how many clusters to find")
    add("--labels", type=Path, required=True, help="the .npy file to write the int32 labels to")
    add("--model", type=Path, required=True, help="the file to write for PQKMeans.load")
    add("-m", "--m", type=int, default=8, help="pieces a vector; must divide its width (8)")
    add("--codewords", type=int, default=256, help="codewords a piece, at most 256 (256)")
    add("--encoder-iterations", type=int, default=20, help="the encoder's iteration limit (20)")
    add(
        "--encoder-rows",
        type=int,
        default=10_000_000,
        help="train the encoder on every nth row, leaving at least this many (10000000)",
    )
    add("--iterations", type=int, default=20, help="the clustering's iteration limit (20)")
    add("--tol", type=float, default=1e-3, help="stop at this share of changed centres (0.001)")
    add(
        "--empty-clusters",
        choices=["keep", "reseed"],
        default="keep",
        help="reseed moves an empty cluster to a random code (keep)",
    )
    add("--seed", type=int, default=0, help="seeds every random choice (0)")
    add("--device", default="auto", help="auto, cpu, gpu or cuda:N (auto)")
    add("--memory-budget", type=int, metavar="BYTES", help="working memory on the device")
    add("--checkpoint", type=Path, help="save the clustering here at each iteration, and resume")
    add("-q", "--quiet", action="store_true", help="show no progress")


def run(options: argparse.Namespace) -> None:
    with exiting_cleanly("cluster"):
        cluster_files(options)
