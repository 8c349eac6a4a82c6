"""The metrics of bench_gemm.py and bench_moe.py, and their summaries for the manual."""

from common.records import Metric, Record
from common.tables import markdown

GEMM_RATE = Metric("matmul throughput", "TFLOP/s")

TIME = Metric("forward and backward", "ms")
RATE = Metric("matmul throughput, routing included", "TFLOP/s")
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
    tables = []
    for metric, title in (RATE, RATE.unit), (SAVED, f"{SAVED.unit} saved for the backward pass"):
        table = record[metric]
        rows = ([row.case["model"], *map(row.results.get, table.contenders)] for row in table.rows)
        tables.append(markdown([title, *table.contenders], rows))
    return tables
