"""Draws a report's tables in one image."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nn_layout import by_measure, by_width
from tables import CEILING, Table

INCHES_PER_BAR = 0.11
MARGIN_INCHES = 1.1


def plot_tables(name: str, tables: list[Table], path: Path) -> None:
    """`name` is the report's. Those of bench_nn.py have too many rows for a bar a contender."""
    {"nn": _leads, "nn_widths": _widths}.get(name, _bars)(tables).savefig(path)


def _leads(tables: list[Table]) -> Figure:
    leads = {
        f"{row.case}, {table.title}": lead
        for table in by_measure(tables)
        for row in table.rows
        if (lead := table.advantage(row, table.peers))
    }
    figure = Figure(figsize=(10, MARGIN_INCHES + 0.15 * len(leads)), layout="constrained")
    axes = figure.subplots()
    colours = ["C0" if lead >= 1 else "C3" for lead in leads.values()]
    axes.barh(list(leads), [lead - 1 for lead in leads.values()], left=1, color=colours)
    axes.tick_params("y", labelsize=7)
    axes.margins(y=0.005)
    axes.invert_yaxis()
    axes.set_xlabel("× the best peer (red: the peer wins)")
    return figure


def _widths(tables: list[Table]) -> Figure:
    sweep = by_width(tables)
    lines = (len(sweep) + 1) // 2
    figure = Figure(figsize=(10, MARGIN_INCHES + 2 * lines), layout="constrained")
    for index, (title, dtypes) in enumerate(sweep.items()):
        axes = figure.add_subplot(lines, 2, index + 1, title=title, ylim=(0, 110))
        for dtype, places in dtypes.items():
            shares = [table.advantage(row, [CEILING]) or math.nan for table, row in places.values()]
            axes.semilogx(list(places), [100 * x for x in shares], ".-", base=2, label=dtype)
        axes.grid()
    figure.axes[0].legend(frameon=False)
    figure.supxlabel("width")
    figure.supylabel("% of the ceiling")
    return figure


def _bars(tables: Sequence[Table]) -> Figure:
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
    return figure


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
