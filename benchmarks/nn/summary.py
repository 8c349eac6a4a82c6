"""Condenses bench_nn.py's many tables, whose titles are an op's name and then what was measured."""

from common.tables import CEILING, Row, Table, markdown

# By op and phase, then by dtype, then by width: the row and the table that it is in.
Sweep = dict[str, dict[str, dict[int, tuple[Table, Row]]]]


def by_measure(tables: list[Table]) -> list[Table]:
    """One table for each thing measured, with a row for each op and shape."""
    merged: dict[str, Table] = {}
    for table in tables:
        op, _, measure = table.title.partition(" ")
        rows = merged.setdefault(measure, Table(measure, table.unit)).rows
        rows += (Row(f"{op} {row.case}", row.results) for row in table.rows)
    return list(merged.values())


def by_width(tables: list[Table]) -> Sweep:
    sweep: Sweep = {}
    for table in tables:
        for row in table.rows if CEILING in table.contenders else []:
            shape, _, dtype = row.case.rpartition(", ")
            width = int(shape.rpartition(" ")[2])
            sweep.setdefault(table.title, {}).setdefault(dtype, {})[width] = table, row
    return sweep


def widths_as_markdown(tables: list[Table]) -> str:
    lines = {
        f"{title}, {dtype}": places
        for title, dtypes in by_width(tables).items()
        for dtype, places in dtypes.items()
    }
    widths = list(next(iter(lines.values())))
    head = ["% of ceiling (× best peer)", *map(str, widths)]
    body = ([name, *(_cell(*places[width]) for width in widths)] for name, places in lines.items())
    return markdown([head, *body])


def _cell(table: Table, row: Row) -> str:
    share, lead = table.advantage(row, [CEILING]), table.advantage(row, table.peers)
    if share is None:
        return "-"
    return f"{100 * share:.0f}" + ("" if lead is None else f" ({lead:.2f})")
