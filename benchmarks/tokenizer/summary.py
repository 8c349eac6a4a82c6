"""The metrics of the tokenizer benchmarks, and their summaries and plot for the manual."""

import dataclasses

from matplotlib.figure import Figure

from common.plots import dot_chart
from common.records import OURS, Metric, Record
from common.tables import markdown

# bench_tokenizer.py
FASTEST_CALL = Metric("fastest call", "MB/s")
LISTS = Metric("lists of ids", "MB/s")
SCALING = Metric("scaling", "MB/s")
CACHE = Metric("one document per call", "MB/s")
LOADING_TIME = Metric("loading time", "ms")
LOADING_MEMORY = Metric("loading memory", "MiB")

# bench_tokenizer_gpu.py
ON_GPU = Metric("text that is on the GPU", "GB/s")
FROM_HOST = Metric("text in host memory", "GB/s")
WORD_SHARES = Metric("what the text holds", "%")
CPU_ENGINE = "hotops-cpu"
TOKTIER = "toktier"

# bench_bpe_training.py
TRAINING_TIME = Metric("training time", "s")

# The tokenizer and the corpus of each line of the manual's table.
SUMMARY_LINES = [
    ("gpt2", "English"),
    ("llama-3.1", "English"),
    ("llama-3.1", "code"),
    ("llama-3.1", "multilingual"),
    ("gemma-3", "English"),
    ("bert-base-uncased", "English"),
    ("t5-small", "English"),
]


def encoding_summary(record: Record) -> list[str]:
    table = record[FASTEST_CALL].where(cache="cold")
    lines = {
        f"{model}, {corpus}": table.row(model=model, corpus=corpus, threads=1)
        for model, corpus in SUMMARY_LINES
    }
    threads = max(table.values("threads"))
    lines[f"gpt2, English, {threads} threads"] = table.row(
        model="gpt2", corpus="English", threads=threads
    )
    rows = ([label, *map(row.numbers.get, table.contenders)] for label, row in lines.items())
    return [markdown([f"{table.unit}, cold cache, one thread", *table.contenders], rows)]


def gpu_summary(record: Record) -> list[str]:
    head = ["GB/s, 200 MB", "on the GPU, cold cache", "warm cache", "no cache", "TokTier"]
    head += [
        "from the host",
        f"CPU, {record.machine['cpu_count']} threads",
        "TokTier, from the host",
    ]
    rows = []
    for row in record[FROM_HOST].where(cache="warm").rows:
        model, corpus = row.case["model"], row.case["corpus"]
        on_gpu = record[ON_GPU].where(model=model, corpus=corpus)
        rows.append(
            [
                f"{model}, {corpus}",
                *(on_gpu.row(cache=cache).numbers[OURS] for cache in ("cold", "warm", "off")),
                on_gpu.row().numbers.get(TOKTIER),
                *map(row.numbers.get, [OURS, CPU_ENGINE, TOKTIER]),
            ]
        )
    shares = record[WORD_SHARES].where(model="llama-3.1")
    words = (
        [f"{row.case['corpus']}, {row.case['MB']} MB", *row.numbers.values()] for row in shares.rows
    )
    return [markdown(head, rows), markdown(["%, with Llama 3", *shares.contenders], words)]


def training_summary(record: Record) -> list[str]:
    table = record[TRAINING_TIME].where(threads=1)
    rows = (
        [
            f"{row.case['corpus']}, {row.case['megabytes']} MB",
            *map(row.results.get, table.contenders),
        ]
        for row in table.rows
    )
    title = f"seconds for {table.row().case['vocab_size']:,} tokens, one thread"
    return [markdown([title, *table.contenders], rows)]


def gpu_plot(record: Record) -> Figure:
    return dot_chart(dataclasses.replace(record, tables=[record[ON_GPU], record[FROM_HOST]]))


def plot(record: Record) -> Figure:
    """The rates with a cold cache, and the cost of loading."""
    tables = [
        dataclasses.replace(table.where(cache="cold"), title=f"{table.title}, cold cache")
        if "cache" in table.columns
        else table
        for table in record.tables
    ]
    return dot_chart(dataclasses.replace(record, tables=tables))
