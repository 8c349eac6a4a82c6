"""Draws each model's loss curves, and under them their gaps from one baseline run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure


def plot_curves(
    models: Mapping[str, Mapping[str, Sequence[float]]], baseline: str, path: Path
) -> None:
    figure = Figure(figsize=(5 * len(models), 6), layout="constrained")
    columns = figure.subplots(2, len(models), squeeze=False, sharex=True).T
    for (loss_axes, gap_axes), (model, curves) in zip(columns, models.items(), strict=True):
        for run, losses in curves.items():
            loss_axes.plot(losses, label=run, linewidth=1)
            gap_axes.plot(np.subtract(losses, curves[baseline]), linewidth=1)
        loss_axes.set(title=model, ylabel="loss")
        loss_axes.legend(frameon=False)
        gap_axes.set(xlabel="step", ylabel=f"gap from {baseline}")
    figure.savefig(path)
