"""Cuts token ids into batches for training and for scoring."""

import functools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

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
        ids, targets = (
            part.contiguous().to(self._device, non_blocking=True)
            for part in (windows[:, :-1], windows[:, 1:])
        )
        return ids, targets


@functools.lru_cache(maxsize=1)
def shuffled(count: int, *seeds: int) -> np.ndarray:
    return np.random.default_rng(seeds).permutation(count)
