"""KMeans: vectors in, cluster labels out."""

import dataclasses
import hashlib
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from hotops._arguments import checked_bool, checked_choice, checked_int, checked_share
from hotops._atomic import FilePath
from hotops._lockstep import Group, Lockstep, failing_together
from hotops.pq import _clones
from hotops.pq._assigner import nearest_centers, refuse_infinite
from hotops.pq._clusterer import Clusterer, Fit
from hotops.pq._codebook import MAX_CENTERS, MAX_SEED, checked_float_centers
from hotops.pq._encoder import PQEncoder
from hotops.pq._estimator import Transformer, not_fitted
from hotops.pq._io import model_file
from hotops.pq._io.checkpoint import locking
from hotops.pq._io.model_file import Arrays, Fields
from hotops.pq._io.output import Output, prediction_outputs
from hotops.pq._io.source import Array, CodeSource, Data, OnFrame, Source
from hotops.pq._run import Device, Run, plan_run
from hotops.pq._shard import Shard
from hotops.pq._sums import Tally
from hotops.pq._train_float_kmeans import Settings, Trainer
from hotops.pq._vector_space import METRICS, Decoder, VectorSpace, VectorStream

# An exact distance takes about this many times as long as one of the index's 16-bit ones.
_EXACT_COST = 16


