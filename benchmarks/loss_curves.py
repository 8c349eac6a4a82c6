"""Trains a patched and a plain model from the same weights on the same batches of a text.

Both run under bfloat16 autocast. A second plain run, in float32, shows how far rounding alone
moves the loss.
"""

import json
import math
import statistics
from pathlib import Path

import torch
from torch import Tensor

import hotops
from common.report import Report, argument_parser, machine_facts, require_gpu
from common.text import load_inputs
from training.models import Setup, gpt2, llama

NO_DROPOUT = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
SETUPS = {
    "gpt2": Setup("gpt2", gpt2(layers=4, width=768, **NO_DROPOUT), 8, 256),
    "llama": Setup("llama", llama(layers=4, width=512), 8, 256),
}
TINY_SETUPS = {
    "gpt2": Setup("gpt2", gpt2(layers=1, width=64, **NO_DROPOUT), 2, 16),
    "llama": Setup("llama", llama(layers=1, width=256), 2, 16),
}
PLAIN, PATCHED, FLOAT32 = "plain", "patched", "plain in float32"
PEAK_LEARNING_RATE = 3e-4
WARMUP_SHARE = 0.1

# Each run's loss at every step.
Curves = dict[str, list[float]]


def draw_batches(tokens: Tensor, setup: Setup, steps: int) -> Tensor:
    windows = tokens.unfold(0, setup.length, 1)
    generator = torch.Generator().manual_seed(0)
    starts = torch.randint(len(windows), (steps, setup.batch_size), generator=generator)
    return windows[starts].long()


def train(setup: Setup, run: str, batches: Tensor, vocab_size: int) -> list[float]:
    device = batches.device.type
    model = setup.build(device, vocab_size=vocab_size)
    if run == PATCHED:
        hotops.patch(model)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    losses = []
    for step, ids in enumerate(batches):
        with torch.autocast(device, torch.bfloat16, enabled=run != FLOAT32):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = learning_rate(step, len(batches))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def learning_rate(step: int, steps: int) -> float:
    warmup = min(1.0, (step + 1) / (WARMUP_SHARE * steps))
    return PEAK_LEARNING_RATE * warmup * (1 + math.cos(math.pi * step / steps)) / 2


def add_rows(report: Report, model: str, curves: Curves) -> None:
    report.add("final loss", model, {run: curves[run][-1] for run in curves}, unit="nats")
    gaps = {
        run: [abs(loss - plain) for loss, plain in zip(curves[run], curves[PLAIN], strict=True)]
        for run in (PATCHED, FLOAT32)
    }
    for name, summarize in ("mean", statistics.fmean), ("largest", max):
        results = {run: summarize(sizes) for run, sizes in gaps.items()}
        report.add("gap from the plain loss", f"{model}, {name}", results, unit="nats")


def main() -> None:
    parser = argument_parser(__doc__)
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 file, plain or .xz")
    add("tokenizer", type=Path, help="a tokenizer.json, plain or .xz")
    add("--models", nargs="+", choices=SETUPS, default=list(SETUPS))
    add("--steps", type=int, default=200)
    add("--tiny", action="store_true", help="a dry run on the CPU, with tiny models")
    arguments = parser.parse_args()
    if not arguments.tiny:
        require_gpu()
    setups, device = (TINY_SETUPS, "cpu") if arguments.tiny else (SETUPS, "cuda")
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, but is {arguments.steps}")
    tokens, vocab_size = load_inputs(parser, arguments.text, arguments.tokenizer)
    length = max(setup.length for setup in setups.values())
    if len(tokens) < length:
        parser.error(f"{arguments.text} has {len(tokens)} tokens, and needs at least {length}")

    report = Report("loss_gaps", arguments.out, echo=True, gpu=not arguments.tiny)
    models: dict[str, Curves] = {}
    results = {"machine": machine_facts(), "losses": models}
    for name in arguments.models:
        batches = draw_batches(tokens, setups[name], arguments.steps).to(device)
        models[name] = {
            run: train(setups[name], run, batches, vocab_size) for run in (PLAIN, PATCHED, FLOAT32)
        }
        add_rows(report, name, models[name])
        (arguments.out / "loss_curves.json").write_text(json.dumps(results) + "\n")
    report.finish()
    try:
        from training.loss_plot import plot_curves
    except ModuleNotFoundError as error:
        print(f"No plot: {error}")
    else:
        plot_curves(models, PLAIN, arguments.out / "loss_curves.png")


if __name__ == "__main__":
    main()
