"""Fits several cluster counts, to compare them in a table and a plot."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hotops._arguments import checked_choice
from hotops._atomic import FilePath
from hotops.pq._encoder import PQEncoder
from hotops.pq._float_kmeans import KMeans
from hotops.pq._io.source import Data
from hotops.pq._kmeans import PQKMeans
from hotops.pq._real_error import real_error
from hotops.pq._run import Device

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMN_FORMATS = {
    "k": ",",
    "real_error": ".5g",
    "mean_distance": ".5g",
    "empty_share": ".2%",
    "smallest": ",",
    "median": ",.1f",
    "largest": ",",
    "iterations": "",
    "seconds": ".2f",
}
_LABELS = {"mean_distance": "error on codes"}
_UNKNOWN_ERROR = "The real error is unknown: pass vectors= to measure it."


class Trial(NamedTuple):
    """One fit. `smallest`, `median` and `largest` are sizes of the clusters that have members.

    `mean_distance` is the inertia per row, which for codes leaves out what encoding lost.
    `real_error` is the same figure for the original vectors, or None if they weren't given.
    """

    k: int
    mean_distance: float
    empty_share: float
    smallest: int
    median: float
    largest: int
    iterations: int
    seconds: float
    model: KMeans | PQKMeans
    real_error: float | None = None


@dataclass(frozen=True, repr=False)
class Selection:
    """The trials in the order of `ks`. It prints as a table."""

    trials: list[Trial]

    def __repr__(self) -> str:
        from tabulate import tabulate  # Most programs never print this.

        columns = [
            [_label(name), *(format(getattr(trial, name), spec) for trial in self.trials)]
            for name, spec in _COLUMN_FORMATS.items()
            if self._shows(name)
        ]
        rows = zip(*columns, strict=True)
        table = tabulate(rows, tablefmt="plain", stralign="right", disable_numparse=True)
        return table if self._shows("real_error") else f"{table}\n{_UNKNOWN_ERROR}"

    def plot(self, path: FilePath | None = None) -> "Figure":
        """Draws the errors, empty share and cluster sizes against k. It needs matplotlib."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import PercentFormatter

        panels = {
            "Error": ["real_error", "mean_distance"],
            "Empty clusters": ["empty_share"],
            "Cluster size": ["largest", "median", "smallest"],
        }
        trials = sorted(self.trials, key=lambda trial: trial.k)
        figure = Figure(figsize=(12, 3.6), layout="constrained")
        for axes, (title, names) in zip(figure.subplots(1, 3), panels.items(), strict=True):
            for name in filter(self._shows, names):
                values = [getattr(trial, name) for trial in trials]
                axes.plot([trial.k for trial in trials], values, marker="o", label=_label(name))
            axes.set(title=title, xlabel="k", xscale="log")
        errors, empty, sizes = figure.axes
        errors.legend(title=None if self._shows("real_error") else "real error unknown")
        empty.yaxis.set_major_formatter(PercentFormatter(xmax=1))
        empty.set_ylim(bottom=0)
        sizes.set_yscale("log")
        sizes.legend()
        if path is not None:
            figure.savefig(path)
        return figure

    def _shows(self, name: str) -> bool:
        first = self.trials[0]
        if name == "mean_distance":  # Without codes it is the real error.
            return first.model.encoder is not None
        return getattr(first, name) is not None


def _label(name: str) -> str:
    return _LABELS.get(name, name.replace("_", " "))


def select_k(
    encoder: PQEncoder | None,
    codes: Data,
    ks: Iterable[int],
    *,
    vectors: Data | None = None,
    iteration: int = 20,
    tol: float = 1e-3,
    verbose: int = False,
    seed: int = 0,
    empty_clusters: str = "keep",
    metric: str = "l2",
    device: Device = "auto",
    memory_budget: int | None = None,
    batch_size: int = 0,
) -> Selection:
    """Fits a PQKMeans for each of `ks`. The other arguments are those of PQKMeans and its `fit`.

    `vectors` are the rows that were encoded, or a sample of them. They give the real error.
    If `encoder` is None, `codes` are the vectors themselves, and each fit is a KMeans by `metric`.
    """
    models: list[KMeans | PQKMeans]
    if encoder is None:
        if vectors is not None or empty_clusters != "keep":
            raise ValueError("vectors and empty_clusters have no effect without an encoder")
        models = [
            KMeans(k, iteration, tol=tol, metric=metric, seed=seed, verbose=verbose) for k in ks
        ]
    else:
        checked_choice("the metric of PQk-means", metric, ("l2",))
        models = [
            PQKMeans(encoder, k, iteration, tol, verbose, seed=seed, empty_clusters=empty_clusters)
            for k in ks
        ]
        if vectors is not None:  # refuse the wrong table before the long fits
            encoder._source("vectors", vectors, rereads=True)
    if not models:
        raise ValueError("expected ks to hold at least one cluster count, but it is empty")
    run: dict[str, Any] = {
        "device": device,
        "memory_budget": memory_budget,
        "batch_size": batch_size,
    }
    trials = {}
    # The largest first, so that too few rows are found before any work.
    for model in sorted(models, key=lambda model: -model.k):
        start = time.perf_counter()
        model.fit(codes, compute_labels=False, **run)
        seconds = time.perf_counter() - start
        trial = _trial(model, seconds)
        if isinstance(model, KMeans):
            trial = trial._replace(real_error=trial.mean_distance)
        elif vectors is not None:
            trial = trial._replace(real_error=real_error(model, vectors, **run))
        trials[model] = trial
    return Selection([trials[model] for model in models])


def _trial(model: KMeans | PQKMeans, seconds: float) -> Trial:
    assert model.cluster_sizes_ is not None and model.inertia_ is not None
    sizes = model.cluster_sizes_[model.cluster_sizes_ > 0]
    k = int(model.k)
    return Trial(
        k=k,
        mean_distance=model.inertia_ / int(sizes.sum()),
        empty_share=(k - len(sizes)) / k,
        smallest=int(sizes.min()),
        median=float(np.median(sizes)),
        largest=int(sizes.max()),
        iterations=len(model.history_),
        seconds=seconds,
        model=model,
    )
