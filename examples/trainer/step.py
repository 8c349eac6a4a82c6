"""A model with its optimizer and schedule, advanced one step at a time, on one rank or several."""

import math
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from hotops.data import TokenDataset
from hotops.ngram import CombinedOptimizer, SparseRowAdam, clip_grad_norm_, prepare_distributed
from trainer.batches import Batches, ShardBatches
from trainer.config import Config
from trainer.distributed import Group, all_gather
from trainer.models.language_model import LanguageModel

WARMUP_SHARE = 0.1
FINAL_RATE_SHARE = 0.1
MAX_GRAD_NORM = 1.0
BETAS = (0.9, 0.95)
# As in the Engram paper, the table learns faster than the rest, and has no weight decay.
TABLE_RATE_FACTOR = 5


def compute_dtype(device: torch.device) -> torch.dtype:
    """The dtype for autocast. The weights are always float32."""
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16


def build_optimizer(model: LanguageModel) -> CombinedOptimizer:
    matrices, vectors, tables = [], [], []
    for name, parameter in model.named_parameters():
        if name == "engram.embedding.weight":
            tables.append(parameter)
        elif parameter.dim() == 1 or name.endswith("_norm"):
            vectors.append(parameter)
        else:
            matrices.append(parameter)
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    optimizers: list[torch.optim.Optimizer] = [torch.optim.AdamW(groups, betas=BETAS, fused=True)]
    if tables:
        table_group = {"params": tables, "rate_factor": TABLE_RATE_FACTOR}
        optimizers.append(SparseRowAdam([table_group], betas=BETAS))
    return CombinedOptimizer(optimizers)


class Trainer:
    """After `distribute`, each rank takes its share of every batch."""

    group: Group = None
    rank = 0
    ranks = 1

    def __init__(
        self, model: LanguageModel, config: Config, tokens: Tensor | TokenDataset, *, compiled: bool
    ) -> None:
        self.model = model
        self.config = config
        self.tokens = tokens
        self.losses: list[float] = []
        self.held_out_losses: dict[int, float] = {}
        self._device = model.tokens.weight.device
        self.batches = (
            Batches(tokens, config, self._device)
            if isinstance(tokens, Tensor)
            else ShardBatches(tokens, config, self._device)
        )
        # A compiled graph can't return a sparse gradient, so it breaks at the Engram lookup.
        self._loss_of: Any = (
            torch.compile(model, fullgraph=model.engram is None) if compiled else model
        )
        self._optimizer = build_optimizer(model)
        self.dtype = compute_dtype(self._device)
        # Small gradients underflow in float16 unless the loss is scaled up. The loss is a mean, so
        # start in proportion to its tokens: a fixed scale overflows, and skips steps, on few.
        scale = 4.0 * 2 ** math.ceil(math.log2(config.batch_size * config.context))
        self._scaler = torch.GradScaler(
            self._device.type, scale, enabled=self.dtype == torch.float16
        )

    @property
    def steps_done(self) -> int:
        return len(self.losses)

    def distribute(self, group: dist.ProcessGroup) -> None:
        if self.config.batch_size < group.size():
            raise ValueError(
                f"{group.size()} ranks need a --batch-size of at least {group.size()}, "
                f"but it is {self.config.batch_size}"
            )
        self.group, self.rank, self.ranks = group, group.rank(), group.size()
        prepare_distributed(self._loss_of, group)
        self._loss_of = DistributedDataParallel(
            self._loss_of, process_group=group, broadcast_buffers=False
        )
        # DDP rebuilds its gradient buckets after the first backward pass, which changes rounding.
        # Discarding that pass makes a resumed run equal, bit for bit, one that never stopped.
        self._backward(0)
        self._optimizer.zero_grad()

    def advance(self, steps: int) -> None:
        """Takes `steps` steps, and waits for the GPU only after the last."""
        first = self.steps_done
        own = torch.stack([self._take_step(step) for step in range(first, first + steps)])
        first_share, *other_shares = all_gather(own.cpu(), self.group)
        losses = sum(other_shares, first_share)
        if not losses.isfinite().all():
            raise ValueError(
                f"the loss is not finite by step {first + steps}. Try a lower --learning-rate"
            )
        self.losses += losses.tolist()

    @torch.no_grad()
    def score_held_out(self) -> float:
        """Records and returns the mean loss on the held-out text, without dropout."""
        self.model.eval()
        total, sequences = torch.zeros((), device=self._device), 0
        with self._autocast():
            for index, (ids, targets) in enumerate(self.batches.held_out()):
                sequences += len(ids)
                if index % self.ranks == self.rank:
                    total += len(ids) * self.model(ids, targets).float()
        self.model.train()
        loss = sum(all_gather(float(total), self.group)) / sequences
        self.held_out_losses[self.steps_done] = loss
        return loss

    def state_dict(self) -> dict[str, Any]:
        if not all(weights.isfinite().all() for weights in self.model.parameters()):
            raise ValueError("the weights are no longer finite. Try a lower --learning-rate")
        return {
            "model": self.model.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "losses": self.losses,
            "held_out_losses": self.held_out_losses,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self._optimizer.load_state_dict(state["optimizer"])
        if state.get("scaler"):  # Only a run in float16 has one.
            self._scaler.load_state_dict(state["scaler"])
        self.losses = list(state["losses"])
        self.held_out_losses = dict(state["held_out_losses"])

    def _backward(self, step: int) -> Tensor:
        """Returns this rank's part of the batch's mean loss."""
        # The batch and dropout depend on the seed and step alone, so resuming needs no RNG state.
        random = np.random.default_rng([self.config.seed, step])
        batch = self.batches.draw(step, random)
        ids, targets = (part.tensor_split(self.ranks)[self.rank] for part in batch)
        torch.manual_seed(int(random.integers(2**63)) + self.rank)

        with self._autocast():
            loss: Tensor = self._loss_of(ids, targets)
        if self.ranks == 1:
            self._scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
            return loss.detach()
        # The shares may be uneven, and DDP divides by the number of ranks.
        loss = loss.float() * (len(ids) / self.config.batch_size)
        self._scaler.scale(loss * self.ranks).backward()  # type: ignore[no-untyped-call]
        return loss.detach()

    def _take_step(self, step: int) -> Tensor:
        loss = self._backward(step)
        self._scaler.unscale_(self._optimizer)
        clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM)
        for group in self._optimizer.param_groups:
            group["lr"] = self._learning_rate(step) * group.get("rate_factor", 1)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return loss

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, self.dtype, enabled=self.dtype != torch.float32)

    def _learning_rate(self, step: int) -> float:
        """A linear warm-up, under a cosine decay."""
        warmup = min(1.0, (step + 1) / (WARMUP_SHARE * self.config.steps))
        cosine = (1 + math.cos(math.pi * step / self.config.steps)) / 2
        decay = FINAL_RATE_SHARE + (1 - FINAL_RATE_SHARE) * cosine
        return self.config.learning_rate * warmup * decay