class KMeans(Clusterer, Transformer):
    """Clusters vectors around float32 centres, by Lloyd's algorithm from a k-means++ start.

    Args:
        k: How many clusters there are, at most 1,000,000.
        iterations: The most iterations to run.
        tol: Stops once an iteration changes at most this share of the centres' coordinates.
        metric: "l2", whose distances are squared Euclidean, or "cosine", whose are 1 - cos.
        seed: Seeds the choice of centres.
        encoder: A trained encoder. With it the data are its codes, and stand for their decoded
            vectors.
        verbose: Whether to show progress bars and a line for each iteration.
        process_group: The ranks that fit together, each on its own rows. All get the centres of
            one process over those rows in rank order. `fit` may be given one too.

    The methods take `device`, `memory_budget`, `batch_size`, `out` and `checkpoint` as PQEncoder's
    do. A fit sets `cluster_centers_`, `labels_`, `inertia_`, `cluster_sizes_`, `n_iter_`,
    `history_` and `stop_reason_`.
    """

    def __init__(
        self,
        k: int,
        iterations: int = 20,
        *,
        tol: float = 1e-3,
        metric: str = "l2",
        seed: int = 0,
        encoder: PQEncoder | None = None,
        verbose: int = False,
        process_group: Group = None,
    ) -> None:
        self.k = k
        self.iterations = iterations
        self.tol = tol
        self.metric = metric
        self.seed = seed
        self.encoder = encoder
        self.verbose = verbose
        self.process_group = process_group
        self._checked_settings()
        self._adopt(None)

    @property
    def cluster_centers_(self) -> NDArray[np.floating[Any]]:
        """Of shape [k, width]. Setting them makes the estimator trained."""
        return self._fitted_centers()

    @cluster_centers_.setter
    def cluster_centers_(self, centers: Tensor | ArrayLike) -> None:
        self._adopt(checked_float_centers(centers, self.k, imported=True).numpy())

    def fit(
        self,
        X: Data,
        y: object = None,
        *,
        device: Device = "auto",
        memory_budget: int | None = None,
        batch_size: int = 0,
        checkpoint: FilePath | None = None,
        process_group: Group = None,
        compute_labels: bool = True,
    ) -> "KMeans":
        """Finds the centres of `X`. `y` is ignored.

        Without `compute_labels` there is no `labels_`, which saves 4 bytes a row.
        """
        options = device, memory_budget, batch_size, checkpoint
        self._fit(self._ranks(process_group), X, *options, wants_labels=compute_labels, out=None)
        return self

    def fit_predict(
        self,
        X: Data,
        y: object = None,
        *,
        device: Device = "auto",
        memory_budget: int | None = None,
        batch_size: int = 0,
        checkpoint: FilePath | None = None,
        out: Array | None = None,
        process_group: Group = None,
    ) -> Any:
        """`fit`, which also finds the labels that this returns."""
        options = device, memory_budget, batch_size, checkpoint
        self._fit(self._ranks(process_group), X, *options, wants_labels=True, out=out)
        return self.labels_

    def predict(
        self,
        X: Data,
        *,
        device: Device = "auto",
        memory_budget: int | None = None,
        batch_size: int = 0,
        return_distances: bool = False,
        out: Array | tuple[Array, Array] | None = None,
    ) -> Any:
        """The int32 label of each row's nearest centre; the lowest, if several are as near.

        With `return_distances`, the labels and their distances; `out` is then a pair too. Distances
        are float32, or float64 if they are Euclidean and the centres are float64.
        """
        source, run, space, centers = self._prepared(X, device, memory_budget, batch_size)
        distance_dtype = space.distance_dtype if return_distances else None
        outputs = prediction_outputs(source, out, distance_dtype)

        row_download = max(output.row_download for output in outputs)
        stream = VectorStream(source, run, space, len(centers), row_download=row_download)
        for first_row, _, labels, distances in nearest_centers(stream, centers, "Assigning"):
            results = labels, space.in_own_units(distances.to(space.distance_dtype))
            for output, result in zip(outputs, results, strict=False):
                output.put(first_row, result)
        finished = tuple(output.finish() for output in outputs)
        return finished if return_distances else finished[0]

    def transform(
        self,
        X: Data,
        *,
        device: Device = "auto",
        memory_budget: int | None = None,
        batch_size: int = 0,
        out: Array | None = None,
    ) -> Any:
        """Each row's distance to each centre, [rows, k]: `out`, or else what `set_output` chose.

        As in scikit-learn, Euclidean distances are not squared here. Their dtype is `predict`'s.
        """
        frame = self._frame_output() if out is None else None
        limits = device, memory_budget, batch_size
        source, run, space, centers = self._prepared(X, *limits, frame.note if frame else None)
        k = len(centers)
        output = Output(source, out, space.distance_dtype, k)
        stream = VectorStream(
            source,
            run,
            space,
            k * _EXACT_COST,
            row_scratch=32 * (k + 16),
            row_download=output.row_download,
        )
        for first_row, rows in stream.chunks("Measuring distances"):
            squares = torch.ops.hotops._pq_all_distances(rows, centers)
            refuse_infinite(stream, first_row, squares)
            output.put(first_row, space.unsquared(squares))
        distances = output.finish()
        return distances if frame is None else frame.finish(distances)

    def fit_transform(
        self,
        X: Data,
        y: object = None,
        *,
        device: Device = "auto",
        memory_budget: int | None = None,
        batch_size: int = 0,
        checkpoint: FilePath | None = None,
        out: Array | None = None,
        process_group: Group = None,
    ) -> Any:
        """`fit`, then `transform`."""
        group = self._ranks(process_group).group
        with failing_together(group):
            if out is not None:  # refuse a bad `out` before the long fit, which decides the dtype
                is_wide = str(getattr(out, "dtype", "")).endswith("float64")
                dtype = torch.float64 if is_wide else torch.float32
                Output(Source("X", X, rereads=True), out, dtype, self._checked_settings().k)
        run: dict[str, Any] = {
            "device": device,
            "memory_budget": memory_budget,
            "batch_size": batch_size,
        }
        self.fit(X, checkpoint=checkpoint, process_group=process_group, **run)
        with failing_together(group):
            return self.transform(X, out=out, **run)

    def score(
        self,
        X: Data,
        y: object = None,
        *,
        device: Device = "auto",
        memory_budget: int | None = None,
        batch_size: int = 0,
    ) -> float:
        """Minus the sum of the rows' distances to their nearest centres. `y` is ignored."""
        source, run, space, centers = self._prepared(X, device, memory_budget, batch_size)
        tally = _measure(VectorStream(source, run, space, len(centers)), centers, None)
        return -space.in_own_units(tally.inertia())

    def set_params(self, **params: Any) -> "KMeans":
        """A change between codes and vectors also forgets the names of the fitted columns."""
        took_codes = self.encoder is not None
        super().set_params(**params)
        if took_codes != (self.encoder is not None):
            self._feature_names = None
        return self

    def save(self, path: FilePath) -> None:
        """Replaces `path` in one step by a safetensors file of the centres and any encoder."""
        model_file.save(path, "KMeans", *self._stored())

    @classmethod
    def load(cls, path: FilePath) -> "KMeans":
        """Reads what `save` wrote. It runs no pickle and needs no GPU."""
        return model_file.load(path, "KMeans", cls._restored)

    def _stored(self) -> tuple[Fields, Arrays]:
        centers = self._center_tensor().numpy()
        encoder = (None, {}) if self.encoder is None else self.encoder._stored()
        return self._stored_with(encoder, centers, metric=self._fitted_metric)

    @classmethod
    def _restored(cls, fields: Fields, arrays: Arrays) -> "KMeans":
        settings, encoder = fields["settings"], fields["encoder"]
        kmeans = cls(
            encoder=None if encoder is None else PQEncoder._restored(encoder, arrays),
            verbose=checked_bool("verbose", settings["verbose"]),
            **{field.name: settings[field.name] for field in dataclasses.fields(Settings)},
        )
        stored = model_file.stored_floats(arrays, "centers")
        centers = checked_float_centers(stored, kmeans.k).numpy()
        kmeans._adopt(centers, Fit.restored(fields, arrays, kmeans.k))
        kmeans._restore_names(fields)
        return kmeans

    def _fit(
        self,
        ranks: Lockstep,
        X: Data,
        device: Device,
        memory_budget: int | None,
        batch_size: int,
        checkpoint: FilePath | None,
        *,
        wants_labels: bool,
        out: Array | None,
    ) -> None:
        with ranks.failing_together(), locking(ranks, checkpoint) as path:
            settings = self._checked_settings()
            encoder = None if self.encoder is None else _clones.maker_of(X, self.encoder)
            source = _source(X, encoder, rereads=True)
            if out is not None:  # refuse a bad `out` before the long fit
                Output(source, out, torch.int32)
            run = plan_run(source, device, memory_budget, batch_size, self.verbose and ranks.leads)
            decoder = _decoder(encoder, run)
            ranks.agree(
                estimator="KMeans",
                **vars(settings),
                checkpointing=checkpoint is not None,
                codewords=decoder
                and hashlib.sha256(decoder.codewords.numpy(force=True).data).hexdigest()[:16],
            )
            names = self._agreed_names(ranks, source)
            shard = Shard(ranks, source, run.device)
            trainer = Trainer(source, shard, run, decoder, settings, path)
            state = trainer.train()

            # The labels are those of `predict`, which derives any rescaling from the centres alone.
            stream = trainer.stream
            del trainer
            rescaling = stream.space.rescaling
            fitted = state.centers if rescaling is None else rescaling.undo(state.centers)
            fitted = checked_float_centers(fitted, settings.k)
            space, centers = VectorSpace.around(fitted, settings.metric, decoder, run.device)
            if rescaling is not None or space.rescaling is not None:
                stream = VectorStream(source, run, space, settings.k, row_download=4)
            output = Output(source, out, torch.int32) if wants_labels else None
            tally = _measure(stream, centers, output)
            labels = None if output is None else output.finish()
            tally.add_up(shard)
        total, sizes = space.in_own_units(tally.inertia()), tally.sizes.contiguous()
        fit = Fit(total, sizes.numpy(force=True), state.history, state.stop_reason)
        self.encoder = encoder
        self._adopt(fitted.numpy(), fit)
        self._labels, self._feature_names = labels, names

    def _input_width(self) -> int:
        if self.encoder is None:
            return int(self.cluster_centers_.shape[1])
        return len(self.encoder._codeword_tensor())

    def _output_width(self) -> int:
        return len(self._center_tensor())

    def __sklearn_tags__(self) -> Any:
        tags = Transformer.__sklearn_tags__(self)
        tags.estimator_type = "clusterer"
        return tags

    def _adopt(self, centers: NDArray[Any] | None, fit: Fit | None = None) -> None:
        super()._adopt(centers, fit)
        self._fitted_metric = self._checked_settings().metric

    def _checked_settings(self) -> Settings:
        if not isinstance(self.encoder, PQEncoder | None):
            raise TypeError(
                "expected encoder to be a hotops.pq.PQEncoder or None, "
                f"but got {type(self.encoder).__name__}"
            )
        return Settings(
            checked_int("k", self.k, 1, MAX_CENTERS),
            checked_int("iterations", self.iterations, 0),
            checked_share("tol", self.tol),
            checked_choice("metric", self.metric, METRICS),
            checked_int("seed", self.seed, 0, MAX_SEED),
        )

    def _center_tensor(self) -> Tensor:
        """A checked copy, made at each use because the centres may be changed in place."""
        if self._centers is None:
            raise not_fitted("KMeans must be trained first: call fit, or set cluster_centers_")
        return checked_float_centers(self._centers, len(self._centers))

    def _prepared(
        self,
        X: Data,
        device: Device,
        memory_budget: int | None,
        batch_size: int,
        on_frame: OnFrame = None,
    ) -> tuple[Source, Run, VectorSpace, Tensor]:
        """The last two are the space in which to compare `X`, and the centres in that space."""
        centers = self._center_tensor()
        source = _source(X, self.encoder, rereads=False, on_frame=on_frame)
        self._expect_fitted_names(source)
        run = plan_run(source, device, memory_budget, batch_size, self.verbose)
        decoder = _decoder(self.encoder, run)
        space, vectors = VectorSpace.around(centers, self._fitted_metric, decoder, run.device)
        if (width := space.width(source)) != centers.shape[1]:
            raise ValueError(
                f"expected vectors with the centres' {centers.shape[1]} columns, but got {width}"
            )
        return source, run, space, vectors


def _source(
    X: Data, encoder: PQEncoder | None, *, rereads: bool, on_frame: OnFrame = None
) -> Source:
    if encoder is None:
        return Source("X", X, rereads=rereads, on_frame=on_frame)
    m, k, _ = encoder._codeword_tensor().shape
    return CodeSource(X, m, k, rereads=rereads, on_frame=on_frame)


def _decoder(encoder: PQEncoder | None, run: Run) -> Decoder | None:
    if encoder is None:
        return None
    return Decoder(encoder._codeword_tensor().to(run.device), encoder._padding)


def _measure(stream: VectorStream, centers: Tensor, output: Output | None) -> Tally:
    """Of this rank's rows, in the space's units. The labels go to `output`."""
    tally = Tally(len(centers), centers.device)
    for first_row, _, labels, distances in nearest_centers(stream, centers, "Assigning"):
        tally.add(labels, distances)
        if output is not None:
            output.put(first_row, labels)
    return tally
