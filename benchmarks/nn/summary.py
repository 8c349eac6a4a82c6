"""The metrics of bench_nn.py, and their summaries and plots for the manual."""

import math
from collections.abc import Callable, Iterable

from matplotlib.figure import Figure

from common.plots import MARGIN_INCHES, dot_chart
from common.records import Metric, Record, Row, Table
from common.tables import SHARE_OF_CEILING, SPEEDUP, markdown

FORWARD = Metric("forward", "µs")
BACKWARD = Metric("backward", "µs")
FORWARD_AND_BACKWARD = Metric("forward and backward", "µs")
WALL_TIME = Metric("wall time", "µs")
EXTRA_MEMORY = Metric("extra memory", "MiB")
DEVICE_TIMES = FORWARD, BACKWARD, FORWARD_AND_BACKWARD

# The lines of the manual's table, and the ops that each covers.
GROUPS = {
    "layer norm": ["layer_norm", "add_layer_norm", "add_layer_norm_float32"],
    "RMS norm": ["rms_norm", "add_rms_norm", "add_rms_norm_float32"],
    "softmax": ["softmax", "causal_softmax"],
    "dropout, GELU": ["dropout", "gelu", "gelu_tanh"],
    "SwiGLU, GeGLU": ["swiglu", "swiglu_halves", "geglu", "geglu_tanh", "geglu_tanh_halves"],
    "RoPE": ["rotary"],
    "cross-entropy": ["cross_entropy", "cross_entropy_overwrite"],
}


def bfloat16_ranges(tables: Iterable[Table]) -> tuple[str, str]:
    """The range of hotops's share of the ceiling, in %, and that of its speedup."""
    rows = [(table, row) for table in tables for row in table.where(dtype="bfloat16").rows]
    shares = [100 * table.share_of_ceiling(row) for table, row in rows]
    speedups = [table.speedup(row) for table, row in rows]
    return f"{min(shares):.0f}–{max(shares):.0f}", f"{min(speedups):.2f}–{max(speedups):.2f}"


def ops_summary(record: Record) -> list[str]:
    rows = (
        [group, *bfloat16_ranges(table for op in ops for table in _tables_of(record, op))]
        for group, ops in GROUPS.items()
    )
    return [markdown(["bfloat16", SHARE_OF_CEILING, SPEEDUP], rows)]


def plot_ops(record: Record) -> Figure:
    """A line for each op, with a dot for each of its shapes and passes."""
    tables = [table for table in map(record.find, DEVICE_TIMES) if table]
    ops = list(dict.fromkeys(op for table in tables for op in table.values("op")))
    if not ops:
        return dot_chart(record)
    dtypes = list(dict.fromkeys(dtype for table in tables for dtype in table.values("dtype")))
    figure = Figure(figsize=(10, MARGIN_INCHES + 0.28 * len(ops)), layout="constrained")
    shares, speedups = figure.subplots(1, 2, sharey=True)
    for index, dtype in enumerate(dtypes):
        rows = [(t, row) for t in tables for row in t.rows if row.case["dtype"] == dtype]
        places = [ops.index(row.case["op"]) + 0.2 * (index - len(dtypes) // 2) for _, row in rows]
        shares.plot(_ratios(rows, Table.share_of_ceiling, 100), places, ".", label=dtype)
        speedups.plot(_ratios(rows, Table.speedup, 1), places, ".")
    shares.set(xlabel=SHARE_OF_CEILING, xlim=(0, 110), ylim=(len(ops), -1))
    shares.set_yticks(range(len(ops)), ops)
    shares.legend(frameon=False)
    speedups.set(xlabel=SPEEDUP, xlim=(0, None))
    speedups.axvline(1, color="black", linewidth=0.8)
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    return figure


def plot_widths(record: Record) -> Figure:
    """A panel for each op and pass: the share of the ceiling against the rows' width."""
    tables = [table for table in map(record.find, DEVICE_TIMES) if table]
    ops = dict.fromkeys(op for table in tables for op in table.values("op"))
    panels = {f"{op}, {table.title}": table for op in ops for table in _tables_of(record, op)}
    lines = (len(panels) + 1) // 2
    figure = Figure(figsize=(10, MARGIN_INCHES + 2 * lines), layout="constrained")
    for index, (title, table) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(lines, 2, index, title=title, ylim=(0, 110))
        for dtype in table.values("dtype"):
            rows = [(table, row) for row in table.where(dtype=dtype).rows]
            widths = [row.case["shape"][-1] for _, row in rows]
            shares = _ratios(rows, Table.share_of_ceiling, 100)
            axes.semilogx(widths, shares, ".-", base=2, label=dtype)
        axes.grid()
    figure.axes[0].legend(frameon=False)
    figure.supxlabel("width")
    figure.supylabel(SHARE_OF_CEILING)
    return figure


def _tables_of(record: Record, op: str) -> list[Table]:
    """The op's rows in each table of device times."""
    tables = filter(None, map(record.find, DEVICE_TIMES))
    return [table.where(op=op) for table in tables if op in table.values("op")]


def _ratios(
    rows: list[tuple[Table, Row]], ratio: Callable[[Table, Row], float | None], scale: float
) -> list[float]:
    return [scale * (ratio(table, row) or math.nan) for table, row in rows]
