"""The command line of train.py."""

import argparse
import dataclasses
import math
from pathlib import Path
from typing import Any

import torch

import hotops
from trainer.config import SIZES, Config


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, but got {text}")
    return int(text)


class StoreOnce(argparse.Action):
    """Refuses a second value for an option, where argparse would drop the first."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: Any = None) -> None:
        if vars(self).setdefault("first", value) != value:
            parser.error(f"{option} is given twice")
        setattr(namespace, self.dest, value)


def parse_arguments(
    description: str | None, argv: list[str] | None
) -> tuple[argparse.Namespace, Config]:
    parser = argparse.ArgumentParser(description=description)
    parser.register("action", None, StoreOnce)
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="a text, a corpus or shards (default: Python's manual)")
    add("--format", help="of the corpus, as for `hotops tokenize` (default: by each file's name)")
    add("--field", help="the field or column with the corpus's text (default: text)")
    add("--encoding", help="of the text (default: UTF-8)")
    add(
        "--tokenizer", type=Path, help="a tokenizer.json (default: GPT-2's, or the demo trains one)"
    )
    add("--out", type=Path, help="the run's folder (default: runs/TEXT[-llama][-none]-SIZE-OPS)")
    add("--device", choices=["cpu", "cuda"], help="default: cuda, if it can be used")
    add("--compile", action="store_true", help="compile the model and its loss")
    add("--deterministic", action="store_true", help="use torch's deterministic algorithms")
    add("--stop-at", type=positive_int, metavar="STEP", help="save and stop after this step")
    add("--save-every", type=positive_int, default=500, metavar="STEPS", help="default: 500")
    add("--prompt", help="how the sample starts (default: as the text does)")

    add = parser.add_argument_group(
        "the run (these must not change when it is resumed)"
    ).add_argument
    add("--model", choices=["gpt2", "llama"], help="the architecture (default: gpt2)")
    add("--size", choices=SIZES, default="small", help="the model's sizes, and the defaults below")
    add("--ops", choices=["hotops", "torch"], help="whose modules to use (default: hotops)")
    add(
        "--attention",
        choices=["softmax", "fused"],
        help="scores through the causal softmax of --ops (default), or torch's fused attention",
    )
    add(
        "--ngrams",
        choices=["engram", "input", "none"],
        help="an Engram layer (a new run's default), plain n-gram rows added to the input, or none",
    )
    add("--held-out", type=float, metavar="SHARE", help="of the text, to score on (default: 0)")
    add("--steps", type=positive_int, help="the length of the learning-rate schedule")
    add("--batch-size", type=positive_int, help="sequences a step, over all ranks")
    add("--context", type=positive_int, help="tokens a sequence")
    add("--learning-rate", type=float, help="at its peak")
    add("--dropout", type=float, help="default: 0.1")
    add("--seed", type=int, help="for the weights, batches and dropout (default: 0)")

    arguments = parser.parse_args(argv)
    overrides = {
        field.name: value
        for field in dataclasses.fields(Config)
        if (value := getattr(arguments, field.name, None)) is not None
    }
    config = dataclasses.replace(SIZES[arguments.size], **overrides)
    if not 0 < config.learning_rate < math.inf:
        parser.error(f"--learning-rate must be positive and finite, but is {config.learning_rate}")
    if not 0 <= config.dropout < 1:
        parser.error(f"--dropout must be from 0 to below 1, but is {config.dropout}")
    if not 0 <= config.held_out < 1:
        parser.error(f"--held-out must be from 0 to below 1, but is {config.held_out}")
    if not 0 <= config.seed < 2**64:
        parser.error(f"--seed must be from 0 to below 2**64, but is {config.seed}")
    arguments.is_shards = arguments.text is not None and any(arguments.text.glob("tokens-*.npy"))
    for name in ("encoding", "format", "field"):
        if getattr(arguments, name) is not None and (arguments.is_shards or not arguments.text):
            parser.error(f"--{name} needs a text file")
    if arguments.is_shards and arguments.tokenizer:
        parser.error("--tokenizer doesn't apply to shards, which hold their own")
    if (arguments.stop_at or 0) > config.steps:
        parser.error(f"--stop-at {arguments.stop_at} is past the last of --steps {config.steps}")

    has_cuda = torch.cuda.is_available() and hotops.build_info()["cuda"] is not None
    if arguments.device == "cuda" and not has_cuda:
        parser.error("--device cuda needs a GPU and a CUDA build: see `python -m hotops info`")
    arguments.device = arguments.device or ("cuda" if has_cuda else "cpu")
    text_name = arguments.text.name.partition(".")[0] if arguments.text else "demo"
    run_name = text_name if config.model == "gpt2" else f"{text_name}-{config.model}"
    if arguments.ngrams == "none":
        run_name += "-none"
    arguments.out = arguments.out or Path("runs", f"{run_name}-{arguments.size}-{config.ops}")
    return arguments, config
