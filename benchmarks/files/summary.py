"""The metrics of bench_files.py, and their summary for the manual."""

from common.records import CEILING, OURS, Metric, Record
from common.tables import format_result, markdown

CPU_TIME = Metric("CPU time", "ms")
PEAK_MEMORY = Metric("peak memory", "MiB")
SCALES = 1, 10
RATE = Metric("text tokenized", "MB/s")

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


def corpus_summary(record: Record) -> list[str]:
    table = record[RATE]
    rows = [
        [
            str(row.case["corpus"]),
            format_result(row.results[OURS]),
            f"{table.share_of_ceiling(row):.0%}",
            *(format_result(row.results[x]) if x in row.results else "" for x in table.peers),
        ]
        for row in table.rows
    ]
    first = table.rows[0]
    share = f"share of the engine's {format_result(first.results[CEILING])}"
    peers = (f"`{name}.map`" for name in table.peers)
    return [markdown([f"MB/s of text, {first.case['threads']} threads", OURS, share, *peers], rows)]
