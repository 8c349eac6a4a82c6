"""The metrics of bench_files.py, and their summary for the manual."""

from common.records import OURS, Metric, Record
from common.tables import format_result, markdown

CPU_TIME = Metric("CPU time", "ms")
PEAK_MEMORY = Metric("peak memory", "MiB")
SCALES = 1, 10

SUMMARY_FILES = (
    "large-tokenizer.json",
    "large-ranks.tiktoken",
    "large-documents.jsonl",
    "large-documents.parquet",
    "vectors.npy",
    "pq.safetensors",
    "model.safetensors",
)


def summary(record: Record) -> list[str]:
    tables = record[CPU_TIME], record[PEAK_MEMORY]
    rows = []
    for file in SUMMARY_FILES:
        size = tables[0].row(file=file).case["base_megabytes"]
        costs = (
            " / ".join(format_result(table.row(file=file, scale=x).results[OURS]) for x in SCALES)
            for table in tables
        )
        rows.append([f"{file.removeprefix('large-')}, {size:g} MB", *costs])
    head = (f"{table.title}, {table.unit}" for table in tables)
    return [markdown(["file / ten times its content", *head], rows)]
