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
from hotops._lockstep import Group, Lockstep
from hotops.pq._codebook import MAX_CENTERS, MAX_SEED, checked_float_centers
from hotops.pq._encoder import PQEncoder
from hotops.pq._estimator import Estimator
from hotops.pq._history import STOP_REASONS, Iteration, checked_history, checked_inertia
from hotops.pq._io import model_file
from hotops.pq._io.checkpoint import locking
from hotops.pq._io.model_file import Arrays, Fields
from hotops.pq._io.output import Output
from hotops.pq._io.source import Array, CodeSource, Data, Source
from hotops.pq._run import Device, Run, plan_run
from hotops.pq._shard import Shard
from hotops.pq._sums import ExactSum
from hotops.pq._train_float_kmeans import Settings, Trainer
from hotops.pq._vector_space import METRICS, Decoder, VectorSpace, VectorStream, nearest_centers


class KMeans(Estimator):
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
    def is_trained(self) -> bool:
        return self._centers is not None

    @property
    def cluster_centers_(self) -> NDArray[np.floating[Any]]:
        """Of shape [k, width]. Setting them makes the estimator trained."""
        if self._centers is None:
            raise AttributeError("KMeans has no cluster_centers_ until it is fitted")
        return self._centers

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
    ) -> "KMeans":
        """Finds the centres of `X`. `y` is ignored."""
        options = device, memory_budget, batch_size, checkpoint
        self._fit(self._ranks(process_group), X, *options, out=None)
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
        self._fit(self._ranks(process_group), X, *options, out=out)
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

        With `return_distances`, the labels and their distances, in the centres' dtype; `out` is
        then a pair too.
        """
        source = self._source(X, rereads=False)
        run = plan_run(source, device, memory_budget, batch_size, self.verbose)
        space, centers = self._space(source, run, self._center_tensor(), self._fitted_metric)
        dtypes = (torch.int32, space.distance_dtype) if return_distances else (torch.int32,)
        given = (None,) * len(dtypes) if out is None else out if isinstance(out, tuple) else (out,)
        if len(given) != len(dtypes):
            raise ValueError("expected out to be a pair with return_distances, else one array")
        outputs = [Output(source, array, dtype) for array, dtype in zip(given, dtypes, strict=True)]

        row_download = max(output.row_download for output in outputs)
        stream = VectorStream(source, run, space, len(centers), row_download=row_download)
        for first_row, _, labels, distances in nearest_centers(stream, centers, "Assigning"):
            results = labels, space.in_own_units(distances.to(space.distance_dtype))
            for output, result in zip(outputs, results, strict=False):
                output.put(first_row, result)
        finished = tuple(output.finish() for output in outputs)
        return finished if return_distances else finished[0]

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
        source = self._source(X, rereads=False)
        run = plan_run(source, device, memory_budget, batch_size, self.verbose)
        space, centers = self._space(source, run, self._center_tensor(), self._fitted_metric)
        inertia, _ = _measure(VectorStream(source, run, space, len(centers)), centers, None)
        return -space.in_own_units(inertia.total())

    def save(self, path: FilePath) -> None:
        """Replaces `path` in one step by a safetensors file of the centres and any encoder."""
        model_file.save(path, "KMeans", *self._stored())

    @classmethod
    def load(cls, path: FilePath) -> "KMeans":
        """Reads what `save` wrote. It runs no pickle and needs no GPU."""
        return model_file.load(path, "KMeans", cls._restored)

    def _stored(self) -> tuple[Fields, Arrays]:
        centers = self._center_tensor().numpy()
        encoder_fields, arrays = (None, {}) if self.encoder is None else self.encoder._stored()
        arrays["centers"] = centers
        fit = None
        if self.cluster_sizes_ is not None:
            arrays["cluster_sizes"] = self.cluster_sizes_
            fit = {
                "inertia": self.inertia_,
                "history": self.history_,
                "stop_reason": self.stop_reason_,
            }
        settings = {
            **vars(self._checked_settings()),
            "k": len(centers),
            "metric": self._fitted_metric,
            "verbose": bool(self.verbose),
        }
        return {"encoder": encoder_fields, "settings": settings, "fit": fit}, arrays

    @classmethod
    def _restored(cls, fields: Fields, arrays: Arrays) -> "KMeans":
        settings, encoder = fields["settings"], fields["encoder"]
        kmeans = cls(
            encoder=None if encoder is None else PQEncoder._restored(encoder, arrays),
            verbose=checked_bool("verbose", settings["verbose"]),
            **{field.name: settings[field.name] for field in dataclasses.fields(Settings)},
        )
        dtype = "float64" if arrays["centers"].dtype == np.float64 else "float32"
        stored = model_file.stored_array(arrays, "centers", dtype)
        centers = checked_float_centers(stored, kmeans.k).numpy()
        kmeans._adopt(centers)
        if (fit := fields["fit"]) is not None:
            sizes = model_file.stored_array(arrays, "cluster_sizes", "int64", (kmeans.k,))
            checked_int("the smallest cluster size", sizes.min(), 0)
            kmeans._adopt(
                centers,
                checked_inertia(fit["inertia"]),
                sizes,
                checked_history(fit["history"], kmeans.k),
                checked_choice("stop_reason", fit["stop_reason"], STOP_REASONS),
            )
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
        out: Array | None,
    ) -> None:
        with ranks.failing_together(), locking(ranks, checkpoint) as path:
            settings = self._checked_settings()
            source = self._source(X, rereads=True)
            if out is not None:  # refuse a bad `out` before the long fit
                Output(source, out, torch.int32)
            run = plan_run(source, device, memory_budget, batch_size, self.verbose and ranks.leads)
            decoder = self._decoder(run)
            ranks.agree(
                estimator="KMeans",
                **vars(settings),
                checkpointing=checkpoint is not None,
                codewords=decoder
                and hashlib.sha256(decoder.codewords.numpy(force=True).data).hexdigest()[:16],
            )
            shard = Shard(ranks, source, run.device)
            trainer = Trainer(source, shard, run, decoder, settings, path)
            state = trainer.train()

            # The labels are those of `predict`, which derives any rescaling from the centres alone.
            stream = trainer.stream
            del trainer
            rescaling = stream.space.rescaling
            fitted = state.centers if rescaling is None else rescaling.undo(state.centers)
            fitted = checked_float_centers(fitted, settings.k)
            space, centers = self._space(source, run, fitted, settings.metric)
            if rescaling is not None or space.rescaling is not None:
                stream = VectorStream(source, run, space, settings.k, row_download=4)
            output = Output(source, out, torch.int32)
            inertia, sizes = _measure(stream, centers, output)
            labels = output.finish()
            shard.add_up(inertia.significands)
            shard.add_up(sizes)
        total = space.in_own_units(inertia.total())
        self._adopt(
            fitted.numpy(), total, sizes.numpy(force=True), state.history, state.stop_reason
        )
        self.labels_: Array | None = labels

    def _adopt(
        self,
        centers: NDArray[np.floating[Any]] | None,
        inertia: float | None = None,
        sizes: NDArray[np.int64] | None = None,
        history: list[Iteration] | None = None,
        stop_reason: str | None = None,
    ) -> None:
        self._centers = centers
        self._fitted_metric = self._checked_settings().metric
        self.labels_ = None
        self.inertia_ = inertia
        self.cluster_sizes_ = sizes
        self.history_ = history or []
        self.n_iter_ = None if history is None else len(history)
        self.stop_reason_ = stop_reason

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

    def _source(self, X: Data, *, rereads: bool) -> Source:
        if self.encoder is None:
            return Source("X", X, rereads=rereads)
        m, k, _ = self.encoder._codeword_tensor().shape
        return CodeSource(X, m, k, rereads=rereads)

    def _decoder(self, run: Run) -> Decoder | None:
        if self.encoder is None:
            return None
        return Decoder(self.encoder._codeword_tensor().to(run.device), self.encoder._padding)

    def _center_tensor(self) -> Tensor:
        """A checked copy, made at each use because the centres may be changed in place."""
        if self._centers is None:
            raise ValueError("KMeans must be trained first: call fit, or set cluster_centers_")
        return checked_float_centers(self._centers, len(self._centers))

    def _space(
        self, source: Source, run: Run, centers: Tensor, metric: str
    ) -> tuple[VectorSpace, Tensor]:
        """The space in which to compare rows with `centers`, and the centres in that space."""
        space, vectors = VectorSpace.around(centers, metric, self._decoder(run), run.device)
        if (width := space.width(source)) != centers.shape[1]:
            raise ValueError(
                f"expected vectors with the centres' {centers.shape[1]} columns, but got {width}"
            )
        return space, vectors


def _measure(
    stream: VectorStream, centers: Tensor, output: Output | None
) -> tuple[ExactSum, Tensor]:
    """This rank's inertia, in the space's units, and cluster sizes. The labels go to `output`."""
    inertia = ExactSum(centers.device)
    sizes = centers.new_zeros(len(centers), dtype=torch.int64)
    for first_row, _, labels, distances in nearest_centers(stream, centers, "Assigning"):
        inertia.add(distances)
        sizes.index_add_(0, labels, torch.ones_like(labels, dtype=torch.int64))
        if output is not None:
            output.put(first_row, labels)
    return inertia, sizes
