"""The metrics of bench_gemm.py and bench_moe.py, and their summaries for the manual."""

from common.records import OURS, Metric, Record, Table
from common.tables import markdown

GEMM_RATE = Metric("matmul throughput", "TFLOP/s")

TIME = Metric("forward and backward", "ms")
RATE = Metric("matmul throughput, routing included", "TFLOP/s")
RATE_ALONE = Metric("matmul throughput, run without a break", "TFLOP/s")
SAVED = Metric("memory saved for the backward pass", "MiB")
PEAK = Metric("peak memory, gradients included", "MiB")


def gemm_summary(record: Record) -> list[str]:
    table = record[GEMM_RATE]
    matmuls = table.values("matmul")
    layers = dict.fromkeys((row.case["model"], row.case["layer"]) for row in table.rows)
    rows = (
        [model, layer, *map(table.speedup, table.where(model=model, layer=layer).rows)]
        for model, layer in layers
    )
    return [markdown(["times as fast as cuBLAS", "layer", *matmuls], rows, labels=2)]


def moe_summary(record: Record) -> list[str]:
    rates, saved = record[RATE], record[SAVED]
    alone = (row.results[OURS] for row in record[RATE_ALONE].rows)
    return [
        markdown(
            [RATE.unit, *rates.contenders, f"{OURS}, run without a break"],
            ([*cells, rate] for cells, rate in zip(_by_model(rates), alone, strict=True)),
        ),
        markdown(
            [f"{SAVED.unit} saved for the backward pass", *saved.contenders], _by_model(saved)
        ),
    ]


def portable_moe_summary(record: Record) -> list[str]:
    table = record[RATE]
    rows = (
        [model, *map(table.speedup, table.where(model=model).rows)]
        for model in table.values("model")
    )
    return [markdown(["times as fast as transformers", *table.values("precision")], rows)]


def _by_model(table: Table) -> list[list[object]]:
    return [[row.case["model"], *map(row.results.get, table.contenders)] for row in table.rows]
