"""python -m hotops train-tokenizer: a corpus in, a tokenizer.json out."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from hotops._atomic import check_destination, exclusive
from hotops._cli.common import (
    add_reading_arguments,
    exiting_cleanly,
    reading_options,
    refuse_repeats,
)
from hotops.data import read_documents
from hotops.tokenizer import Tokenizer
from hotops.tokenizer._inputs import thread_count
from hotops.tokenizer._tiktoken_pattern import PATTERN_NAMES
from hotops.tokenizer._train import FileTexts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    refuse_repeats(parser)
    add = parser.add_argument
    add("files", nargs="+", type=Path, help="the corpus's files or folders")
    add("--out", type=Path, required=True, help="a new file for the tokenizer.json")
    add(
        "--vocab-size",
        type=int,
        default=32_000,
        metavar="COUNT",
        help="with the special tokens and the 256 bytes (32000)",
    )
    add("--pattern", choices=PATTERN_NAMES, default="gpt2", help="how to split words (gpt2)")
    add(
        "--special-token",
        action="append",
        default=[],
        metavar="TOKEN",
        help="takes the next id from 0; give the option once for each token (none)",
    )
    add("--min-frequency", type=int, default=0, metavar="COUNT", help="of a pair to merge (0)")
    add_reading_arguments(parser)
    add("--threads", type=int, help="how many threads read and count (as many as torch uses)")
    add("-q", "--quiet", action="store_true", help="show no progress")


def run(arguments: argparse.Namespace) -> None:
    out = arguments.out
    with exiting_cleanly("train-tokenizer"), exclusive(check_destination(out)):
        # Shards and models that were made with the old file would be useless without it.
        if out.exists():
            raise FileExistsError(f"{out}: the file exists. Remove it, or pass another --out")
        tokenizer = Tokenizer.train(
            FileTexts.from_iterable(_batches(arguments)),
            arguments.vocab_size,
            pattern=arguments.pattern,
            special_tokens=arguments.special_token,
            min_frequency=arguments.min_frequency,
            num_threads=thread_count(arguments.threads, "--threads"),
            verbose=not arguments.quiet,
        )
        tokenizer.save(out)
    is_short = tokenizer.vocab_size < arguments.vocab_size
    print(f"{out}: tokens {tokenizer.vocab_size:,}" + ", as the text has no more pairs" * is_short)


def _batches(arguments: argparse.Namespace) -> Iterator[list[str]]:
    has_text = False
    options = reading_options(arguments) | {"num_threads": arguments.threads}
    for batch in read_documents(arguments.files, **options):
        has_text = has_text or any(batch)
        yield batch
    if not has_text:
        raise ValueError("the files hold no text")
