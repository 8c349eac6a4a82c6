"""Formats results as Markdown tables, which also read well in a terminal."""

from collections.abc import Iterable, Sequence

from tabulate import tabulate

from common.records import Columns, Failure, Table

SPEEDUP = "× best peer"
SHARE_OF_CEILING = "% of ceiling"


def markdown(head: Sequence[str], rows: Iterable[Sequence[object]], *, labels: int = 1) -> str:
    """The first `labels` columns are aligned left, and the others right."""
    cells = [[*map(format_column, row[:labels]), *map(_cell, row[labels:])] for row in rows]
    alignment = ["left"] * labels + ["right"] * (len(head) - labels)
    return tabulate(cells, head, "pipe", colalign=alignment, disable_numparse=True)


def full_table(table: Table) -> str:
    """Every row and contender, and hotops compared with the ceiling and the best peer."""
    comparisons = {
        SHARE_OF_CEILING: [format_share(table.share_of_ceiling(row)) for row in table.rows],
        SPEEDUP: [table.speedup(row) for row in table.rows],
    }
    comparisons = {heading: cells for heading, cells in comparisons.items() if any(cells)}
    columns, contenders = table.columns, table.contenders
    rows = (
        [*map(row.case.get, columns), *map(row.results.get, contenders), *compared]
        for row, *compared in zip(table.rows, *comparisons.values(), strict=True)
    )
    return markdown([*columns, *contenders, *comparisons], rows, labels=len(columns))


def heading(table: Table) -> str:
    return f"{table.title} ({table.unit})"


def describe(case: Columns) -> str:
    """A case on one line. Only numbers and flags are given with their column's name."""
    return ", ".join(
        format_column(value) if isinstance(value, str | list) else f"{name}={format_column(value)}"
        for name, value in case.items()
        if value is not None
    )


def format_column(value: object) -> str:
    if isinstance(value, list):
        return " × ".join(map(str, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value is None else str(value)


def format_result(result: float | Failure) -> str:
    """At least three significant digits."""
    if isinstance(result, Failure):
        return result.kind
    return format(result, ".0f" if result >= 100 else ".1f" if result >= 10 else "#.3g")


def format_share(share: float | None) -> str | None:
    return None if share is None else f"{100 * share:.0f}"


def _cell(value: object) -> str:
    return format_result(value) if isinstance(value, float | Failure) else format_column(value)
