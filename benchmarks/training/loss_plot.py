"""Draws each case's loss curves, and beside them their gaps from the first."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure


def plot_curves(cases: Mapping[str, Mapping[str, Sequence[float]]], path: Path) -> None:
    figure = Figure(figsize=(11, 2.8 * len(cases)), layout="constrained")
    rows = figure.subplots(len(cases), 2, squeeze=False)
    for (loss_axes, gap_axes), (case, curves) in zip(rows, cases.items(), strict=True):
        baseline = next(iter(curves))
        for run, losses in curves.items():
            loss_axes.plot(losses, label=run, linewidth=1)
            gap_axes.plot(np.subtract(losses, curves[baseline]), linewidth=1)
        loss_axes.set(title=case, xlabel="step", ylabel="loss")
        loss_axes.legend(frameon=False)
        gap_axes.set(xlabel="step", ylabel=f"gap from {baseline}")
    figure.savefig(path)
