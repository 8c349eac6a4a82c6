"""PQEncoder: vectors in, short codes out."""

import hashlib
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from hotops._arguments import checked_bool, checked_int
from hotops._atomic import FilePath
from hotops._lockstep import Group, failing_together
from hotops.pq import _clones
from hotops.pq._chelombus import KMEANS_OPTIONS, chelombus_call, chelombus_seed
from hotops.pq._codebook import (
    MAX_CODEWORDS,
    MAX_SEED,
    as_codewords,
    as_rows,
    checked_codewords,
    imported_codewords,
)
from hotops.pq._estimator import Transformer, not_fitted
from hotops.pq._io import model_file
from hotops.pq._io.checkpoint import locking
from hotops.pq._io.model_file import Arrays, Fields
from hotops.pq._io.output import Output
from hotops.pq._io.source import Array, CodeSource, Data, OnFrame, Source
from hotops.pq._modules import EncoderModule, PaddingEncoderModule, RescalingEncoderModule
from hotops.pq._padding import DEFAULT_M, Padding
from hotops.pq._passes import decode, encode, encoding_error
from hotops.pq._run import Device, plan_run
from hotops.pq._shard import Shard
from hotops.pq._train_encoder import train_encoder


class PQEncoder(Transformer):
    """Cuts a vector into `m` pieces, and replaces each by the index of its nearest codeword.

    Args:
        k: How many codewords each piece chooses from, at most 256.
        m: How many pieces there are. Their widths differ by at most one column.
        iterations: The most k-means iterations to train for.
        seed: Seeds the sample and the k-means++ start.
        process_group: The ranks that fit together, each on its own rows. All get the codewords
            of one process over those rows in rank order. `fit` may be given one too.

    Data is a tensor, a NumPy array or a source of such chunks, and results are of the same kind.
    The methods share these arguments, none of which changes a result:
        device: Where to compute: "auto", "cpu", "gpu" or a torch device.
        memory_budget: The bytes of working memory on that device.
        batch_size: The most rows in one step; 0 chooses.
        verbose: Whether to show a progress bar.
        out: An array, memmap or tensor to fill and return.
        checkpoint: A file that is written after each iteration, and resumed from if it exists.
    """

    codebook_dtype = np.uint8
    codewords: NDArray[np.floating[Any]]
    encoder_is_trained = False
    n_iter_: int | None = None
    _fitted_on_integers = False
    _training = b""
    _padding: Padding | None = None
    # Whether this is a clone or has one, and if so the fingerprint of its latest codes.
    _is_cloned = False
    _latest_codes: bytes | None = None

    def __init__(
        self,
        k: int = 256,
        m: int = DEFAULT_M,
        iterations: int = 20,
        *,
        seed: int = 0,
        process_group: Group = None,
    ) -> None:
        self.k = k
        self.m = m
        self.iterations = iterations
        self.seed = seed
        self.process_group = process_group
        self._checked_settings()

    @classmethod
    def from_codewords(
        cls, codewords: Tensor | ArrayLike, *, width: int | None = None
    ) -> "PQEncoder":
        """A trained encoder with a copy of `codewords`, of shape [m, k, piece width].

        Give the vectors' `width` if m doesn't divide it. Narrower pieces then end in a zero.
        """
        checked = imported_codewords(codewords)
        m, k, piece_width = checked.shape
        padding = None
        if width is not None:
            most = m * piece_width
            padding = Padding.of(checked_int("width", width, most - m + 1, most), m)
            _check_padding(checked, padding)
        encoder = cls(k, m)
        encoder._adopt(checked, padding, None, fitted_on_integers=False)
        return encoder

    @property
    def is_trained(self) -> bool:
        return self.encoder_is_trained

    @chelombus_call("X_train", "verbose", "device")
    def fit(
        self,
        X: Data,
        y: object = None,
        *,
        verbose: int = 1,
        device: Device = "auto",
        memory_budget: int | None = None,
        batch_size: int = 0,
        checkpoint: FilePath | None = None,
        process_group: Group = None,
        **kmeans_options: Any,
    ) -> "PQEncoder":
        """Trains the codewords on all rows of `X`. `y` is ignored.

        `kmeans_options` are those that chelombus passes to scikit-learn's KMeans. Among them,
        `random_state` takes the place of `seed` in this fit.
        """
        ranks = self._ranks(process_group)
        with ranks.failing_together(), locking(ranks, checkpoint) as path:
            settings = self._checked_settings()
            if (seed := chelombus_seed(kmeans_options)) is not None:
                settings["seed"] = seed
            source = Source("X", X, rereads=True)
            source.padding = Padding.of(source.given_width, settings["m"])
            run = plan_run(source, device, memory_budget, batch_size, verbose and ranks.leads)
            ranks.agree(estimator="PQEncoder", **settings, checkpointing=checkpoint is not None)
            ranks.agree(**{"the width of X": source.given_width})
            names = self._agreed_names(ranks, source)
            shard = Shard(ranks, source, run.device)
            codewords, iterations = train_encoder(source, shard, run, **settings, path=path)
            # An empty shard's dtype says nothing about the data.
            on_integers = all(ranks.exchange(source.holds_integers or source.count == 0))
        self._adopt(checked_codewords(codewords), source.padding, iterations, on_integers)
        self._feature_names = names
        return self

    @chelombus_call("X", "verbose", "device", ignored=KMEANS_OPTIONS)
    def transform(
        self,
        X: Data,
        *,
        verbose: int = 1,
        device: Device = "auto",
        memory_budget: int | None = None,
        batch_size: int = 0,
        out: Array | None = None,
    ) -> Any:
        """The uint8 codes of `X`, of shape [rows, m]: `out`, or else what `set_output` chose."""
        codewords = self._codeword_tensor()
        frame = self._frame_output() if out is None else None
        source = self._source("X", X, rereads=False, on_frame=frame.note if frame else None)
        run = plan_run(source, device, memory_budget, batch_size, verbose)
        codes = encode(source, run, codewords, out)
        if self._is_cloned:
            self._record_codes(_clones.fingerprint(codes))
        return codes if frame is None else frame.finish(codes)

    @chelombus_call("X", "verbose", "device")
    def fit_transform(
        self,
        X: Data,
        y: object = None,
        *,
        checkpoint: FilePath | None = None,
        out: Array | None = None,
        process_group: Group = None,
        **options: Any,
    ) -> Any:
        """`fit`, then `transform`, with the options that both take."""
        ranks = self._ranks(process_group)
        if not ranks.leads:
            options["verbose"] = False
        with failing_together(ranks.group):
            if out is not None:  # refuse a bad `out` before the long fit
                Output(Source("X", X, rereads=True), out, torch.uint8, self.m)
        self.fit(X, checkpoint=checkpoint, process_group=process_group, **options)
        with failing_together(ranks.group):
            return self.transform(X, out=out, **options)

    @chelombus_call("pq_codes")
    def inverse_transform(
        self,
        codes: Data,
        binary: bool = False,
        round: bool | None = None,
        *,
        verbose: int = 0,
        device: Device = "auto",
        memory_budget: int | None = None,
        batch_size: int = 0,
        out: Array | None = None,
    ) -> Any:
        """The vectors that `codes` stand for, in the codewords' dtype.

        Args:
            binary: Gives int8: 1 where a value is at least 0.6, else 0.
            round: Gives the nearest integers in int64. By default, only after a fit on integers.
        """
        codewords = self._codeword_tensor()
        m, k, _ = codewords.shape
        source = CodeSource(codes, m, k, rereads=False)
        run = plan_run(source, device, memory_budget, batch_size, verbose)
        rounded = self._fitted_on_integers if round is None else round
        return decode(source, run, codewords, self._padding, out, binary=binary, rounded=rounded)

    def score(
        self,
        X: Data,
        y: object = None,
        *,
        verbose: int = 0,
        device: Device = "auto",
        memory_budget: int | None = None,
        batch_size: int = 0,
    ) -> float:
        """Minus the sum of the rows' squared distances to their decoded codes. `y` is ignored."""
        source = self._source("X", X, rereads=False)
        run = plan_run(source, device, memory_budget, batch_size, verbose)
        return -encoding_error(source, run, self._codeword_tensor())

    def as_module(self) -> EncoderModule | RescalingEncoderModule | PaddingEncoderModule:
        """A module from rows to codes, with a copy of the codewords. It also has `decode`."""
        codewords = self._codeword_tensor()
        rescales = codewords.dtype == torch.float64
        module = RescalingEncoderModule(codewords) if rescales else EncoderModule(codewords)
        return module if self._padding is None else PaddingEncoderModule(module, self._padding)

    def save(self, path: FilePath) -> None:
        """Replaces `path` in one step by a safetensors file of the trained encoder."""
        model_file.save(path, "PQEncoder", *self._stored())

    @classmethod
    def load(cls, path: FilePath) -> "PQEncoder":
        """Reads what `save` wrote. It runs no pickle and needs no GPU."""
        return model_file.load(path, "PQEncoder", cls._restored)

    def __sklearn_clone__(self) -> "PQEncoder":
        clone = super().__sklearn_clone__()
        self._is_cloned = clone._is_cloned = True
        return clone

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pipeline with `memory=` unpickles the fitted encoder and its codes from the cache.
        vars(self).update(state)
        _clones.record(self, self._latest_codes)

    def _input_width(self) -> int:
        self._check_trained()
        m, _, piece_width = np.shape(self.codewords)
        return m * piece_width if self._padding is None else self._padding.width

    def _output_width(self) -> int:
        return len(self._codeword_tensor())

    def _record_codes(self, fingerprint: bytes | None) -> None:
        self._latest_codes = fingerprint
        _clones.record(self, fingerprint)

    def _checked_settings(self) -> dict[str, int]:
        return {
            "k": checked_int("k", self.k, 1, MAX_CODEWORDS),
            "m": checked_int("m", self.m, 1),
            "iterations": checked_int("iterations", self.iterations, 0),
            "seed": checked_int("seed", self.seed, 0, MAX_SEED),
        }

    def _adopt(
        self,
        codewords: Tensor,
        padding: Padding | None,
        iterations: int | None,
        fitted_on_integers: bool,
    ) -> None:
        self.codewords = codewords.numpy()
        self._padding = padding
        self._record_codes(None)
        # Tells a PQKMeans whether its centres are still codes of this encoder.
        self._training = hashlib.sha256(self.codewords.tobytes()).digest()
        self.D_subvector: int = codewords.shape[2]
        self.og_D: int = len(codewords) * self.D_subvector if padding is None else padding.width
        self.n_iter_ = iterations
        self._fitted_on_integers = fitted_on_integers
        self.encoder_is_trained = True

    def _check_trained(self) -> None:
        if not self.is_trained:
            raise not_fitted("the encoder must be trained first: call its fit")

    def _codeword_tensor(self) -> Tensor:
        """A checked copy, made at each use because `codewords` may be changed in place."""
        self._check_trained()
        codewords = checked_codewords(self.codewords)
        _check_padding(codewords, self._padding)
        return codewords

    def _source(self, name: str, data: Data, *, rereads: bool, on_frame: OnFrame = None) -> Source:
        """Vectors for the trained encoder, which a Stream pads as its codewords are padded."""
        width = self._input_width()
        source = Source(name, data, rereads=rereads, on_frame=on_frame)
        self._expect_fitted_names(source)
        if source.given_width != width:
            raise ValueError(
                f"expected {name} with the {width} columns that the encoder was trained on, "
                f"but got {source.given_width}"
            )
        source.padding = self._padding
        return source

    def _stored(self) -> tuple[Fields, Arrays]:
        codewords = self._codeword_tensor()
        m, k, _ = codewords.shape
        fields = {
            **self._checked_settings(),
            "m": m,
            "k": k,
            "n_iter": self.n_iter_,
            "fitted_on_integers": self._fitted_on_integers,
            **self._stored_names(),
        }
        if self._padding is None:
            return fields, {"codewords": codewords.numpy()}
        # Under another name, so that a version that knows only equal pieces refuses the file.
        return fields, {"codeword_rows": self._padding.remove(as_rows(codewords)).numpy()}

    @classmethod
    def _restored(cls, fields: Fields, arrays: Arrays) -> "PQEncoder":
        encoder = cls(fields["k"], fields["m"], fields["iterations"], seed=fields["seed"])
        codewords, padding = _stored_codewords(arrays, encoder.m)
        if codewords.shape[:2] != (encoder.m, encoder.k):
            raise ValueError(
                f"expected codewords for m = {encoder.m} and k = {encoder.k}, "
                f"but their shape is {list(codewords.shape)}"
            )
        if (iterations := fields["n_iter"]) is not None:
            checked_int("n_iter", iterations, 0)
        on_integers = checked_bool("fitted_on_integers", fields["fitted_on_integers"])
        encoder._adopt(codewords, padding, iterations, on_integers)
        encoder._restore_names(fields)
        return encoder


def _stored_codewords(arrays: Arrays, m: int) -> tuple[Tensor, Padding | None]:
    name = "codeword_rows" if "codeword_rows" in arrays else "codewords"
    stored = model_file.stored_floats(arrays, name)
    if name == "codewords":
        return checked_codewords(stored), None
    padding = Padding.of(stored.shape[1], m) if stored.ndim == 2 and stored.size > 0 else None
    if padding is None:
        raise ValueError(
            f"expected {name} of shape [k, width] for a width that m = {m} doesn't divide, "
            f"but got {list(stored.shape)}"
        )
    return checked_codewords(as_codewords(padding.add(torch.from_numpy(stored)), m)), padding


def _check_padding(codewords: Tensor, padding: Padding | None) -> None:
    if padding is None:
        return
    m, piece_width, wide = padding.m, padding.piece_width, padding.width % padding.m
    if codewords.shape[::2] != (m, piece_width) or codewords[wide:, :, -1].any():
        raise ValueError(
            f"for vectors of {padding.width} columns, expected codewords of shape "
            f"[{m}, k, {piece_width}] with zeros in [{wide}:, :, -1]"
        )
