"""The work of the cluster command: vector files in, labels and a model out."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotops._lockstep import Group, Lockstep, OtherRankError, failing_together
from hotops._torchrun import torchrun_group
from hotops.pq._center_distances import center_distances
from hotops.pq._cluster_options import (
    METHODS,
    Model,
    Options,
    chosen_method,
    encoder_rows,
    metric_of,
    new_model,
)
from hotops.pq._encoder import PQEncoder
from hotops.pq._float_kmeans import KMeans
from hotops.pq._io import model_file
from hotops.pq._io.checkpoint import LockedPath, locking
from hotops.pq._io.row_results import RowResults
from hotops.pq._io.source import Data, UnusableRowError
from hotops.pq._io.together import NewFiles, check_apart, locked, stored_together
from hotops.pq._io.vector_files import VectorFiles
from hotops.pq._kmeans import PQKMeans
from hotops.pq._real_error import sampling_step
from hotops.pq._run import has_gpu

# The options that may differ between the ranks of a job.
_PER_RANK_OPTIONS = ("device", "memory_budget", "quiet")
_ROWS_PER_CHECK = 1 << 14


@dataclass(frozen=True)
class Result:
    model: Model
    rows: int
    error: float  # the mean distance from an original vector to its centre
    measured_rows: int  # how many evenly spaced rows that is the mean of


def cluster_files(options: Options) -> Result | None:
    """Writes the outputs. Returns None on all ranks but rank 0."""
    # A GPU named by its number is the same for all ranks, which gloo allows and NCCL doesn't.
    gpu_each = options.device in ("auto", "gpu", "cuda") and has_gpu()
    # No rank exits before rank 0 has removed its lock files, since torchrun would then stop it.
    with torchrun_group(on_gpu=gpu_each) as group, failing_together(group), ExitStack() as locks:
        return _cluster(options, group, locks)


def _cluster(options: Options, group: Group, locks: ExitStack) -> Result | None:
    ranks = Lockstep(group)
    results = [path for path in (options.labels, options.distances, options.model) if path]
    outputs = [*results, *filter(None, [options.checkpoint])]
    with ranks.failing_together():
        # Only rank 0 writes, so only it takes the locks.
        if ranks.leads:
            check_apart(outputs, [options.assign] if options.assign else [])
            locks.enter_context(locked(results))
        checkpoint = locks.enter_context(locking(ranks, options.checkpoint))
        files = VectorFiles(options.files, options.columns, outputs=outputs, warns=ranks.leads)
        shared = {
            name: value for name, value in vars(options).items() if name not in _PER_RANK_OPTIONS
        }
        ranks.agree(**shared, shapes=files.shapes)
        model = _model(options, files, ranks)

    with failing_together(group), stored_together() as new:
        result = _Job(options, files, model, ranks, new).run(checkpoint)
    return result if ranks.leads else None


def _model(options: Options, files: VectorFiles, ranks: Lockstep) -> Model:
    """The saved model, or one to fit. Only rank 0 needs to see a model's file or a checkpoint."""
    verbose = ranks.leads and not options.quiet
    if options.assign is not None:
        saved = ranks.from_leader(_saved_model(options.assign, files) if ranks.leads else None)
        assert saved is not None
        return saved.set_params(verbose=verbose)
    resumes_pq = ranks.from_leader(ranks.leads and _holds_pq_fit(options.checkpoint))
    method, reason = chosen_method(options, files.count, files.width, resumes_pq=resumes_pq)
    model = new_model(options, method, files.count, files.width, verbose, ranks.group)
    if verbose:
        print(
            f"Clustering {files.count:,} rows of {files.width:,} values by {METHODS[method]}, "
            f"because {reason}",
            file=sys.stderr,
        )
    return model


def _holds_pq_fit(checkpoint: Path | None) -> bool:
    if checkpoint is None or not checkpoint.exists():
        return False
    return model_file.kind_of(checkpoint) == "PQKMeans checkpoint"


def _saved_model(path: Path, files: VectorFiles) -> Model:
    kind = model_file.kind_of(path)
    if kind not in ("KMeans", "PQKMeans"):
        raise ValueError(f"{path}: expected a KMeans or a PQKMeans, but the file holds a {kind}")
    model: Model = KMeans.load(path) if kind == "KMeans" else PQKMeans.load(path)
    width = model.cluster_centers_.shape[1] if model.encoder is None else model.encoder.og_D
    if files.width != width:
        raise ValueError(
            f"{path}: the model is for vectors of {width} values, but these have {files.width}"
        )
    if files.count == 0:
        raise ValueError("expected rows to assign, but the input has none")
    return model


