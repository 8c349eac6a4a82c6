"""The metrics of bench_ngram.py and bench_engram.py, and their summaries for the manual."""

from common.records import OURS, Metric, Record
from common.tables import markdown

# bench_ngram.py
HASH_WALL_TIME = Metric("hash, wall time", "µs")
HASH_GPU_TIME = Metric("hash, GPU time", "µs")
HASH_ONE_CORE = Metric("hash on one CPU core", "µs")
DECODING_STEP = Metric("hash and lookup of a decoding step", "µs")
HOST_TABLE = Metric("lookup in a host table; the ceiling is a GPU table", "µs")

# bench_engram.py
ENGRAM_TIME = Metric("time", "ms")
ENGRAM_MEMORY = Metric("memory", "MiB")


def hash_summary(record: Record) -> list[str]:
    contenders = OURS, "eager", "compile"
    lines = {
        "hash 4 × 2048 ids": record[HASH_WALL_TIME].row(shape=[4, 2048]),
        "hash 64 × 8192 ids": record[HASH_WALL_TIME].row(shape=[64, 8192]),
        "hash and look up 8 × 1 ids": record[DECODING_STEP].row(cuda_graph=False),
        "the same in a CUDA graph": record[DECODING_STEP].row(cuda_graph=True),
    }
    rows = ([label, *map(row.results.get, contenders)] for label, row in lines.items())
    return [markdown(["wall time, µs", *contenders], rows)]


def engram_summary(record: Record) -> list[str]:
    times = record[ENGRAM_TIME]
    columns = {
        "step, ms": times.row(part="whole step"),
        "table update, ms": times.row(part="table update"),
        "peak memory, MiB": record[ENGRAM_MEMORY].row(part="peak of a step"),
    }
    rows = ([name, *(x.results.get(name) for x in columns.values())] for name in times.contenders)
    return [markdown(["", *columns], rows)]
