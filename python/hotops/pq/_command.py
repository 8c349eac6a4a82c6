"""python -m hotops cluster: vector files in, labels and a model out."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotops._atomic import check_destination, replacing
from hotops.pq._arguments import MAX_CENTERS, MAX_CODEWORDS, checked_int
from hotops.pq._encoder import PQEncoder
from hotops.pq._kmeans import PQKMeans
from hotops.pq._source import UnusableRowError
from hotops.pq._vector_files import open_vectors

_INTERRUPTED = 130


def add_cluster_arguments(parser: argparse.ArgumentParser) -> None:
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


def run_cluster(options: argparse.Namespace) -> None:
    try:
        print(_cluster(options))
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"hotops cluster: {error}")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def _cluster(options: argparse.Namespace) -> str:
    _check_destinations(options)
    verbose = not options.quiet
    run = {"device": options.device, "memory_budget": options.memory_budget}
    encoder = PQEncoder(
        checked_int("--codewords", options.codewords, 1, MAX_CODEWORDS),
        options.m,
        checked_int("--encoder-iterations", options.encoder_iterations, 0),
        seed=options.seed,
    )
    kmeans = PQKMeans(
        encoder,
        checked_int("--clusters", options.clusters, 1, MAX_CENTERS),
        checked_int("--iterations", options.iterations, 0),
        options.tol,
        verbose,
        seed=options.seed,
        empty_clusters=options.empty_clusters,
    )
    tables = _open_tables(options.files)
    count, width = sum(map(len, tables)), tables[0].shape[1]
    if width % options.m != 0:
        raise ValueError(f"expected --m to divide the vectors' width, {width}, but got {options.m}")
    if count < max(options.clusters, options.codewords):
        raise ValueError(
            f"expected at least as many rows as --clusters {options.clusters} and "
            f"--codewords {options.codewords}, but got {count}"
        )

    step = max(1, count // checked_int("--encoder-rows", options.encoder_rows, options.codewords))
    with _naming_bad_rows(options.files, tables, step):
        encoder.fit(_every_nth_row(tables, step), verbose=verbose, **run)
    codes = np.empty((count, options.m), np.uint8)
    with _naming_bad_rows(options.files, tables, 1):
        encoder.transform(tables, out=codes, verbose=verbose, **run)
    with replacing(options.labels) as partial:
        labels = np.lib.format.open_memmap(partial, "w+", np.int32, (count,))
        kmeans.fit_predict(codes, out=labels, checkpoint=options.checkpoint, **run)
        labels.flush()
        kmeans.save(options.model)
    return (
        f"{count:,} rows in {options.clusters:,} clusters: inertia {kmeans.inertia_:.6g}, "
        f"stopped by {kmeans.stop_reason_} at iteration {kmeans.n_iter_}"
    )


def _check_destinations(options: argparse.Namespace) -> None:
    """Finds a bad destination before the long part, and never lets one replace an input."""
    used = {path.resolve() for path in options.files}
    for path in filter(None, (options.labels, options.model, options.checkpoint)):
        check_destination(path)
        if path.resolve() in used:
            raise ValueError(f"{path}: each output needs a file of its own, apart from the inputs")
        used.add(path.resolve())


def _open_tables(paths: list[Path]) -> list[NDArray[Any]]:
    tables = [open_vectors(path) for path in paths]
    for path, table in zip(paths, tables, strict=True):
        if table.shape[1] != tables[0].shape[1]:
            raise ValueError(
                f"{path}: expected {tables[0].shape[1]} columns as in {paths[0]}, "
                f"but got {table.shape[1]}"
            )
    return tables


@contextmanager
def _naming_bad_rows(paths: list[Path], tables: list[NDArray[Any]], step: int) -> Iterator[None]:
    try:
        yield
    except UnusableRowError as error:
        starts = np.cumsum([0, *map(len, tables)])
        row = error.row * step
        file = starts.searchsorted(row, side="right") - 1
        raise ValueError(f"{paths[file]}: row {row - starts[file]} holds {error.content}") from None


def _every_nth_row(tables: list[NDArray[Any]], step: int) -> list[NDArray[Any]]:
    """Counts across the files, so that the model doesn't depend on how the rows are split."""
    views, first_row = [], 0
    for table in tables:
        views.append(table[-first_row % step :: step])
        first_row += len(table)
    return views
