"""One training run of loss_curves.py."""

import dataclasses
import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

import hotops
from training import batches
from training.models import Model
from training.optimizers import MakeOptimizer, torch_adamw

WARMUP_SHARE = 0.1
HELD_OUT_SHARE, MAX_HELD_OUT_TOKENS = 0.1, 1 << 16


@dataclasses.dataclass(frozen=True)
class Run:
    model: Model
    steps: int
    shape: tuple[int, int] = (8, 256)
    collate: batches.Collate = batches.full
    # The part of the text that it trains on, from 0 to 1.
    span: tuple[float, float] = (0.0, 1.0)
    # The run whose final weights it starts from.
    start: "Run | None" = None
    seed: int = 0
    patched: bool = False
    fp8: bool = False
    autocast: bool = True
    optimizer: MakeOptimizer = torch_adamw
    peak_learning_rate: float = 3e-4
    betas: tuple[float, float] = (0.9, 0.95)

    def but(self, **changes: object) -> "Run":
        return dataclasses.replace(self, **changes)

    def tiny(self) -> "Run":
        start = self.start and self.start.tiny()
        return self.but(model=self.model.tiny(), steps=3, shape=(2, 16), start=start)


class Curve(NamedTuple):
    losses: list[float]
    held_out_loss: float


def train(run: Run, text: Path, device: str, load: Path | None, save: Path | None) -> Curve:
    """`text` holds the tokens, and the other two files hold weights."""
    tokens = torch.load(text)
    model = _initial_model(run, int(tokens.max()) + 1, device, load)
    if run.fp8:
        print(hotops.patch(model, fp8=True), flush=True)  # Names the layers that are left out.
    elif run.patched:
        hotops.patch(model)
    rows, held_out = _split(tokens, run)
    optimizer = run.optimizer(model, betas=run.betas)
    losses = []
    for step, batch in enumerate(_batches(rows, run, device)):
        with torch.autocast(device, torch.bfloat16, enabled=run.autocast):
            loss = model(**batch).loss
        loss.backward()
        optimizer.param_groups[0]["lr"] = _learning_rate(step, run)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    hotops.unpatch(model)
    if save:
        torch.save(model.state_dict(), save)
    return Curve(torch.stack(losses).tolist(), _held_out_loss(model, held_out.to(device)))


def _initial_model(run: Run, vocab_size: int, device: str, weights: Path | None) -> nn.Module:
    # Matmuls are slow at odd sizes.
    model = run.model.configured(vocab_size=math.ceil(vocab_size / 64) * 64)
    built = model.but(dtype=torch.float32).build(device, run.seed)
    if weights:
        built.load_state_dict(torch.load(weights))
    for parameter in built.parameters():
        # Through bfloat16, so that runs in either dtype start from the same values.
        parameter.data = parameter.data.bfloat16().to(model.dtype)
    return built


def _split(tokens: Tensor, run: Run) -> tuple[Tensor, Tensor]:
    """The rows to train on, and the held-out ones, which don't depend on the seed."""
    first, last = (int(share * len(tokens)) for share in run.span)
    length = run.shape[1]
    rows = tokens[first:last].unfold(0, length, length)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    count = math.ceil(min(HELD_OUT_SHARE * len(rows), MAX_HELD_OUT_TOKENS / length))
    return rows[count:], rows[:count]


def _batches(rows: Tensor, run: Run, device: str) -> list[batches.Batch]:
    """Shuffles the rows for each epoch. Padded and packed batches cut each at a random length."""
    size, length = run.shape
    generator = torch.Generator().manual_seed(run.seed)
    epochs = math.ceil(run.steps * size / len(rows))
    order = torch.cat([torch.randperm(len(rows), generator=generator) for _ in range(epochs)])
    all_lengths = torch.randint(2, length + 1, (run.steps, size), generator=generator)
    if run.collate is batches.packed:
        # Pairs of lengths have one sum, as packed rows are all equally long.
        all_lengths[:, 1::2] = length + 2 - all_lengths[:, ::2]
    return [
        batches.to_device(run.collate(rows[chosen], lengths.tolist()), device)
        for chosen, lengths in zip(order.split(size), all_lengths, strict=False)
    ]


def _learning_rate(step: int, run: Run) -> float:
    warmup = min(1.0, (step + 1) / (WARMUP_SHARE * run.steps))
    return run.peak_learning_rate * warmup * (1 + math.cos(math.pi * step / run.steps)) / 2


@torch.no_grad()
def _held_out_loss(model: nn.Module, rows: Tensor) -> float:
    """With the plain model under autocast for every run, so that only the weights differ."""
    model.eval()
    with torch.autocast(rows.device.type, torch.bfloat16):
        total = sum(len(ids) * model(**batches.full(ids)).loss for ids in rows.split(16))
    return float(total) / len(rows)
