"""The work of the cluster command: vector files in, labels and a model out."""

import argparse
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from hotops._arguments import checked_int
from hotops._atomic import check_destination, replacing
from hotops._lockstep import Group, Lockstep, OtherRankError, failing_together
from hotops._torchrun import torchrun_group
from hotops.pq._codebook import MAX_CENTERS, MAX_CODEWORDS
from hotops.pq._encoder import PQEncoder
from hotops.pq._io.source import UnusableRowError
from hotops.pq._io.vector_files import open_vectors
from hotops.pq._kmeans import PQKMeans
from hotops.pq._run import has_gpu

_LABELS_PER_MESSAGE = 1 << 24
_EACH_RANKS_OWN_OPTIONS = ("run", "device", "memory_budget", "quiet")


def cluster_files(options: argparse.Namespace) -> None:
    # A GPU named by its number is the same for all ranks, which gloo allows and NCCL doesn't.
    gpu_each = options.device in ("auto", "gpu", "cuda") and has_gpu()
    with torchrun_group(on_gpu=gpu_each) as group:
        _cluster(options, group)


def _cluster(options: argparse.Namespace, group: Group) -> None:
    ranks = Lockstep(group)
    verbose = ranks.leads and not options.quiet
    run = {"device": options.device, "memory_budget": options.memory_budget}
    with ranks.failing_together():
        if ranks.leads:
            _check_destinations(options)
        kmeans = _estimator(options, verbose, group)
        tables = _open_tables(options.files)
        count = _checked_count(options, tables)
        encoder_rows = checked_int("--encoder-rows", options.encoder_rows, options.codewords)
        shared = {
            name: value
            for name, value in vars(options).items()
            if name not in _EACH_RANKS_OWN_OPTIONS
        }
        ranks.agree(**shared, shapes=[table.shape for table in tables])

    bounds = [count * rank // ranks.size for rank in range(ranks.size + 1)]
    own = range(bounds[ranks.rank], bounds[ranks.rank + 1])
    # Counted through all files and ranks, so that the model doesn't depend on how rows are split.
    step = max(1, count // encoder_rows)
    sampled = own[-own.start % step :: step]
    # Only the rank with a bad row can name its file. The others wait to hear that.
    with (
        failing_together(group),
        _naming_bad_rows(options.files, tables, sampled),
        suppress(OtherRankError),
    ):
        kmeans.encoder.fit(_views(tables, sampled), verbose=verbose, **run)
    with failing_together(group), _naming_bad_rows(options.files, tables, own):
        codes = np.empty((len(own), options.m), np.uint8)
        kmeans.encoder.transform(_views(tables, own), out=codes, verbose=verbose, **run)

    if group is None:
        with _storing(options, kmeans, count) as labels:
            kmeans.fit_predict(codes, out=labels, checkpoint=options.checkpoint, **run)
    else:
        own_labels = kmeans.fit_predict(codes, checkpoint=options.checkpoint, **run)
        with ranks.failing_together():
            if ranks.leads:
                with _storing(options, kmeans, count) as labels:
                    labels[: len(own)] = own_labels
                    _receive_labels(ranks, labels, bounds)
            else:
                _send_labels(ranks, own_labels)
    if ranks.leads:
        print(
            f"{count:,} rows in {options.clusters:,} clusters: inertia {kmeans.inertia_:.6g}, "
            f"stopped by {kmeans.stop_reason_} at iteration {kmeans.n_iter_}"
        )


def _estimator(options: argparse.Namespace, verbose: bool, group: Group) -> PQKMeans:
    encoder = PQEncoder(
        checked_int("--codewords", options.codewords, 1, MAX_CODEWORDS),
        options.m,
        checked_int("--encoder-iterations", options.encoder_iterations, 0),
        seed=options.seed,
        process_group=group,
    )
    return PQKMeans(
        encoder,
        checked_int("--clusters", options.clusters, 1, MAX_CENTERS),
        checked_int("--iterations", options.iterations, 0),
        options.tol,
        verbose,
        seed=options.seed,
        empty_clusters=options.empty_clusters,
        process_group=group,
    )


def _checked_count(options: argparse.Namespace, tables: list[NDArray[Any]]) -> int:
    count, width = sum(map(len, tables)), tables[0].shape[1]
    if width % options.m != 0:
        raise ValueError(f"expected --m to divide the vectors' width, {width}, but got {options.m}")
    if count < max(options.clusters, options.codewords):
        raise ValueError(
            f"expected at least as many rows as --clusters {options.clusters} and "
            f"--codewords {options.codewords}, but got {count}"
        )
    return count


@contextmanager
def _storing(options: argparse.Namespace, kmeans: PQKMeans, count: int) -> Iterator[NDArray[Any]]:
    """Gives the labels to fill. They and the model are stored if the block succeeds."""
    with replacing(options.labels) as partial:
        labels = np.lib.format.open_memmap(partial, "w+", np.int32, (count,))
        # A write to a mapped page for which the disk has no room would end in SIGBUS.
        with partial.open("rb+") as file:
            os.posix_fallocate(file.fileno(), 0, partial.stat().st_size)
        yield labels
        labels.flush()
        kmeans.save(options.model)


def _send_labels(ranks: Lockstep, labels: NDArray[Any]) -> None:
    with ranks.collective():
        for message in _messages(labels):
            dist.send(message, 0, ranks.group)


def _receive_labels(ranks: Lockstep, labels: NDArray[Any], bounds: list[int]) -> None:
    with ranks.collective():
        for rank, (start, stop) in enumerate(itertools.pairwise(bounds[1:]), 1):
            for message in _messages(labels[start:stop]):
                dist.recv(message, rank, ranks.group)


def _messages(labels: NDArray[Any]) -> Iterator[torch.Tensor]:
    for start in range(0, len(labels), _LABELS_PER_MESSAGE):
        yield torch.from_numpy(labels[start : start + _LABELS_PER_MESSAGE])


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
def _naming_bad_rows(paths: list[Path], tables: list[NDArray[Any]], rows: range) -> Iterator[None]:
    try:
        yield
    except UnusableRowError as error:
        starts = np.cumsum([0, *map(len, tables)])
        row = rows[error.row]
        file = starts.searchsorted(row, side="right") - 1
        raise ValueError(f"{paths[file]}: row {row - starts[file]} holds {error.content}") from None


def _views(tables: list[NDArray[Any]], rows: range) -> list[NDArray[Any]]:
    """Each table's part of `rows`, which are numbered through all the tables."""
    views, first_row = [], 0
    for table in tables:
        start, stop = rows.start - first_row, max(0, rows.stop - first_row)
        views.append(table[start if start >= 0 else start % rows.step : stop : rows.step])
        first_row += len(table)
    return views
