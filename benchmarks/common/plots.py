"""Draws a report's tables in one image."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

import pq.summary
import tokenizer.summary
from common.tables import CEILING, OURS, Table
from nn.summary import by_measure, by_width

INCHES_PER_BAR = 0.11
INCHES_PER_LINE = 0.2
MARGIN_INCHES = 1.1


def plot_tables(name: str, tables: list[Table], path: Path) -> None:
    """`name` is the report's. Some have too many rows, or too wide a range, for plain bars."""
    draw = {"nn": _leads, "nn_widths": _widths, "pq": _pq, "tokenizer": _tokenizer}
    draw.get(name, _bars)(tables).savefig(path)


def _pq(tables: list[Table]) -> Figure:
    return _dots([[table] for table in pq.summary.timings(tables)])


def _tokenizer(tables: list[Table]) -> Figure:
    return _dots(list(map(tokenizer.summary.by_state, tables)))


def _dots(panels: Sequence[Sequence[Table]]) -> Figure:
    """A line a case, on a logarithmic axis. A panel is one table, or a cold and a warm one."""
    names = dict.fromkeys([OURS, *(name for panel in panels for name in panel[0].contenders)])
    colours = {name: f"C{index}" for index, name in enumerate(names)}
    # A legend has a line a contender, and must fit too.
    lines = [max(len(table.rows), len(table.contenders)) for table, *_ in panels]
    height = sum(0.85 + INCHES_PER_LINE * count for count in lines)
    figure = Figure(figsize=(11, height), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=lines)[:, 0]
    for axes, (*colder, table) in zip(grid, panels, strict=True):
        for name in table.contenders:
            for cold in colder:
                _draw_dots(axes, cold, name, color=colours[name], fillstyle="none", markersize=8)
            _draw_dots(axes, table, name, color=colours[name], label=name, markersize=5)
        _label(axes, table, " (rings: cold; dots: warm)" if colder else "")
        axes.set_ylim(len(table.rows) - 0.5, -0.5)
        axes.set_xscale("log")
        low, high = axes.get_xlim()
        axes.set_xlim(low / 1.5, high * 1.5)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 100 else (1,)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    return figure


def _draw_dots(axes: Axes, table: Table, name: str, **style: Any) -> None:
    values = [row.numbers.get(name) or math.nan for row in table.rows]
    axes.plot(values, range(len(values)), "o", zorder=3 if name == OURS else 2, **style)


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
    axes.invert_yaxis()
    _label(axes, table)


def _label(axes: Axes, table: Table, note: str = "") -> None:
    axes.set_yticks(range(len(table.rows)), [row.case for row in table.rows])
    axes.set_title(table.title + note, loc="left")
    axes.set_xlabel(f"{table.unit} ({'higher' if table.is_rate else 'lower'} is better)")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
