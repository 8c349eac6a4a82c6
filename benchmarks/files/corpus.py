"""Times `python -m hotops tokenize` on a corpus in each format, beside the engine alone."""

import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from common.options import data_folder
from common.records import CEILING, OURS, Failure, Results
from common.report import Measurement
from common.text import read_text
from files.cases import run_command
from files.summary import RATE
from hotops import Tokenizer

PEER = "datasets"
FILES = 16
DOCUMENT_CHARACTERS = 3000
# As in FineWeb's files.
ROW_GROUP_ROWS = 1000
# Small enough that the engine reuses the memory of its last result.
ENGINE_BATCH = 10_000
# The peer is many times slower, so it gets a corpus that is this many times smaller.
PEER_DIVISOR = 48
END = "<|endoftext|>"

# Each corpus's suffix, and whether its files are joined into one.
CORPORA = {
    "JSON Lines, one file": (".jsonl", True),
    "JSON Lines, 16 files": (".jsonl", False),
    "Parquet, 16 files": (".parquet", False),
    "gzip, 16 files": (".jsonl.gz", False),
    "Zstandard, 16 files": (".jsonl.zst", False),
}
PEER_CORPUS = "JSON Lines, 16 files"


def documents(count: int) -> list[str]:
    text = read_text(data_folder() / "text/english.txt.xz")
    starts = np.random.default_rng(0).integers(len(text) - DOCUMENT_CHARACTERS, size=count)
    return [text[start : start + DOCUMENT_CHARACTERS] for start in starts.tolist()]


def write_corpus(folder: Path, name: str, texts: list[str]) -> Path:
    """The corpus holds the texts FILES times."""
    suffix, is_joined = CORPORA[name]
    folder.mkdir()
    first = folder / f"00{suffix}"
    records = [
        {"id": number, "url": f"https://example.org/{number}", "text": text}
        for number, text in enumerate(texts)
    ]
    if suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(records), first, row_group_size=ROW_GROUP_ROWS)
    else:
        content = "".join(json.dumps(record) + "\n" for record in records).encode()
        with first.open("wb") as file:
            file.writelines([content] * FILES if is_joined else _compressed(content, suffix))
    with first.open("rb") as written:
        os.fsync(written.fileno())  # Or the timed runs would share the disk with this file.
    for number in range(1, 1 if is_joined else FILES):
        os.link(first, folder / f"{number:02}{suffix}")
    return folder


def _compressed(content: bytes, suffix: str) -> list[bytes]:
    """In several streams, which threads can write."""
    if suffix == ".jsonl":
        return [content]
    codec, level = ("gzip", 6) if suffix.endswith(".gz") else ("zstd", 3)
    pieces = (content[start : start + (4 << 20)] for start in range(0, len(content), 4 << 20))
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda x: pa.Codec(codec, level).compress(x, asbytes=True), pieces))


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def engine_seconds(tokenizer_file: Path, texts: list[str], threads: int) -> float:
    tokenizer, corpus = Tokenizer.from_file(tokenizer_file), [x.encode() for x in texts] * FILES

    def encode() -> None:
        for start in range(0, len(corpus), ENGINE_BATCH):
            tokenizer.encode_packed(corpus[start : start + ENGINE_BATCH], num_threads=threads)

    return seconds(encode)


def command_seconds(corpus: Path, tokenizer_file: Path, threads: int, count: int) -> float:
    with tempfile.TemporaryDirectory(dir=tokenizer_file.parent) as out:
        options = "--tokenizer", tokenizer_file, "--end-token", END, "--threads", threads
        taken = seconds(lambda: run_command("tokenize", corpus, *options, "--out", out))
        if (stored := json.loads(Path(out, "manifest.json").read_bytes())["documents"]) != count:
            raise RuntimeError(f"{corpus}: expected {count} documents, but {stored} are stored")
    return taken


def peer_seconds(corpus: Path, tokenizer_file: Path, threads: int) -> float:
    """Loads the files and maps a `tokenizers` tokenizer over them, with a process a core."""
    import datasets
    import tokenizers

    datasets.disable_progress_bars()
    tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer_file))
    end = tokenizer.token_to_id(END)
    files = sorted(map(str, corpus.iterdir()))

    def encode(batch: Any) -> dict[str, list[list[int]]]:
        return {"ids": [[*x.ids, end] for x in tokenizer.encode_batch_fast(batch["text"])]}

    def run() -> None:
        table = datasets.Dataset.from_json(files, cache_dir=str(corpus / "cache"))
        table.map(encode, batched=True, remove_columns=table.column_names, num_proc=threads)

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return seconds(run)


def measure(
    scratch: Path, megabytes: float, threads: int, rounds: int, with_peer: bool
) -> Iterator[Measurement]:
    texts = documents(max(PEER_DIVISOR, int(megabytes * 1e6 / FILES / DOCUMENT_CHARACTERS)))
    tokenizer_file, one_line = scratch / "tokenizer.json", scratch / "line.txt"
    tokenizer_file.write_text(read_text(data_folder() / "tokenizers/gpt2.json.xz"), "utf-8")
    one_line.write_text("Start-up")

    def rate(texts: list[str], taken: float) -> float:
        return FILES * sum(len(text.encode()) for text in texts) / 1e6 / taken

    # Subtracting the quickest start-up gives the lowest rate.
    start_up = min(command_seconds(one_line, tokenizer_file, threads, 1) for _ in range(2))
    count = FILES * len(texts)
    engine = [engine_seconds(tokenizer_file, texts, threads) for _ in range(rounds)]
    for name in CORPORA:
        corpus = write_corpus(scratch / "corpus", name, texts)
        times = [command_seconds(corpus, tokenizer_file, threads, count) for _ in range(rounds)]
        shutil.rmtree(corpus)
        results: Results = {OURS: rate(texts, max(statistics.median(times) - start_up, 1e-3))}
        if with_peer and name == PEER_CORPUS:
            few = texts[::PEER_DIVISOR]
            try:
                corpus = write_corpus(corpus, name, few)
                results[PEER] = rate(few, peer_seconds(corpus, tokenizer_file, threads))
            except ImportError as error:
                results[PEER] = Failure.of(error)
            shutil.rmtree(corpus)
        results[CEILING] = rate(texts, statistics.median(engine))
        yield Measurement(RATE, {"corpus": name, "threads": threads}, results)
