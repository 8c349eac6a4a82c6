"""Condenses bench_tokenizer.py's tables, whose cases are a model, a text, and cold or warm."""

from common.tables import LEAD, OURS, Row, Table, markdown, variant

MODELS = {
    "gpt2": "GPT-2",
    "gpt-oss": "gpt-oss",
    "deepseek-v3": "DeepSeek-V3",
    "llama-3.1": "Llama 3.1",
    "qwen3": "Qwen3",
    "llama-2": "Llama 2",
    "gemma-3": "Gemma 3",
    "bert-base-uncased": "BERT",
    "t5-small": "T5",
}
STATES = "cold", "warm"

PACKED = "fastest call on one thread"
LISTS = "lists of ids on one thread"
# A thread count follows these two, after a comma.
THREADS = "fastest call"
SCALING = "scaling"
CACHE = "one document a call"
LOADING_TIME = "loading time"
LOADING_MEMORY = "loading memory"

ONE_THREAD = variant("one thread")
# The machine's own scaling: each thread encodes all the documents, with a tokenizer to itself.
SEPARATE = variant("separate threads")

# By its heading: the cells of a column.
Columns = dict[str, list[str]]


def parts(tables: list[Table]) -> dict[str, str]:
    """The Markdown of each part that was run, by its name in --parts."""
    found = {table.title.partition(", ")[0]: table for table in tables}
    layouts = {
        "packed": (_against_peers, [PACKED]),
        "lists": (_against_peers, [LISTS]),
        "threads": (_against_peers, [THREADS]),
        "scaling": (_scaling, [SCALING]),
        "cache": (_against_peers, [CACHE]),
        "loading": (_loading, [LOADING_TIME, LOADING_MEMORY]),
    }
    return {
        part: layout(*(found[title] for title in titles))
        for part, (layout, titles) in layouts.items()
        if all(title in found for title in titles)
    }


def by_state(table: Table) -> list[Table]:
    """The cold table and the warm one, or just one if its rows are neither. Models get names."""
    states: dict[str, Table] = {}
    for row in table.rows:
        model, *details = row.case.split(", ")
        state = details.pop() if details else ""
        case = ", ".join([MODELS.get(model, model), *details])
        states.setdefault(state, Table(table.title, table.unit)).rows.append(Row(case, row.results))
    return list(states.values())


def _against_peers(table: Table) -> str:
    columns = {name.removeprefix(variant("")): _rates(table, name) for name in table.contenders}
    if table.peers:
        columns[LEAD] = _ratios(table, OURS, table.peers)
    return _with_cases(table, columns)


def _scaling(table: Table) -> str:
    columns = {
        "one thread": _rates(table, ONE_THREAD),
        table.title.partition(", ")[2]: _rates(table, OURS),
        "× one thread": _ratios(table, OURS, [ONE_THREAD]),
        "separate": _rates(table, SEPARATE),
        "separate, × one thread": _ratios(table, SEPARATE, [ONE_THREAD]),
    }
    return _with_cases(table, columns)


def _loading(times: Table, peaks: Table) -> str:
    lines = [["loading", *times.contenders]]
    for time, peak in zip(by_state(times)[0].rows, peaks.rows, strict=False):
        cells = (
            f"{time.numbers[name]:.0f} {times.unit}, {peak.numbers[name]:.0f} {peaks.unit}"
            if name in time.numbers
            else "-"
            for name in times.contenders
        )
        lines.append([time.case, *cells])
    return markdown(lines)


def _with_cases(table: Table, columns: Columns) -> str:
    lines = [[table.title, f"{' / '.join(STATES)}, {table.unit}", *columns]]
    previous = None
    for (row, _), *cells in zip(_pairs(table), *columns.values(), strict=True):
        model, _, text = row.case.partition(", ")
        lines.append([model if model != previous else "", text, *cells])
        previous = model
    return markdown(lines, labels=2)


def _pairs(table: Table) -> list[tuple[Row, ...]]:
    # An interrupted run may end on a cold row.
    states = by_state(table)
    return list(zip(states[0].rows, states[1].rows if states[1:] else [], strict=False))


def _rates(table: Table, name: str) -> list[str]:
    return [
        " / ".join(_rate(row.numbers[name]) for row in pair) if name in pair[0].numbers else "-"
        for pair in _pairs(table)
    ]


def _ratios(table: Table, name: str, rivals: list[str]) -> list[str]:
    def ratio(row: Row) -> str:
        value = row.numbers[name] / max(row.numbers.get(rival, 0) for rival in rivals)
        return format(value, ".2f" if value < 2 else ".1f" if value < 20 else ".0f")

    return [" / ".join(map(ratio, pair)) for pair in _pairs(table)]


def _rate(value: float) -> str:
    return format(value, ".0f" if value >= 10 else ".1f")
