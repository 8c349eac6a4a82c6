"""Trains a patched and a plain model from the same weights on the same batches of a text.

Both run under bfloat16 autocast. A second plain run, in float32, shows how far rounding alone
moves the loss.
"""

import json
import math
import statistics

import torch
from torch import Tensor

import hotops
from common.options import argument_parser, chosen_device
from common.report import Report
from common.text import add_text_arguments, read_tokens
from training.loss_plot import plot_curves
from training.models import Setup, gpt2, llama
from training.summary import FINAL_LOSS, FLOAT32, LARGEST_GAP, MEAN_GAP, PATCHED, PLAIN

NO_DROPOUT = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
SETUPS = {
    "gpt2": Setup("gpt2", gpt2(layers=4, width=768, **NO_DROPOUT), 8, 256),
    "llama": Setup("llama", llama(layers=4, width=512), 8, 256),
}
TINY_SETUPS = {
    "gpt2": Setup("gpt2", gpt2(layers=1, width=64, **NO_DROPOUT), 2, 16),
    "llama": Setup("llama", llama(layers=1, width=256), 2, 16),
}
PEAK_LEARNING_RATE = 3e-4
WARMUP_SHARE = 0.1
STEPS, TINY_STEPS = 200, 3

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
    report.add(FINAL_LOSS, {"model": model}, {run: curves[run][-1] for run in curves})
    gaps = {
        run: [abs(loss - plain) for loss, plain in zip(curves[run], curves[PLAIN], strict=True)]
        for run in (PATCHED, FLOAT32)
    }
    for metric, summarize in (MEAN_GAP, statistics.fmean), (LARGEST_GAP, max):
        report.add(metric, {"model": model}, {run: summarize(gaps[run]) for run in gaps})


def main() -> None:
    parser = argument_parser(__doc__)
    add_text_arguments(parser)
    parser.add_argument("--models", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--steps", type=int, help=f"default: {STEPS}")
    arguments = parser.parse_args()
    device = chosen_device(arguments)
    setups, steps = (TINY_SETUPS, TINY_STEPS) if arguments.tiny else (SETUPS, STEPS)
    steps = steps if arguments.steps is None else arguments.steps
    if steps < 1:
        parser.error(f"--steps must be at least 1, but is {steps}")
    tokens, tokenizer = read_tokens(arguments, max(setup.length for setup in setups.values()))

    report = Report("loss_gaps", arguments.out, device)
    models: dict[str, Curves] = {}
    results = {"machine": report.record.machine, "losses": models}
    for name in arguments.models:
        batches = draw_batches(tokens, setups[name], steps).to(device)
        models[name] = {
            run: train(setups[name], run, batches, tokenizer.vocab_size)
            for run in (PLAIN, PATCHED, FLOAT32)
        }
        add_rows(report, name, models[name])
        (arguments.out / "loss_curves.json").write_text(json.dumps(results) + "\n")
    report.finish()
    plot_curves(models, PLAIN, arguments.out / "loss_curves.png")


if __name__ == "__main__":
    main()
