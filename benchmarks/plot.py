"""Draws a report's tables as bar charts in one image."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tables import Table

INCHES_PER_BAR = 0.11
MARGIN_INCHES = 1.1


def plot_tables(tables: Sequence[Table], path: Path) -> None:
    names = dict.fromkeys(name for table in tables for name in table.contenders)
    colours = {name: f"C{index}" for index, name in enumerate(names)}
    heights = [
        MARGIN_INCHES + INCHES_PER_BAR * len(table.rows) * (len(table.contenders) + 1)
        for table in tables
    ]
    figure = Figure(figsize=(9, sum(heights)), layout="constrained")
    panels = figure.subplots(len(tables), squeeze=False, height_ratios=heights)[:, 0]
    for axes, table in zip(panels, tables, strict=True):
        _draw_table(axes, table, colours)
    figure.savefig(path)


def _draw_table(axes: Axes, table: Table, colours: dict[str, str]) -> None:
    slots = len(table.contenders) + 1
    for slot, name in enumerate(table.contenders):
        bars = {
            index + (slot + 1) / slots - 0.5: row.numbers[name]
            for index, row in enumerate(table.rows)
            if name in row.numbers
        }
        if bars:
            axes.barh(list(bars), list(bars.values()), 1 / slots, color=colours[name], label=name)
    axes.set_yticks(range(len(table.rows)), [row.case for row in table.rows])
    axes.invert_yaxis()
    axes.set_title(table.title, loc="left")
    axes.set_xlabel(f"{table.unit} ({'higher' if table.is_rate else 'lower'} is better)")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
