"""Trains GPT-2 or Llama, with an Engram layer, on text or token shards. Run it again to resume."""

import argparse
import contextlib
import dataclasses
import hashlib
import io
import json
import os
import signal
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from tqdm import tqdm

import hotops
from hotops.data import TokenDataset, TokenLoader
from trainer.arguments import parse_arguments
from trainer.config import Config
from trainer.corpus import load_tokenizer, read_text, read_tokenizer, tokenize
from trainer.distributed import (
    Group,
    OtherRankError,
    all_gather,
    check_agreement,
    failing_together,
    process_group,
)
from trainer.models import MODELS
from trainer.run_folder import RunFolder, locked
from trainer.step import Trainer

LOG_LINES = 10
SAMPLE_TOKENS = 60
# Reading the loss waits for the GPU, which then idles until the next step is queued.
STEPS_BETWEEN_READS = {"cpu": 1, "cuda": 10}
# The ranks must agree on these, and on everything in the run's identity.
SHARED_OPTIONS = ("device", "compile", "deterministic", "stop_at", "save_every")


def fingerprint(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def make_deterministic() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    # That mode also fills each new tensor. Skip the fill, as nothing here reads unwritten memory.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """Turns the first Ctrl-C or SIGTERM into an event, so that no step is left half applied."""
    interrupted = threading.Event()

    def defer(number: int, _frame: object) -> None:
        interrupted.set()
        signal.signal(number, handlers[signal.Signals(number)])

    handlers = {number: signal.signal(number, defer) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield interrupted
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def train(trainer: Trainer, folder: RunFolder, arguments: argparse.Namespace) -> bool:
    """Trains to the last step or to --stop-at. Returns False if it was interrupted before that."""
    config = trainer.config
    last_step = arguments.stop_at or config.steps
    log_every = max(1, config.steps // LOG_LINES)
    intervals = (STEPS_BETWEEN_READS[arguments.device], log_every, arguments.save_every, last_step)
    hidden = True if trainer.rank else None  # With None, tqdm shows only on a terminal.
    progress = tqdm(
        total=last_step, initial=trainer.steps_done, unit="step", disable=hidden, leave=False
    )
    rates = []
    with deferred_interrupts() as interrupted, progress:
        stopping = trainer.steps_done >= last_step
        while not stopping:
            steps = min(every - trainer.steps_done % every for every in intervals)
            start = time.perf_counter()
            trainer.advance(steps)
            rates.append(steps * config.batch_size * config.context / (time.perf_counter() - start))

            step = trainer.steps_done
            progress.set_postfix_str(
                f"loss {trainer.losses[-1]:.3f}, {rates[-1]:,.0f} tokens/s", refresh=False
            )
            progress.update(steps)
            if step % log_every == 0 or step == last_step:
                loss = statistics.fmean(trainer.losses[-log_every:])
                rate = statistics.median(rates)
                score = f"   held out {trainer.score_held_out():6.3f}" if config.held_out else ""
                progress.write(f"step {step:>6}   loss {loss:6.3f}{score}   {rate:,.0f} tokens/s")
                sys.stdout.flush()
                rates.clear()
            stopping = step == last_step or any(all_gather(interrupted.is_set(), trainer.group))
            if stopping or step % arguments.save_every == 0:
                with failing_together(trainer.group):
                    if trainer.rank == 0:
                        folder.save(trainer)
    return trainer.steps_done >= last_step


def print_sample(trainer: Trainer, tokenizer: hotops.Tokenizer, prompt: list[int]) -> None:
    tokens = trainer.tokens
    start = (
        prompt
        or (tokens if isinstance(tokens, torch.Tensor) else tokens[0]["input_ids"])[:4].tolist()
    )
    torch.manual_seed(trainer.config.seed)
    sample = tokenizer.decode(trainer.model.eval().generate(start, SAMPLE_TOKENS))
    print(f"\nSample:\n{sample}\n")


# The tokens, their tokenizer, and the bytes that tell the text and the tokenizer from any other.
Inputs = tuple[torch.Tensor | TokenDataset, hotops.Tokenizer, dict[str, bytes]]


def load_text(arguments: argparse.Namespace, context: int, folder: RunFolder) -> Inputs:
    text = read_text(arguments.text, arguments.encoding, arguments.format, arguments.field)
    # Under some --encoding, version 0.1 trained on the file's byte-order mark as text.
    if folder.saved_run.get("text") == fingerprint(f"\ufeff{text}".encode()):
        text = f"\ufeff{text}"
    tokenizer, tokenizer_json = load_tokenizer(arguments, text)
    tokens = tokenize(text, tokenizer, context)
    print(f"Text: {len(text):,} characters, {len(tokens):,} tokens")
    return tokens, tokenizer, {"text": text.encode(), "tokenizer": tokenizer_json}


def load_shards(shards: Path, context: int) -> Inputs:
    dataset = TokenDataset(shards, context + 1)
    print(f"Shards: {len(dataset):,} sequences")
    identity = json.dumps(TokenLoader(dataset, 1, rank=0, world_size=1).state_dict()).encode()
    file = shards / "tokenizer.json"
    return dataset, read_tokenizer(file), {"text": identity, "tokenizer": file.read_bytes()}


def set_up(
    arguments: argparse.Namespace, config: Config
) -> tuple[Trainer, RunFolder, hotops.Tokenizer, list[int]]:
    """The trainer, resumed if the folder has a checkpoint; the folder, tokenizer and prompt."""
    if arguments.deterministic:
        make_deterministic()
    folder = RunFolder(arguments.out)
    if arguments.is_shards:
        tokens, tokenizer, inputs = load_shards(arguments.text, config.context)
    else:
        tokens, tokenizer, inputs = load_text(arguments, config.context, folder)
    prompt = tokenizer.encode(arguments.prompt) if arguments.prompt else []

    if arguments.ngrams is None and "ngrams" in folder.saved_run:
        config = dataclasses.replace(config, ngrams=folder.saved_run["ngrams"])
    token_map = hotops.ngram.compress_vocab(tokenizer)
    model = MODELS[config.model](config, token_map).to(arguments.device)
    memory = model.engram or model.ngrams
    ngram_weights = sum(parameter.numel() for parameter in memory.parameters()) if memory else 0
    weights = sum(parameter.numel() for parameter in model.parameters()) - ngram_weights
    print(
        f"Model: {weights / 1e6:.1f}M weights and {ngram_weights / 1e6:.1f}M for n-grams, "
        f"with {config.ops}'s ops on {arguments.device}"
    )

    trainer = Trainer(model, config, tokens, compiled=arguments.compile)
    identity = dataclasses.asdict(config) | {
        name: fingerprint(data) for name, data in inputs.items()
    }
    folder.start(trainer, identity)
    return trainer, folder, tokenizer, prompt


def run(arguments: argparse.Namespace, config: Config, group: Group) -> int:
    with contextlib.ExitStack() as lock:
        with failing_together(group):
            if group is None or group.rank() == 0:
                lock.enter_context(locked(arguments.out))
        return run_in_locked_folder(arguments, config, group)


def run_in_locked_folder(arguments: argparse.Namespace, config: Config, group: Group) -> int:
    with failing_together(group):
        trainer, folder, tokenizer, prompt = set_up(arguments, config)
    if group is not None:
        options = {name: getattr(arguments, name) for name in SHARED_OPTIONS}
        state = {"dtype": trainer.dtype, "saved_step": trainer.steps_done}
        check_agreement(group, folder.identity | options | state)
        trainer.distribute(group)
        print(f"Ranks: {group.size()}, which share each batch of {config.batch_size} sequences")
    if config.held_out:
        print(f"Passes over the text that is not held out: {trainer.batches.passes:.2f}")
    if trainer.steps_done:
        print(f"Resuming from step {trainer.steps_done} of {config.steps}")

    uninterrupted = train(trainer, folder, arguments)
    if uninterrupted and trainer.rank == 0:
        print_sample(trainer, tokenizer, prompt)
    print(f"Step {trainer.steps_done} is saved in {folder.checkpoint}, its losses in {folder.log}")
    if trainer.steps_done < config.steps:
        print("To continue, run the same command" + " without --stop-at" * uninterrupted)
    return 0 if uninterrupted else 128 + signal.SIGINT


def main(argv: list[str] | None = None) -> int:
    try:
        arguments, config = parse_arguments(__doc__, argv)
        with process_group(arguments.device) as group:
            is_main = group is None or group.rank() == 0
            with contextlib.redirect_stdout(sys.stdout if is_main else io.StringIO()):
                return run(arguments, config, group)
    except (OSError, OtherRankError, ValueError) as error:
        print(f"train.py: error: {error}", file=sys.stderr)
        return 1
