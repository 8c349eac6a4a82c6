"""Cuts token ids into batches for training and for scoring."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotops.data import TokenDataset, TokenLoader
from trainer.config import Config

# Ids and their targets, each [sequences, context].
Batch = tuple[Tensor, Tensor]


class Batches:
    """Draws sequences from random places in the text.

    If a share is held out, the text is cut into sequences instead, and each epoch takes them once
    in shuffled order. Otherwise an n-gram table would memorise the text that it sees twice.
    """

    def __init__(self, tokens: Tensor, config: Config, device: torch.device) -> None:
        self._windows = tokens.unfold(0, config.context + 1, 1)
        self._config = config
        self._device = device
        # Every seed holds out the same sequences.
        starts = shuffled(math.ceil(len(self._windows) / config.context), 0) * config.context
        self._held_out, self._trained = np.split(starts, [math.ceil(config.held_out * len(starts))])
        if len(self._trained) == 0:
            raise ValueError(
                f"--held-out {config.held_out} leaves nothing to train on. "
                "Use a longer text or a smaller share"
            )

    @property
    def passes(self) -> float:
        """How many times the whole run goes over the text that it trains on."""
        return self._config.steps * self._config.batch_size / len(self._trained)

    def draw(self, step: int, random: np.random.Generator) -> Batch:
        size, count = self._config.batch_size, len(self._trained)
        if not self._config.held_out:
            return self._batch(random.integers(len(self._windows), size=size))
        places = (divmod(index, count) for index in range(step * size, (step + 1) * size))
        chosen = [shuffled(count, self._config.seed, epoch)[place] for epoch, place in places]
        return self._batch(self._trained[chosen])

    def held_out(self) -> Iterator[Batch]:
        size = self._config.batch_size
        for first in range(0, len(self._held_out), size):
            yield self._batch(self._held_out[first : first + size])

    def _batch(self, starts: np.ndarray) -> Batch:
        windows = self._windows[torch.tensor(starts)].long()
        return shifted(windows.to(self._device, non_blocking=True))


class ShardBatches:
    """The same for a folder of shards, whose runs each epoch takes once in shuffled order.

    The models let a token see earlier documents, so only the runs' ids are used.
    """

    def __init__(self, dataset: TokenDataset, config: Config, device: torch.device) -> None:
        self._config = config
        self._device = device
        trained, self._held_out = (
            dataset.split(config.held_out) if config.held_out else (dataset, None)
        )
        self._loader = self._new_loader(trained, seed=config.seed, drop_last=True)
        self._next_step = 0

    @property
    def passes(self) -> float:
        return self._config.steps / len(self._loader)

    def draw(self, step: int, _random: np.random.Generator) -> Batch:
        if step != self._next_step:
            epoch, batches = divmod(step, len(self._loader))
            place = {"epoch": epoch, "position": batches * self._config.batch_size}
            self._loader.load_state_dict(self._loader.state_dict() | place)
        self._next_step = step + 1
        return shifted(next(iter(self._loader))["input_ids"])

    def held_out(self) -> Iterator[Batch]:
        if self._held_out is not None:
            for batch in self._new_loader(self._held_out, shuffle=False):
                yield shifted(batch["input_ids"])

    def _new_loader(self, dataset: TokenDataset, **options: Any) -> TokenLoader:
        """Every rank loads the whole batch, as the trainer divides it."""
        size, device = self._config.batch_size, self._device
        return TokenLoader(dataset, size, device=device, rank=0, world_size=1, **options)


def shifted(windows: Tensor) -> Batch:
    return windows[:, :-1].contiguous(), windows[:, 1:].contiguous()


@functools.lru_cache(maxsize=1)
def shuffled(count: int, *seeds: int) -> np.ndarray:
    return np.random.default_rng(seeds).permutation(count)
