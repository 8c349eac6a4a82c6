"""Fits several cluster counts, to compare them in a table and a plot."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hotops._atomic import FilePath
from hotops.pq._encoder import PQEncoder
from hotops.pq._io.source import Data
from hotops.pq._kmeans import PQKMeans
from hotops.pq._run import Device

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMN_FORMATS = {
    "k": ",",
    "mean_distance": ".5g",
    "empty_share": ".2%",
    "smallest": ",",
    "median": ",.1f",
    "largest": ",",
    "iterations": "",
    "seconds": ".2f",
}


class Trial(NamedTuple):
    """One fit. `smallest`, `median` and `largest` are sizes of the clusters that have members."""

    k: int
    mean_distance: float
    empty_share: float
    smallest: int
    median: float
    largest: int
    iterations: int
    seconds: float
    model: PQKMeans


@dataclass(frozen=True, repr=False)
class Selection:
    """The trials in the order of `ks`. It prints as a table."""

    trials: list[Trial]

    def __repr__(self) -> str:
        from tabulate import tabulate  # Most programs never print this.

        columns = [
            [name.replace("_", " "), *(format(getattr(trial, name), spec) for trial in self.trials)]
            for name, spec in _COLUMN_FORMATS.items()
        ]
        rows = zip(*columns, strict=True)
        return tabulate(rows, tablefmt="plain", stralign="right", disable_numparse=True)

    def plot(self, path: FilePath | None = None) -> "Figure":
        """Draws mean distance, empty share and cluster sizes against k. It needs matplotlib."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import PercentFormatter

        panels = {
            "Mean squared distance": ["mean_distance"],
            "Empty clusters": ["empty_share"],
            "Cluster size": ["largest", "median", "smallest"],
        }
        trials = sorted(self.trials, key=lambda trial: trial.k)
        figure = Figure(figsize=(12, 3.6), layout="constrained")
        for axes, (title, names) in zip(figure.subplots(1, 3), panels.items(), strict=True):
            for name in names:
                values = [getattr(trial, name) for trial in trials]
                axes.plot([trial.k for trial in trials], values, marker="o", label=name)
            axes.set(title=title, xlabel="k", xscale="log")
        _, empty, sizes = figure.axes
        empty.yaxis.set_major_formatter(PercentFormatter(xmax=1))
        empty.set_ylim(bottom=0)
        sizes.set_yscale("log")
        sizes.legend()
        if path is not None:
            figure.savefig(path)
        return figure


def select_k(
    encoder: PQEncoder,
    codes: Data,
    ks: Iterable[int],
    *,
    iteration: int = 20,
    tol: float = 1e-3,
    verbose: int = False,
    seed: int = 0,
    empty_clusters: str = "keep",
    device: Device = "auto",
    memory_budget: int | None = None,
    batch_size: int = 0,
) -> Selection:
    """Fits a PQKMeans for each of `ks`. The other arguments are those of PQKMeans and its `fit`."""
    models = [
        PQKMeans(encoder, k, iteration, tol, verbose, seed=seed, empty_clusters=empty_clusters)
        for k in ks
    ]
    if not models:
        raise ValueError("expected ks to hold at least one cluster count, but it is empty")
    trials = {}
    # The largest first, so that too few rows are found before any work.
    for model in sorted(models, key=lambda model: -model.k):
        start = time.perf_counter()
        model.fit(codes, device=device, memory_budget=memory_budget, batch_size=batch_size)
        trials[model] = _trial(model, time.perf_counter() - start)
    return Selection([trials[model] for model in models])


def _trial(model: PQKMeans, seconds: float) -> Trial:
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
