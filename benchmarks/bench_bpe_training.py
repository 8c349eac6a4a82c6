"""Times Tokenizer.train beside Hugging Face's BpeTrainer, and checks that both learn the same.

The text comes from the folder that HOTOPS_TEST_DATA names.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers
import torch
from tokenizers import models, pre_tokenizers, trainers

import hotops
from common.options import argument_parser, chosen_peers, data_folder
from common.records import OURS
from common.report import Report
from common.text import read_text
from tokenizer.summary import TRAINING_TIME

DOCUMENT_CHARACTERS = 10_000
TINY_DOCUMENTS = 5
PEER = "tokenizers"


def read_documents(path: Path) -> list[str]:
    text = read_text(path)
    starts = range(0, len(text), DOCUMENT_CHARACTERS)
    return [text[start : start + DOCUMENT_CHARACTERS] for start in starts]


def train_ours(documents: list[str], vocab_size: int, threads: int) -> hotops.Tokenizer:
    return hotops.Tokenizer.train(documents, vocab_size, num_threads=threads)


def train_peer(documents: list[str], vocab_size: int, threads: int) -> tokenizers.Tokenizer:
    os.environ["TOKENIZERS_PARALLELISM"] = str(threads > 1).lower()
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(documents, trainer)
    return tokenizer


def measure(train: Callable[..., Any], rounds: int, *arguments: object) -> tuple[float, object]:
    """The median seconds from texts to a usable tokenizer, and the model that it saves."""
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        tokenizer = train(*arguments)
        seconds.append(time.perf_counter() - start)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tokenizer.json")
        tokenizer.save(str(path))
        return statistics.median(seconds), json.loads(path.read_bytes())["model"]


def compare(report: Report, name: str, threads: int, arguments: argparse.Namespace) -> None:
    documents = read_documents(data_folder() / f"text/{name.lower()}.txt.xz")
    if arguments.tiny:
        documents = documents[:TINY_DOCUMENTS]
    job = documents, arguments.vocab_size, threads
    seconds = {}
    seconds[OURS], our_model = measure(train_ours, arguments.rounds, *job)
    if chosen_peers(arguments, [PEER]):
        seconds[PEER], model = measure(train_peer, arguments.peer_rounds or arguments.rounds, *job)
        if model != our_model:
            raise AssertionError("hotops and tokenizers learned different models")
    case = {
        "corpus": name,
        "megabytes": round(sum(len(document.encode()) for document in documents) / 1e6),
        "vocab_size": arguments.vocab_size,
        "threads": threads,
    }
    report.add(TRAINING_TIME, case, seconds)


def main() -> None:
    parser = argument_parser(__doc__, [PEER])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--vocab-size", type=int, default=32_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-rounds", type=int, help="by default, as many as --rounds")
    arguments = parser.parse_args()
    os.environ["RAYON_NUM_THREADS"] = str(arguments.threads)

    report = Report("bpe_training", arguments.out, "cpu", [PEER])
    for threads in sorted({1, arguments.threads}):
        for name in ("English", "multilingual"):
            with report.section(f"{name}, threads={threads}"):
                compare(report, name, threads, arguments)
    report.finish()


if __name__ == "__main__":
    main()
