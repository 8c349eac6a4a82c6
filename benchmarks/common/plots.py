"""Draws a record's tables in one image, with a panel for each."""

import math
from collections.abc import Callable, Iterator, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from common.records import OURS, Record, Table
from common.tables import describe

Plot = Callable[[Record], Figure]

INCHES_PER_BAR = 0.11
INCHES_PER_LINE = 0.2
MARGIN_INCHES = 1.1


def bar_chart(record: Record) -> Figure:
    """A group of bars for each row."""
    tables = record.tables
    heights = [INCHES_PER_BAR * len(table.rows) * (len(table.contenders) + 1) for table in tables]
    figure, colours = _figure(tables, heights), _colours(tables)
    for axes, table in _panels(figure, tables):
        slots = len(table.contenders) + 1
        for slot, name in enumerate(table.contenders, 1):
            places = [index + slot / slots - 0.5 for index in range(len(table.rows))]
            axes.barh(places, _numbers(table, name), 1 / slots, color=colours[name], label=name)
    return figure


def dot_chart(record: Record) -> Figure:
    """A line of dots for each row, on a logarithmic axis: for many rows, or a wide range."""
    tables = record.tables
    # The legend has a line for each contender, and must fit too.
    heights = [INCHES_PER_LINE * max(len(table.rows), len(table.contenders)) for table in tables]
    figure, colours = _figure(tables, heights), _colours(tables)
    for axes, table in _panels(figure, tables):
        for name in table.contenders:
            style = {"color": colours[name], "zorder": 3 if name == OURS else 2, "markersize": 5}
            axes.semilogx(_numbers(table, name), range(len(table.rows)), "o", label=name, **style)
        low, high = axes.get_xlim()
        axes.set_xlim(low / 1.5, high * 1.5)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 100 else (1,)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    return figure


def _figure(tables: Sequence[Table], heights: list[float]) -> Figure:
    heights = [max(height, MARGIN_INCHES / 2) for height in heights]
    figure = Figure(figsize=(11, sum(heights) + MARGIN_INCHES * len(tables)), layout="constrained")
    figure.subplots(len(tables), height_ratios=heights)
    return figure


def _panels(figure: Figure, tables: Sequence[Table]) -> Iterator[tuple[Axes, Table]]:
    """Yields each table's axes, and labels them once the caller has drawn."""
    for axes, table in zip(figure.axes, tables, strict=True):
        yield axes, table
        # Columns with one value in all rows are left out, to keep the labels short.
        first = table.rows[0].case
        shown = [k for k in table.columns if any(r.case.get(k) != first.get(k) for r in table.rows)]
        labels = [describe({k: r.case.get(k) for k in shown or first}) for r in table.rows]
        axes.set_yticks(range(len(labels)), labels, fontsize=8)
        axes.set_ylim(len(labels) - 0.5, -0.5)
        axes.set_title(table.title, loc="left")
        axes.set_xlabel(f"{table.unit} ({'higher' if table.is_rate else 'lower'} is better)")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _colours(tables: Sequence[Table]) -> dict[str, str]:
    names = dict.fromkeys(name for table in tables for name in table.contenders)
    return {name: f"C{index}" for index, name in enumerate(names)}


def _numbers(table: Table, contender: str) -> list[float]:
    return [row.numbers.get(contender) or math.nan for row in table.rows]
