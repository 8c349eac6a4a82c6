"""The README's table of speeds, which publish.py fills from the records."""

from collections.abc import Iterator, Mapping

from common.records import OURS, Record
from common.tables import format_result, markdown
from ngram.summary import ENGRAM_TIME, HASH_WALL_TIME
from nn.summary import BACKWARD, FORWARD, bfloat16_ranges
from pq.summary import PIPELINE, chelombus_hours
from tokenizer.summary import CPU_ENGINE, FASTEST_CALL, FROM_HOST, ON_GPU, TOKTIER
from training.summary import (
    EAGER,
    LIGER,
    LIGER_VARLEN,
    OURS_WITH_ADAMW,
    OURS_WITH_FP8,
    PEAK_MEMORY,
    STEP_TIME,
)

STEPS = {
    "dense": "A [training step](docs/benchmarks.md#a-whole-training-step) of Llama 1B, "
    "with `patch` and hotops's AdamW ({device})",
    "padded": "The same on a padded batch",
    "packed": "The same on a packed batch",
    "lora": "The same with LoRA",
    "moe": "The same for four layers of Qwen3's [mixture of experts](docs/moe.md)",
}


def headlines(records: Mapping[str, Record]) -> str:
    rows = [
        *(_step(records["step"], workload) for workload in STEPS),
        *_fp8(records["step"]),
        _ops(records["nn"]),
        _engram(records["engram"]),
        _hash(records["ngram"]),
        _tokenizer(records["tokenizer"]),
        _gpu_tokenizer(records["tokenizer_gpu"]),
        _clustering(records["pq"]),
    ]
    return markdown(["task", OURS, "others"], rows, labels=3)


def _step(record: Record, workload: str) -> list[str]:
    ms, gib = (record[metric].row(workload=workload).numbers for metric in (STEP_TIME, PEAK_MEMORY))

    def cost(contender: str) -> str:
        return f"{ms[contender]:.0f} ms, {gib[contender]:.1f} GiB"

    def variant(contender: str, remark: str) -> str:
        return f" ({ms[contender]:.0f} ms {remark})" if contender in ms else ""

    others = [f"Liger: {cost(LIGER)}{variant(LIGER_VARLEN, 'with flash attention')}"]
    if EAGER in ms:
        others.append(f"PyTorch: {cost(EAGER)}")
    if "compile" in ms:
        tuned = variant("compile-tuned", "if tuned by hand")
        others.append(f"`torch.compile`: {cost('compile')}{tuned}")
    return [STEPS[workload].format(device=record.device), cost(OURS_WITH_ADAMW), ". ".join(others)]


def _fp8(record: Record) -> Iterator[list[str]]:
    """A row if the run had the contenders in FP8, which are optional."""
    ms, gib = (record[metric].row(workload="dense").numbers for metric in (STEP_TIME, PEAK_MEMORY))
    if ms.keys() >= {OURS_WITH_FP8, "torchao"}:
        ours, theirs = (f"{ms[x]:.0f} ms, {gib[x]:.1f} GiB" for x in (OURS_WITH_FP8, "torchao"))
        yield ["The first step [in FP8](docs/fp8.md)", ours, f"torchao, compiled: {theirs}"]


def _ops(record: Record) -> list[str]:
    shares, speedups = bfloat16_ranges([record[FORWARD], record[BACKWARD]])
    return [
        "[Norms, softmax, dropout, activations and RoPE](docs/benchmarks.md#the-ops), "
        "forward and backward, at usual widths",
        f"{shares}% of the memory bandwidth that a copy reaches",
        f"the fastest of PyTorch, `torch.compile` and Liger takes {speedups} times as long",
    ]


def _engram(record: Record) -> list[str]:
    ms = record[ENGRAM_TIME].row(part="whole step").numbers
    return [
        "A training step of one Engram layer (DeepSeek's lookup table of n-gram embeddings), "
        "on 32,768 tokens",
        f"{ms[OURS]:.1f} ms",
        f"`torch.compile`: {ms['compile']:.1f} ms ({ms['compile-shifts']:.1f} ms if tuned by hand)",
    ]


def _hash(record: Record) -> list[str]:
    us = record[HASH_WALL_TIME].row(shape=[4, 2048]).numbers
    return [
        "Hashing the n-grams of 4 × 2048 tokens",
        f"{format_result(us[OURS])} µs",
        f"`torch.compile`: {format_result(us['compile'])} µs",
    ]


def _tokenizer(record: Record) -> list[str]:
    case = {"model": "llama-3.1", "corpus": "English", "cache": "cold", "threads": 1}
    rates, versions = record[FASTEST_CALL].row(**case).numbers, record.machine["packages"]
    return [
        "Tokenizing English for Llama 3, on one CPU thread",
        f"{rates[OURS]:.0f} MB/s",
        f"gigatoken: {rates['gigatoken']:.0f} MB/s. "
        f"`tokenizers` {versions['tokenizers-1']}: {rates['tokenizers-1']:.0f} MB/s; "
        f"{versions['tokenizers']}: {rates['tokenizers']:.1f} MB/s",
    ]


def _gpu_tokenizer(record: Record) -> list[str]:
    case = {"model": "llama-3.1", "corpus": "code", "cache": "cold"}
    on_gpu, from_host = (record[metric].row(**case).numbers for metric in (ON_GPU, FROM_HOST))
    return [
        f"Tokenizing code for Llama 3, [on a GPU](docs/tokenizer-gpu.md) ({record.device})",
        f"{on_gpu[OURS]:.0f} GB/s ({from_host[OURS]:.0f} from host memory)",
        f"TokTier: {on_gpu[TOKTIER]:.1f} GB/s. "
        f"hotops on {record.machine['cpu_count']} CPU threads: {from_host[CPU_ENGINE]:.1f} GB/s",
    ]


def _clustering(record: Record) -> list[str]:
    table = record[PIPELINE].where(rows=10**9, budget_gib=None)
    centres = table.row(stage="cluster").case["centres"]
    return [
        f"Clustering a billion vectors of 42 values into {centres:,} clusters",
        f"{table.row(stage='total').numbers[OURS]:.0f} s",
        "chelombus (a GPU library for clustering molecules by the same method): "
        f"{chelombus_hours(record):.1f} hours, extrapolated",
    ]
