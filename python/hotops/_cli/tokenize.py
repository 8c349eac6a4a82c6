"""python -m hotops tokenize: text, JSON Lines or Parquet files in, token shards out."""

import argparse
from pathlib import Path

from hotops._cli.common import exiting_cleanly
from hotops.data._records import SUFFIXES
from hotops.data._tokenize import tokenize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", type=Path, help="text, JSON Lines or Parquet files, read in order")
    add("--tokenizer", required=True, help="a tokenizer.json, a model's folder or its Hub name")
    add("--out", type=Path, required=True, help="a new or empty folder for the shards")
    add("--format", choices=SUFFIXES, help="of all the files (by each one's name)")
    add("--field", default="text", help="the JSON field or Parquet column with the text (text)")
    add(
        "--documents",
        choices=["file", "paragraph", "line"],
        default="file",
        help="what one document is in a text file; blank lines part paragraphs (file)",
    )
    add("--encoding", help="of text and JSON Lines files (utf-8)")
    add("--end-token", metavar="TOKEN", help="a token to put after each document (none)")
    add(
        "--add-special-tokens",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="put the tokenizer's own tokens, such as <s>, around each document (yes)",
    )
    add("--split-special-tokens", action="store_true", help="read those in the text as plain text")
    add(
        "--shard-tokens",
        type=int,
        default=100_000_000,
        metavar="COUNT",
        help="end a shard with the document that brings it to this size (100000000)",
    )
    add(
        "--max-document-bytes",
        type=int,
        default=256 << 20,
        metavar="BYTES",
        help="refuse a longer document, since each is held in memory whole (256 MiB)",
    )
    add(
        "--resume",
        action="store_true",
        help="continue the stopped run in --out, if any; keep the whole shards if this one stops",
    )
    add("--threads", type=int, help="how many threads encode (as many as torch uses)")
    add("-q", "--quiet", action="store_true", help="show no progress")


def run(options: argparse.Namespace) -> None:
    with exiting_cleanly("tokenize"):
        tokenize(options)