class _Job:
    """One rank's share of the work."""

    def __init__(
        self, options: Options, files: VectorFiles, model: Model, ranks: Lockstep, new: NewFiles
    ) -> None:
        self._options = options
        self._files = files
        self._model = model
        self._ranks = ranks
        self._new = new
        self._results = RowResults(ranks, files.count, new)
        self._own = self._results.own
        self._verbose = bool(model.verbose)
        self._limits: dict[str, Any] = {
            "device": options.device,
            "memory_budget": options.memory_budget,
        }

    def run(self, checkpoint: LockedPath | None) -> Result:
        options, model = self._options, self._model
        if model.encoder is None:
            data: Data = self._files.chunks(self._own, keep=options.assign is None)
        else:
            if options.assign is None:
                self._train(model.encoder)
            data = self._encoded(model.encoder)
        with self._reading(self._own):
            labels = self._labels(data, checkpoint)
        error, measured_rows = self._error(labels)
        with self._ranks.failing_together():
            self._results.collect()
        if self._ranks.leads and options.model is not None:
            content = model_file.serialized(type(model).__name__, *model._stored())
            self._new.write(options.model, content)
        return Result(model, self._files.count, error, measured_rows)

    def _train(self, encoder: PQEncoder) -> None:
        least = encoder_rows(self._options, self._model, encoder)
        sampled = self._every(max(1, self._files.count // least))
        with self._reading(sampled):
            source = self._files.chunks(sampled, keep=True)
            encoder.fit(source, verbose=self._verbose, **self._limits)

    def _encoded(self, encoder: PQEncoder) -> NDArray[np.uint8]:
        with self._reading(self._own):
            codes = np.empty((len(self._own), encoder.m), np.uint8)
            chunks = self._files.chunks(self._own)()
            if metric_of(self._model) == "cosine":
                chunks = _without_zero_rows(chunks)
            encoder.transform(chunks, out=codes, verbose=self._verbose, **self._limits)
        return codes

    def _labels(self, data: Data, checkpoint: LockedPath | None) -> NDArray[Any]:
        """Fits if need be, and fills the labels and any distances."""
        options, model, limits = self._options, self._model, self._limits
        labels = self._results.array(options.labels, np.int32)
        # With an encoder, the search would give the distances of the codes, which are too small.
        if options.distances is not None and model.encoder is None:
            if options.assign is None:
                model.fit(data, checkpoint=checkpoint, compute_labels=False, **limits)
            distances = self._results.array(options.distances, _distance_dtype(model))
            model.predict(data, return_distances=True, out=(labels, distances), **limits)
            return labels
        if options.assign is None:
            model.fit_predict(data, out=labels, checkpoint=checkpoint, **limits)
        else:
            model.predict(data, out=labels, **limits)
        if options.distances is not None:
            distances = self._results.array(options.distances, _distance_dtype(model))
            vectors = self._files.chunks(self._own)
            center_distances(model, vectors, labels, distances, verbose=self._verbose, **limits)
        return labels

    def _error(self, labels: NDArray[Any]) -> tuple[float, int]:
        """The mean distance of the original vectors, and how many of them were measured."""
        model, count = self._model, self._files.count
        if model.encoder is None and self._options.assign is None:
            assert model.inertia_ is not None
            return model.inertia_ / count, count
        step = sampling_step(count)
        sampled = self._every(step)
        vectors, measured = self._files.chunks(sampled), len(range(0, count, step))
        with self._ranks.failing_together():
            distances = np.empty(len(sampled))
            own_labels = labels[sampled.start - self._own.start :: step]
            center_distances(model, vectors, own_labels, distances, **self._limits)
            return math.fsum(np.concatenate(self._ranks.exchange(distances))) / measured, measured

    def _every(self, step: int) -> range:
        """Counted through all files and ranks, so that nothing depends on how rows are split."""
        return self._own[-self._own.start % step :: step]

    @contextmanager
    def _reading(self, rows: range) -> Iterator[None]:
        """Only the rank with a bad row can name its file. The others wait for that message."""
        group = self._ranks.group
        with failing_together(group), self._files.naming_bad_rows(rows), suppress(OtherRankError):
            yield


def _distance_dtype(model: Model) -> np.dtype[Any]:
    values = model.encoder.codewords if isinstance(model, PQKMeans) else model.cluster_centers_
    return np.dtype(np.float32) if metric_of(model) == "cosine" else values.dtype


def _without_zero_rows(chunks: Iterator[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    """A row of zeros has no direction, but its code would have one."""
    first_row = 0
    for chunk in chunks:
        for start in range(0, len(chunk), _ROWS_PER_CHECK):
            rows = chunk[start : start + _ROWS_PER_CHECK]
            (suspects,) = np.nonzero(rows[:, 0] == 0)
            if len(zeros := suspects[~rows[suspects].any(1)]) > 0:
                raise UnusableRowError(
                    first_row + start + int(zeros[0]), "only zeros, which have no cosine"
                )
        first_row += len(chunk)
        yield chunk
