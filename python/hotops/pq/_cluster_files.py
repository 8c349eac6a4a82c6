"""The work of the cluster command: vector files in, labels and a model out."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from hotops._arguments import checked_int
from hotops._lockstep import Group, Lockstep, OtherRankError, failing_together
from hotops._torchrun import torchrun_group
from hotops.pq._codebook import MAX_CENTERS, MAX_CODEWORDS
from hotops.pq._encoder import PQEncoder
from hotops.pq._io import model_file
from hotops.pq._io.checkpoint import locking
from hotops.pq._io.together import check_apart, locked, stored_together
from hotops.pq._io.vector_files import VectorFiles
from hotops.pq._kmeans import PQKMeans
from hotops.pq._run import has_gpu

_LABELS_PER_MESSAGE = 1 << 24
# The options that may differ between the ranks of a job.
_PER_RANK_OPTIONS = ("device", "memory_budget", "quiet")


@dataclass(frozen=True)
class Options:
    """The command's options, which `--help` describes."""

    files: list[Path]
    columns: list[str]
    clusters: int
    labels: Path
    model: Path
    m: int
    codewords: int
    encoder_iterations: int
    encoder_rows: int
    iterations: int
    tol: float
    empty_clusters: str
    seed: int
    device: str
    memory_budget: int | None
    checkpoint: Path | None
    quiet: bool


def cluster_files(options: Options) -> PQKMeans | None:
    """Writes the labels and the model. Returns the model on rank 0, and None on other ranks."""
    # A GPU named by its number is the same for all ranks, which gloo allows and NCCL doesn't.
    gpu_each = options.device in ("auto", "gpu", "cuda") and has_gpu()
    # No rank exits before rank 0 has removed its lock files, since torchrun would then stop it.
    with torchrun_group(on_gpu=gpu_each) as group, failing_together(group), ExitStack() as locks:
        return _cluster(options, group, locks)


def _cluster(options: Options, group: Group, locks: ExitStack) -> PQKMeans | None:
    ranks = Lockstep(group)
    verbose = ranks.leads and not options.quiet
    run: dict[str, Any] = {"device": options.device, "memory_budget": options.memory_budget}
    outputs = [path for path in (options.labels, options.model, options.checkpoint) if path]
    with ranks.failing_together():
        # Only rank 0 writes, so only it takes the locks.
        if ranks.leads:
            check_apart(outputs)
            locks.enter_context(locked([options.labels, options.model]))
        checkpoint = locks.enter_context(locking(ranks, options.checkpoint))
        kmeans = _estimator(options, verbose, group)
        files = VectorFiles(options.files, options.columns, outputs=outputs, warns=ranks.leads)
        _check_shape(options, files)
        encoder_rows = checked_int("--encoder-rows", options.encoder_rows, options.codewords)
        shared = {
            name: value for name, value in vars(options).items() if name not in _PER_RANK_OPTIONS
        }
        ranks.agree(**shared, shapes=files.shapes)

    count = files.count
    bounds = [count * rank // ranks.size for rank in range(ranks.size + 1)]
    own = range(bounds[ranks.rank], bounds[ranks.rank + 1])
    # Counted through all files and ranks, so that the model doesn't depend on how rows are split.
    step = max(1, count // encoder_rows)
    sampled = own[-own.start % step :: step]
    # Only the rank with a bad row can name its file. The others wait for that message.
    with failing_together(group), files.naming_bad_rows(sampled), suppress(OtherRankError):
        kmeans.encoder.fit(files.chunks(sampled), verbose=verbose, **run)
    with failing_together(group), files.naming_bad_rows(own):
        codes = np.empty((len(own), options.m), np.uint8)
        kmeans.encoder.transform(files.chunks(own), out=codes, verbose=verbose, **run)

    if group is None:
        with _storing(options, kmeans, count) as labels:
            kmeans.fit_predict(codes, out=labels, checkpoint=checkpoint, **run)
    else:
        own_labels = kmeans.fit_predict(codes, checkpoint=checkpoint, **run)
        with ranks.failing_together():
            if ranks.leads:
                with _storing(options, kmeans, count) as labels:
                    labels[: len(own)] = own_labels
                    _receive_labels(ranks, labels, bounds)
            else:
                _send_labels(ranks, own_labels)
    return kmeans if ranks.leads else None


def _estimator(options: Options, verbose: bool, group: Group) -> PQKMeans:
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


def _check_shape(options: Options, files: VectorFiles) -> None:
    count, width = files.count, files.width
    if width % options.m != 0:
        raise ValueError(f"expected --m to divide the vectors' width, {width}, but got {options.m}")
    if count < max(options.clusters, options.codewords):
        raise ValueError(
            f"expected at least as many rows as --clusters {options.clusters} and "
            f"--codewords {options.codewords}, but got {count}"
        )


@contextmanager
def _storing(options: Options, kmeans: PQKMeans, count: int) -> Iterator[NDArray[Any]]:
    """Yields the labels to fill. They and the model are stored if the block succeeds."""
    with stored_together() as new:
        yield new.array(options.labels, np.int32, count)
        new.write(options.model, model_file.serialized("PQKMeans", *kmeans._stored()))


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
