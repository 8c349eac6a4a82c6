"""The metrics of bench_pq.py, and their summary and plot for the manual."""

import dataclasses
import math

from matplotlib.figure import Figure

from common.plots import dot_chart
from common.records import OURS, Metric, Record, Row, Table
from common.tables import format_result, markdown

DISTINCT = Metric("distinct codes", "%")
ASSIGN = Metric("assign on the device", "M codes/s")
ASSIGN_ONE_CORE = Metric("assign on one CPU core", "k codes/s")
ENCODE_DEVICE = Metric("encode on the device", "M rows/s")
ENCODE_HOST = Metric("encode from the host", "M rows/s")
TRAIN = Metric("train the encoder from the host", "s")
ERROR = Metric("held-out error", "squared distance")
SELECT_K = Metric("select_k from the host", "s")
PIPELINE = Metric("whole pipeline", "s")
PEAK_MEMORY = Metric("peak GPU memory of the whole pipeline", "GiB")

STAGES = "train", "encode", "cluster", "total"


def summary(record: Record) -> list[str]:
    return [_pipeline(record), _beside_peers(record)]


def chelombus_hours(record: Record) -> float:
    """How long the pipeline's assignment passes would take at chelombus's measured rate."""
    case = record[PIPELINE].row(stage="cluster").case
    codes_per_second = 1e6 * _enamine_assignment(record).numbers["chelombus"]
    return (case["iterations"] + 1) * case["rows"] / codes_per_second / 3600


def plot(record: Record) -> Figure:
    untimed = DISTINCT, ERROR, PEAK_MEMORY
    tables = [table for table in record.tables if (table.title, table.unit) not in untimed]
    return dot_chart(dataclasses.replace(record, tables=tables or record.tables))


def short(count: int) -> str:
    """A count as 950, 32.8k, 10M or 1B."""
    thousands = int(math.log10(count)) // 3
    return f"{count / 1000**thousands:.3g}{('', 'k', 'M', 'B')[thousands]}"


def _pipeline(record: Record) -> str:
    times, peaks = record[PIPELINE], record[PEAK_MEMORY]
    train, cluster = times.row(stage="train").case, times.row(stage="cluster").case
    labels = (
        f"train the encoder on {short(train['training_rows'])} rows",
        "encode",
        f"{cluster['iterations']} iterations with {short(cluster['centres'])} centres, and labels",
        "total",
    )
    budgets = times.values("budget_gib")

    def cells(table: Table, **columns: str) -> list[str]:
        rows = (table.row(budget_gib=budget, **columns) for budget in budgets)
        return [f"{row.numbers[OURS]:.1f} {table.unit}" for row in rows]

    rows = [[label, *cells(times, stage=x)] for label, x in zip(labels, STAGES, strict=True)]
    rows.append(["peak GPU memory", *cells(peaks, memory="allocated")])
    head = (f"{budget} GiB budget" if budget else "default budget" for budget in budgets)
    return markdown([f"{short(cluster['rows'])} MQN rows", *head], rows)


def _beside_peers(record: Record) -> str:
    train, encode = record[TRAIN], record[ENCODE_HOST]
    lines = [
        ("train", train, train.row(data="MQN"), "chelombus"),
        ("train", train, train.row(data="SIFT"), "faiss"),
        ("encode", encode, encode.row(data="MQN"), "chelombus"),
        ("encode", encode, encode.row(data="SIFT"), "faiss"),
        ("assign", record[ASSIGN], _enamine_assignment(record), "chelombus"),
        ("assign on one core", record[ASSIGN_ONE_CORE], record[ASSIGN_ONE_CORE].row(), "chelombus"),
    ]
    rows = []
    for stage, table, row, peer in lines:
        size = row.case.get("centres")
        work = f"{short(size)} centres" if size else f"{short(row.case['rows'])} {row.case['data']}"
        ours, theirs = (format_result(row.results[name]) for name in (OURS, peer))
        label = f"{stage}, {work}{'' if size else ' rows'}"
        rows.append([label, f"{ours} {table.unit}", f"{peer}: {theirs}"])
    return markdown(["", OURS, "peer"], rows)


def _enamine_assignment(record: Record) -> Row:
    return record[ASSIGN].row(data="Enamine with noise", order="distinct, cycled")
