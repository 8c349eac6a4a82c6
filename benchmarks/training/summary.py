"""The metrics of the three training benchmarks, and their summaries for the manual."""

import dataclasses
from typing import NamedTuple

from matplotlib.figure import Figure

from common.plots import bar_chart
from common.records import Metric, Record
from common.tables import markdown

# bench_step.py
STEP_TIME = Metric("step time", "ms")
PEAK_MEMORY = Metric("peak memory", "GiB")
FIRST_LOSS_GAP = Metric("first loss's gap from the reference", "nats")
LAST_LOSS = Metric("last loss", "nats")
GPU_TIME = Metric("GPU time by kind of kernel", "ms")
OURS_WITH_ADAMW, OURS_WITH_FP8 = "hotops-adamw", "hotops-fp8"
EAGER, LIGER, LIGER_VARLEN = "eager", "liger-tuned", "liger-varlen"
MODEL_NAMES = {"gpt2": "GPT-2", "llama": "Llama"}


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
LARGEST_GAP = Metric("largest gap from the plain loss", "nats")
PLAIN, PATCHED, FLOAT32 = "plain", "patched", "plain in float32"

# bench_example.py
HELD_OUT_LOSS = Metric("held-out loss", "nats")
THROUGHPUT = Metric("throughput", "tokens/s")


def step_summary(record: Record) -> list[str]:
    tables = record[STEP_TIME], record[PEAK_MEMORY]
    columns = {
        f"{name}, {table.unit}": table.row(model=model).results
        for model, name in MODEL_NAMES.items()
        for table in tables
    }
    rows = ([name, *(x[name] for x in columns.values())] for name in tables[0].contenders)
    return [markdown(["", *columns], rows)]


def plot_steps(record: Record) -> Figure:
    return bar_chart(dataclasses.replace(record, tables=[record[STEP_TIME], record[PEAK_MEMORY]]))


def families_summary(record: Record) -> list[str]:
    times, memory = record[STEP_TIME], record[PEAK_MEMORY]
    header = [f"{name}, {table.unit}" for table in (times, memory) for name in table.contenders]
    rows = (
        [row.case["model"], *row.results.values(), *memory.row(**row.case).results.values()]
        for row in times.rows
    )
    return [markdown(["", *header], rows)]


def loss_summary(record: Record) -> list[str]:
    runs = PATCHED, FLOAT32
    rows = (
        [name, *(record[LARGEST_GAP].row(model=model).results[run] for run in runs)]
        for model, name in MODEL_NAMES.items()
    )
    return [markdown(["largest difference, nats", *runs], rows)]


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
