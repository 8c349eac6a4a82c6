"""python -m hotops cluster: vector files in, labels and a model out."""

import argparse
import dataclasses
from pathlib import Path

from hotops._cli.common import exiting_cleanly, refuse_repeats
from hotops._cli.vectors import add_vector_arguments
from hotops.pq._cluster_files import Result, cluster_files
from hotops.pq._cluster_options import METHODS, Options, method_of, metric_of

_ERRORS = {"l2": "mean squared distance", "cosine": "mean cosine distance"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    refuse_repeats(parser)
    add_vector_arguments(parser)
    add = parser.add_argument
    add("--labels", type=Path, required=True, help="the .npy file to write the int32 labels to")
    add(
        "--distances",
        type=Path,
        help="a .npy file to write each row's distance to its centre to: squared, or 1 - cosine",
    )
    add("--assign", type=Path, metavar="MODEL", help="label the rows with this saved model")
    add("--device", default="auto", help="auto, cpu, gpu or cuda:N (auto)")
    add("--memory-budget", type=int, metavar="BYTES", help="working memory on the device")
    add("-q", "--quiet", action="store_true", help="show no progress")

    add = parser.add_argument_group("fitting, without --assign").add_argument
    add("-k", "--clusters", type=int, help="how many clusters to find (required)")
    add("--model", type=Path, help="the file to write for KMeans.load or PQKMeans.load (required)")
    add(
        "--method",
        choices=["auto", *METHODS],
        help="k-means, k-means over PQ codes or PQk-means; auto is k-means up to 20 billion "
        "values (auto)",
    )
    add("--metric", choices=list(_ERRORS), help="PQk-means has only l2 (l2)")
    add("--iterations", type=int, help="the clustering's iteration limit (20)")
    add("--tol", type=float, help="the estimator's tolerance for stopping early (0.001)")
    add("--seed", type=int, help="seeds every random choice (0)")
    add("--checkpoint", type=Path, help="save each iteration here, and resume from it if it exists")

    add = parser.add_argument_group(
        "PQ codes", "With any of these options, --method auto is pq."
    ).add_argument
    add("-m", "--m", type=int, help="pieces per vector (8; for kmeans-codes, one per 8 values)")
    add("--codewords", type=int, help="codewords per piece, at most 256 (256)")
    add("--encoder-iterations", type=int, help="the encoder's iteration limit (20)")
    add(
        "--encoder-rows",
        type=int,
        help="train the encoder on every nth row, leaving at least this many (10000000; for "
        "kmeans-codes, 100000)",
    )
    add(
        "--empty-clusters",
        choices=["keep", "reseed"],
        help="for pq: reseed moves an empty cluster to a random code (keep)",
    )


def run(arguments: argparse.Namespace) -> None:
    values = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(Options)}
    with exiting_cleanly("cluster"):
        result = cluster_files(Options(**values))
    if result is not None:
        print(_summary(result, was_fitted=arguments.assign is None))


def _summary(result: Result, *, was_fitted: bool) -> str:
    model = result.model
    line = (
        f"{result.rows:,} rows in {model.k:,} clusters by {METHODS[method_of(model)]}: "
        f"{_ERRORS[metric_of(model)]} {result.error:.6g}"
    )
    if result.measured_rows < result.rows:
        line += f" on {result.measured_rows:,} evenly spaced rows"
    if was_fitted:
        line += f", stopped by {model.stop_reason_} at iteration {model.n_iter_}"
        assert model.cluster_sizes_ is not None
        if empty := int((model.cluster_sizes_ == 0).sum()):
            line += f", with no rows in {empty:,} of the clusters"
    return line
