"""PQKMeans: codes in, cluster labels out."""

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
from hotops.pq import _clones
from hotops.pq._chelombus import chelombus_call
from hotops.pq._clusterer import Clusterer, Fit
from hotops.pq._codebook import MAX_CENTERS, MAX_SEED, checked_centers, for_clustering
from hotops.pq._encoder import PQEncoder
from hotops.pq._estimator import not_fitted
from hotops.pq._io import model_file
from hotops.pq._io.checkpoint import locking
from hotops.pq._io.model_file import Arrays, Fields
from hotops.pq._io.output import Output, prediction_outputs
from hotops.pq._io.source import Array, CodeSource, Data
from hotops.pq._modules import KMeansModule
from hotops.pq._passes import METHODS, assignments, code_stream
from hotops.pq._run import Device, plan_run
from hotops.pq._shard import Shard
from hotops.pq._train_kmeans import Settings, Trainer


class PQKMeans(Clusterer):
    """Clusters PQ codes by the squared distance of the vectors that they stand for.

    Args:
        encoder: The encoder of the codes. It must be trained by the time of `fit`.
        k: How many clusters there are, at most 1,000,000.
        iteration: The most iterations to run.
        tol: Stops once an iteration changes at most this share of the centres' coordinates.
        verbose: Whether to show progress bars and a line for each iteration.
        seed: Seeds the choice of centres.
        empty_clusters: "keep" leaves an empty cluster's centre; "reseed" moves it to a random code.
        process_group: The ranks that fit together, each on its own codes. All get the centres of
            one process over those codes in rank order. `fit` may be given one too.

    The methods take `device`, `memory_budget`, `batch_size`, `out` and `checkpoint` as PQEncoder's
    do, and `method`: "auto", "tree" or "dense". All three searches are exact.

    A fit sets `cluster_centers_`, `labels_`, `inertia_`, `cluster_sizes_`, `n_iter_`, `history_`
    and `stop_reason_`.
    """

    def __init__(
        self,
        encoder: PQEncoder,
        k: int,
        iteration: int = 20,
        tol: float = 1e-3,
        verbose: int = False,
        *,
        seed: int = 0,
        empty_clusters: str = "keep",
        process_group: Group = None,
    ) -> None:
        self.encoder = encoder
        self.k = k
        self.iteration = iteration
        self.tol = tol
        self.verbose = verbose
        self.seed = seed
        self.empty_clusters = empty_clusters
        self.process_group = process_group
        self._checked_settings()
        self._adopt(None)

    trained = Clusterer.is_trained

    @property
    def cluster_centers_(self) -> NDArray[np.uint8]:
        """The centres as codes, of shape [k, m]. Setting them makes the estimator trained."""
        return self._fitted_centers()

    @cluster_centers_.setter
    def cluster_centers_(self, centers: Tensor | ArrayLike) -> None:
        m, k, _ = self.encoder._codeword_tensor().shape
        self._adopt(checked_centers(centers, self.k, m, k))

    @chelombus_call("X_train", "device")
    def fit(
        self,
        codes: Data,
        y: object = None,
        *,
        device: Device = "auto",
        memory_budget: int | None = None,
        batch_size: int = 0,
        method: str = "auto",
        checkpoint: FilePath | None = None,
        process_group: Group = None,
        compute_labels: bool = True,
    ) -> "PQKMeans":
        """Finds the centres of `codes`. `y` is ignored.

        Without `compute_labels` there is no `labels_`, which saves 4 bytes a row.
        """
        options = device, memory_budget, batch_size, method, checkpoint
        self._fit(
            self._ranks(process_group), codes, *options, wants_labels=compute_labels, out=None
        )
        return self

    @chelombus_call("X", "device")
    def fit_predict(
        self,
        codes: Data,
        y: object = None,
        *,
        device: Device = "auto",
        memory_budget: int | None = None,
        batch_size: int = 0,
        method: str = "auto",
        checkpoint: FilePath | None = None,
        out: Array | None = None,
        process_group: Group = None,
    ) -> Any:
        """`fit`, then `predict`, with one pass fewer over the codes."""
        options = device, memory_budget, batch_size, method, checkpoint
        self._fit(self._ranks(process_group), codes, *options, wants_labels=True, out=out)
        return self.labels_

    @chelombus_call("X", "device")
    def predict(
        self,
        codes: Data,
        *,
        batch_size: int = 0,
        device: Device = "auto",
        memory_budget: int | None = None,
        method: str = "auto",
        return_distances: bool = False,
        out: Array | tuple[Array, Array] | None = None,
    ) -> Any:
        """The int32 label of each code's nearest centre; the lowest, if several are as near.

        With `return_distances`, the labels and their squared distances, in the codewords' dtype;
        `out` is then a pair too.
        """
        checked_choice("method", method, METHODS)
        codewords, centers = self._model_tensors()
        m, k, _ = codewords.shape
        source = CodeSource(codes, m, k, rereads=False)
        self._expect_fitted_names(source)
        run = plan_run(source, device, memory_budget, batch_size, self.verbose)
        outputs = prediction_outputs(source, out, codewords.dtype if return_distances else None)

        row_download = max(output.row_download for output in outputs)
        stream = code_stream(source, run, len(centers), row_download)
        rescaled, scale = for_clustering(codewords)
        for first_row, _, labels, distances in assignments(
            stream, rescaled.to(run.device), centers.to(run.device), method, "Assigning"
        ):
            if return_distances and codewords.dtype == torch.float64:
                distances = distances.double() / scale / scale
            for output, result in zip(outputs, (labels, distances), strict=False):
                output.put(first_row, result)
        finished = tuple(output.finish() for output in outputs)
        return finished if return_distances else finished[0]

    def score(
        self,
        codes: Data,
        y: object = None,
        *,
        device: Device = "auto",
        memory_budget: int | None = None,
        batch_size: int = 0,
        method: str = "auto",
    ) -> float:
        """Minus the inertia of `codes`, which leaves out what encoding lost. `y` is ignored."""
        checked_choice("method", method, METHODS)
        codewords, centers = self._model_tensors()
        m, k, _ = codewords.shape
        source = CodeSource(codes, m, k, rereads=True)
        self._expect_fitted_names(source)
        run = plan_run(source, device, memory_budget, batch_size, self.verbose)
        source.count_rows()  # The sum's fixed-point scale depends on it.
        shard = Shard(Lockstep(None), source, run.device)
        trainer = Trainer(source, shard, run, codewords, self._checked_settings(), method)
        return -trainer.measure(centers.to(run.device), None)[0]

    def as_module(self) -> KMeansModule:
        """A module from codes to labels, with a copy of the codewords and the centres."""
        codewords, centers = self._model_tensors()
        return KMeansModule(for_clustering(codewords)[0], centers)

    def save(self, path: FilePath) -> None:
        """Replaces `path` in one step by a safetensors file of the centres and the encoder."""
        model_file.save(path, "PQKMeans", *self._stored())

    @classmethod
    def load(cls, path: FilePath) -> "PQKMeans":
        """Reads what `save` wrote. It runs no pickle and needs no GPU."""
        return model_file.load(path, "PQKMeans", cls._restored)

    def _stored(self) -> tuple[Fields, Arrays]:
        centers = self._model_tensors()[1].numpy()
        return self._stored_with(self.encoder._stored(), centers)

    @classmethod
    def _restored(cls, fields: Fields, arrays: Arrays) -> "PQKMeans":
        settings = fields["settings"]
        kmeans = cls(
            PQEncoder._restored(fields["encoder"], arrays),
            verbose=checked_bool("verbose", settings["verbose"]),
            **{field.name: settings[field.name] for field in dataclasses.fields(Settings)},
        )
        kmeans.cluster_centers_ = model_file.stored_array(arrays, "centers", "uint8")
        kmeans._adopt(kmeans.cluster_centers_, Fit.restored(fields, arrays, kmeans.k))
        kmeans._restore_names(fields)
        return kmeans

    def _fit(
        self,
        ranks: Lockstep,
        codes: Data,
        device: Device,
        memory_budget: int | None,
        batch_size: int,
        method: str,
        checkpoint: FilePath | None,
        *,
        wants_labels: bool,
        out: Array | None,
    ) -> None:
        with ranks.failing_together(), locking(ranks, checkpoint) as path:
            settings = self._checked_settings()
            checked_choice("method", method, METHODS)
            encoder = _clones.maker_of(codes, self.encoder)
            codewords = encoder._codeword_tensor()
            m, k, _ = codewords.shape
            source = CodeSource(codes, m, k, rereads=True)
            output = None if out is None else Output(source, out, torch.int32)
            run = plan_run(source, device, memory_budget, batch_size, self.verbose and ranks.leads)
            ranks.agree(
                estimator="PQKMeans",
                **vars(settings),
                checkpointing=checkpoint is not None,
                codewords=(
                    *codewords.shape,
                    hashlib.sha256(codewords.numpy().data).hexdigest()[:16],
                ),
            )
            names = self._agreed_names(ranks, source)
            shard = Shard(ranks, source, run.device)
            trainer = Trainer(source, shard, run, codewords, settings, method)
            state = trainer.train(path)
            if wants_labels and output is None:
                # Only now is every source's row count known, so the labels go into one array.
                output = Output(source, None, torch.int32)
            inertia, sizes = trainer.measure(state.centers, output)
            labels = None if output is None else output.finish()
        self.encoder = encoder
        fit = Fit(inertia, sizes.numpy(force=True), state.history, state.stop_reason)
        self._adopt(state.centers.numpy(force=True), fit)
        self._labels, self._feature_names = labels, names

    def _input_width(self) -> int:
        return int(self.cluster_centers_.shape[1])

    def _adopt(self, centers: NDArray[Any] | None, fit: Fit | None = None) -> None:
        super()._adopt(centers, fit)
        self._encoder_training = self.encoder._training

    def _checked_settings(self) -> Settings:
        if not isinstance(self.encoder, PQEncoder):
            kind = type(self.encoder)
            raise TypeError(
                f"expected encoder to be a hotops.pq.PQEncoder, but got {kind.__module__}."
                f"{kind.__name__}: PQEncoder.from_codewords makes one from another's codewords"
            )
        return Settings(
            checked_int("k", self.k, 1, MAX_CENTERS),
            checked_int("iteration", self.iteration, 0),
            checked_share("tol", self.tol),
            checked_int("seed", self.seed, 0, MAX_SEED),
            checked_choice("empty_clusters", self.empty_clusters, ("keep", "reseed")),
        )

    def _model_tensors(self) -> tuple[Tensor, Tensor]:
        """Checked copies of the codewords and the centres, which may be changed in place."""
        if self._centers is None:
            raise not_fitted("PQKMeans must be trained first: call fit, or set cluster_centers_")
        if self._encoder_training != self.encoder._training:
            raise ValueError(
                "the encoder was trained again or replaced, so the centres are no longer its "
                "codes: fit again, or set cluster_centers_"
            )
        codewords = self.encoder._codeword_tensor()
        m, k, _ = codewords.shape
        return codewords, torch.from_numpy(checked_centers(self._centers, len(self._centers), m, k))
