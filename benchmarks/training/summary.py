"""The metrics of the three training benchmarks, and their summaries for the manual."""

import dataclasses
from typing import NamedTuple

from matplotlib.figure import Figure

from common.plots import bar_chart
from common.records import OURS, Metric, Record, Row, Table
from common.tables import describe, heading, markdown

# bench_step.py
STEP_TIME = Metric("step time", "ms")
PEAK_MEMORY = Metric("peak memory", "GiB")
FIRST_LOSS_GAP = Metric("first loss's gap from the reference", "nats")
LAST_LOSS = Metric("last loss", "nats")
GPU_TIME = Metric("GPU time by kind of kernel", "ms")
OURS_WITH_ADAMW, OURS_WITH_FP8 = "hotops-adamw", "hotops-fp8"
EAGER, LIGER, LIGER_VARLEN = "eager", "liger-tuned", "liger-varlen"


# loss_curves.py
class LossMetrics(NamedTuple):
    held_out: Metric
    held_out_gap: Metric
    mean_gap: Metric
    largest_gap: Metric


def _loss_metrics(subject: str, baseline: str) -> LossMetrics:
    return LossMetrics(
        Metric(f"held-out loss {subject}", "nats"),
        Metric(f"held-out loss's gap from {baseline}", "%"),
        Metric(f"mean gap from {baseline}", "nats"),
        Metric(f"largest gap from {baseline}", "nats"),
    )


# By experiment.
LOSS_METRICS = {
    "patch": _loss_metrics("with and without the patch", "the plain loss"),
    "optimizer": _loss_metrics("by optimizer", "the float32 loss"),
    "fp8": _loss_metrics("with and without FP8", "the bfloat16 loss"),
}

# bench_example.py
HELD_OUT_LOSS = Metric("held-out loss", "nats")
THROUGHPUT = Metric("throughput", "tokens/s")


def step_summary(record: Record) -> list[str]:
    times = record[STEP_TIME]
    ours = [name for name in times.contenders if name.startswith(OURS)]
    speedups = ([describe(row.case), *(_over_liger(row, x) for x in ours)] for row in times.rows)
    splits = record[GPU_TIME].where(contender=OURS_WITH_ADAMW)
    split_rows = (
        [row.case["workload"], *(f"{ms:.1f}" for ms in row.numbers.values())] for row in splits.rows
    )
    return [
        _by_case(times),
        markdown([f"times as fast as {LIGER}", *ours], speedups),
        _by_case(record[PEAK_MEMORY]),
        markdown([f"GPU time of {OURS_WITH_ADAMW} (ms)", *splits.contenders], split_rows),
    ]


def families_summary(record: Record) -> list[str]:
    return [_by_case(record[STEP_TIME]), _by_case(record[PEAK_MEMORY])]


def plot_steps(record: Record) -> Figure:
    return bar_chart(dataclasses.replace(record, tables=[record[STEP_TIME], record[PEAK_MEMORY]]))


def loss_summary(record: Record) -> list[str]:
    """The experiments that the record has."""
    patch, optimizer, fp8 = LOSS_METRICS.values()
    tables = map(record.find, (patch.largest_gap, optimizer.held_out_gap, fp8.held_out_gap))
    return [_by_case(table) for table in tables if table]


def _by_case(table: Table) -> str:
    rows = ([describe(row.case), *map(row.results.get, table.contenders)] for row in table.rows)
    return markdown([heading(table), *table.contenders], rows)


def _over_liger(row: Row, contender: str) -> float | None:
    ms = row.numbers
    return ms[LIGER] / ms[contender] if LIGER in ms and contender in ms else None


def example_summary(record: Record) -> list[str]:
    losses, speeds = record[HELD_OUT_LOSS], record[THROUGHPUT]
    last = losses.rows[-1]
    speed_rows = (
        [f"{row.case['attention']} attention", *(round(row.numbers[x]) for x in speeds.contenders)]
        for row in speeds.rows
    )
    return [
        markdown(
            ["held-out loss", *last.results],
            [[f"step {last.case['step']}", *last.results.values()]],
        ),
        markdown([speeds.unit, *speeds.contenders], speed_rows),
    ]
