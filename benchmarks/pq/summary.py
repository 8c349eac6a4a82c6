"""Condenses bench_pq.py's tables. A case is a description, and then its sizes after commas."""

from common.tables import LEAD, OURS, Row, Table, format_result, markdown

# A count of rows follows these two in their tables' titles, after " on ".
PIPELINE = "Whole pipeline"
SELECTION = "k-selection"
PEAK_MEMORY = "Peak GPU memory"
DISTINCT = "Distinct codes"
ASSIGN = "Assign on the device"
ONE_CORE = "Assign on one CPU core"
ENCODE_DEVICE = "Encode on the device"
ENCODE_HOST = "Encode from the host"
TRAIN = "Train the encoder from the host"
ERROR = "Held-out error"


def parts(tables: list[Table]) -> dict[str, str]:
    """The Markdown of each part that was run."""
    layouts = {
        "billion": (PIPELINE, _pipeline),
        "assign": (ASSIGN, _assignment),
        "one_core": (ONE_CORE, lambda table, _: table.as_markdown()),
        "select_k": (SELECTION, _selection),
        "encode": (ENCODE_HOST, _encoding),
        "train": (TRAIN, _training),
    }
    return {
        part: layout(table, tables)
        for part, (title, layout) in layouts.items()
        for table in tables
        if table.title.startswith(title)
    }


def timings(tables: list[Table]) -> list[Table]:
    """The tables to plot. The assignment's sizes would make its labels too long."""
    return [
        Table(table.title, table.unit, [Row(_sized(row, 2)[0], row.results) for row in table.rows])
        if table.title == ASSIGN
        else table
        for table in tables
        if table.title not in (DISTINCT, ERROR, PEAK_MEMORY)
    ]


def _pipeline(table: Table, tables: list[Table]) -> str:
    cells: dict[str, dict[str, str]] = {}
    budgets = dict.fromkeys(row.case.partition(": ")[0] for row in table.rows)
    for source in table, *(other for other in tables if other.title == PEAK_MEMORY):
        for row in source.rows:
            budget, _, stage = row.case.partition(": ")
            label = stage if source is table else f"peak GPU memory, {stage}"
            cells.setdefault(label, {})[budget] = f"{row.numbers[OURS]:.1f} {source.unit}"
    head = [table.title + _distinct(tables, PIPELINE), *budgets]
    body = ([label, *(line.get(name, "-") for name in budgets)] for label, line in cells.items())
    return markdown([head, *body])


def _assignment(table: Table, tables: list[Table]) -> str:
    lines = [[f"{table.title}, {table.unit}", "codes", "centres", *table.contenders, LEAD]]
    for row in table.rows:
        case, *sizes = _sized(row, 2)
        rates = (_cell(row, name) for name in table.contenders)
        lines.append([case + _distinct(tables, case), *sizes, *rates, _lead(table, row)])
    return markdown(lines)


def _selection(table: Table, tables: list[Table]) -> str:
    head = [table.title + _distinct(tables, SELECTION)]
    head += (row.case.partition(", ")[0] for row in table.rows)
    iterations = (row.case.split()[-2] for row in table.rows)
    seconds = (_cell(row, OURS) for row in table.rows)
    return markdown([head, ["iterations", *iterations], ["seconds", *seconds]])


def _encoding(table: Table, tables: list[Table]) -> str:
    head = ["rows", "on the device", "from the host", "peer", "its rate from the host", LEAD]
    lines = [[f"Encode, {table.unit}", *head]]
    for row, on_device in zip(table.rows, _rows(tables, ENCODE_DEVICE, table), strict=True):
        peer = _peer(table, row)
        ours = _cell(on_device, OURS), _cell(row, OURS)
        lines.append([*_sized(row, 1), *ours, peer, _cell(row, peer), _lead(table, row)])
    return markdown(lines)


def _training(table: Table, tables: list[Table]) -> str:
    lines = [[table.title, "rows", "seconds", "error", "peer", "its seconds", "its error", LEAD]]
    for row, errors in zip(table.rows, _rows(tables, ERROR, table), strict=True):
        peer = _peer(table, row)
        ours, theirs = ([_cell(row, name), _cell(errors, name)] for name in (OURS, peer))
        lines.append([*_sized(row, 1), *ours, peer, *theirs, _lead(table, row)])
    return markdown(lines)


def _rows(tables: list[Table], title: str, like: Table) -> list[Row]:
    """That table's row for each case of `like`; an empty one if the run ended before it."""
    rows = [row for table in tables if table.title == title for row in table.rows]
    return [*rows, *(Row(row.case, {}) for row in like.rows[len(rows) :])][: len(like.rows)]


def _distinct(tables: list[Table], case: str) -> str:
    shares = (
        f", {row.numbers[OURS]:.3g}% distinct"
        for table in tables
        for row in table.rows
        if table.title == DISTINCT and row.case.rpartition(", ")[0] == case
    )
    return next(shares, "")


def _sized(row: Row, count: int) -> list[str]:
    """The description, and its last `count` sizes without their nouns."""
    case, *sizes = row.case.rsplit(", ", count)
    return [case, *(size.split()[0] for size in sizes)]


def _peer(table: Table, row: Row) -> str:
    return next((name for name in row.results if name in table.peers), "-")


def _cell(row: Row, name: str) -> str:
    return format_result(row.results.get(name, "-"))


def _lead(table: Table, row: Row) -> str:
    return format_result(table.advantage(row, table.peers) or "-")
