"""A model with its optimizer and schedule, advanced one step at a time."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from config import Config
from corpus import draw_batch
from language_model import LanguageModel

WARMUP_SHARE = 0.1
FINAL_RATE_SHARE = 0.1
MAX_GRAD_NORM = 1.0


class Trainer:
    def __init__(
        self, model: LanguageModel, config: Config, tokens: Tensor, *, compiled: bool
    ) -> None:
        self.model = model
        self.config = config
        self.tokens = tokens
        self.losses: list[float] = []
        self._device = model.tokens.weight.device
        self._loss_of = torch.compile(model, fullgraph=True) if compiled else model
        matrices = [parameter for parameter in model.parameters() if parameter.dim() > 1]
        vectors = [parameter for parameter in model.parameters() if parameter.dim() == 1]
        self._optimizer = torch.optim.AdamW(
            [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}],
            betas=(0.9, 0.95),
            fused=True,
        )

    @property
    def steps_done(self) -> int:
        return len(self.losses)

    def advance(self, steps: int) -> None:
        """Takes `steps` steps, and waits for the GPU only after the last."""
        first = self.steps_done
        losses = torch.stack([self._take_step(step) for step in range(first, first + steps)])
        if not losses.isfinite().all():
            raise ValueError(
                f"the loss is not finite by step {first + steps}. Try a lower --learning-rate"
            )
        self.losses += losses.tolist()

    def state_dict(self) -> dict[str, Any]:
        if not all(weights.isfinite().all() for weights in self.model.parameters()):
            raise ValueError("the weights are no longer finite. Try a lower --learning-rate")
        return {
            "model": self.model.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "losses": self.losses,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self._optimizer.load_state_dict(state["optimizer"])
        self.losses = state["losses"]

    def _take_step(self, step: int) -> Tensor:
        # The batch and dropout depend on the seed and step alone, so resuming needs no RNG state.
        random = np.random.default_rng([self.config.seed, step])
        ids, targets = draw_batch(self.tokens, self.config, random, self._device)
        torch.manual_seed(random.integers(2**63))

        with torch.autocast("cuda", torch.bfloat16, enabled=self._device.type == "cuda"):
            loss: Tensor = self._loss_of(ids, targets)
        loss.backward()  # type: ignore[no-untyped-call]
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM)
        for group in self._optimizer.param_groups:
            group["lr"] = self._learning_rate(step)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def _learning_rate(self, step: int) -> float:
        """A linear warm-up, under a cosine decay."""
        warmup = min(1.0, (step + 1) / (WARMUP_SHARE * self.config.steps))
        cosine = (1 + math.cos(math.pi * step / self.config.steps)) / 2
        decay = FINAL_RATE_SHARE + (1 - FINAL_RATE_SHARE) * cosine
        return self.config.learning_rate * warmup * decay
