"""python -m hotops tokenize: corpus files in, token shards out."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import torch

from hotops._cli.common import (
    add_reading_arguments,
    exiting_cleanly,
    reading_options,
    refuse_repeats,
)
from hotops._torchrun import torchrun_group
from hotops.data._folder import EXPORTS
from hotops.data._formats import warn
from hotops.data._tokenize import Options, tokenize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    refuse_repeats(parser)
    add = parser.add_argument
    add("files", nargs="+", type=Path, help="files, or folders of them, read in order")
    add("--tokenizer", required=True, help="a tokenizer.json, a model's folder or its Hub name")
    add("--out", type=Path, required=True, help="a new or empty folder for the shards")
    add_reading_arguments(parser)
    add("--end-token", metavar="TOKEN", help="a token to put after each document (none)")
    special = parser.add_mutually_exclusive_group()
    special.add_argument(
        "--add-special-tokens",
        action="store_true",
        default=True,
        help="put the tokenizer's own tokens, such as <s>, around each document (the default)",
    )
    special.add_argument(
        "--no-add-special-tokens",
        action="store_false",
        dest="add_special_tokens",
        help="leave them out",
    )
    add(
        "--split-special-tokens",
        action="store_true",
        help="read special tokens in the text as plain text",
    )
    add(
        "--shard-tokens",
        type=int,
        default=100_000_000,
        metavar="COUNT",
        help="end a shard with the document that brings it to this size (100000000)",
    )
    add(
        "--export",
        action="append",
        default=[],
        choices=EXPORTS,
        help="also write Megatron's .bin and .idx, or nanoGPT's train.bin",
    )
    add("--resume", action="store_true", help="continue the stopped run in --out, if there is one")
    add("--threads", type=int, help="how many threads read and encode (as many as torch uses)")
    add("--device", default="cpu", help="where to encode: cpu, cuda or cuda:N (cpu)")
    add("-q", "--quiet", action="store_true", help="show no progress")


def run(arguments: argparse.Namespace) -> None:
    values: dict[str, Any] = vars(arguments) | {"reading": reading_options(arguments)}
    options = Options(**{field.name: values[field.name] for field in dataclasses.fields(Options)})
    gpu_each = options.device == "cuda" and torch.cuda.device_count() > 0
    with exiting_cleanly("tokenize"), torchrun_group(on_gpu=gpu_each) as group:
        manifest = tokenize(options, group)
    if manifest is None:
        return
    for source in manifest["sources"]:
        if source["documents"] == 0:
            warn(f"{source['path']} holds no document")
    skipped = sum(source.get("skipped", 0) for source in manifest["sources"])
    print(
        f"{options.out}: documents {manifest['documents']:,}, tokens {manifest['tokens']:,}, "
        f"shards {len(manifest['shards']):,}, dtype {manifest['dtype']}"
        + f", bad records skipped {skipped:,}"
        * arguments.skip_bad_records
    )
