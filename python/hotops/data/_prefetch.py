"""Reads blocks of batches on a thread, and copies them to the GPU ahead of their use.

The thread makes one native call a block, without the GIL. All CUDA calls come from the training
thread, because one from another thread would break a CUDA graph that is being captured.
"""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from hotops.data._dataset import KEYS, TokenDataset

_BLOCKS_AHEAD = 2


class Cursor(NamedTuple):
    epoch: int
    position: int  # How many of the epoch's runs all ranks together have taken.


class Step(NamedTuple):
    """This rank's batch is `size` runs from the place `first` of the epoch's order."""

    epoch: int
    first: int
    size: int
    after: Cursor


class Prefetcher:
    """Yields each step's batch. Each list in `blocks` holds steps of one epoch."""

    def __init__(
        self,
        dataset: TokenDataset,
        blocks: Iterator[list[Step]],
        seed: int | None,
        device: torch.device,
    ) -> None:
        self.process = os.getpid()
        self.dataset = dataset
        self.seed = seed
        self.thread = ThreadPoolExecutor(1, "hotops-loader")
        self.copies = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        self.device: torch.device = self.copies.device if self.copies else device
        self._planned = blocks
        self._blocks: deque[_Block] = deque()

    def take(self) -> tuple[dict[str, Tensor], Cursor]:
        """The next batch, and the cursor that follows it."""
        if self._blocks and not self._blocks[0].steps:
            self._blocks.popleft()
        while len(self._blocks) <= _BLOCKS_AHEAD:
            self._blocks.append(_Block(self, next(self._planned)))
        current, following = self._blocks[0], self._blocks[1]
        if current.data is None:
            current.send(self)
        if following.data is None and following.is_read():
            following.send(self)
        return current.take()

    @contextmanager
    def allocating(self) -> Iterator[None]:
        # Even torch.cuda.stream(None) would start CUDA, which a loader for the CPU must not.
        stream = nullcontext() if self.copies is None else torch.cuda.stream(self.copies)
        # A batch that is read ahead under inference mode may be trained on later.
        with stream, torch.inference_mode(False):
            yield


class _Block:
    def __init__(self, owner: Prefetcher, steps: list[Step]) -> None:
        self.steps = deque(steps)
        self.data: Tensor | None = None
        self._batches: deque[tuple[Tensor, ...]] = deque()
        self._copied: torch.cuda.Event | None = None
        self._user: torch.cuda.Stream | None = None
        shape = len(KEYS) * sum(step.size for step in steps), owner.dataset.sequence_length
        with owner.allocating():
            self._host = torch.empty(
                shape, dtype=torch.int64, device="cpu", pin_memory=owner.copies is not None
            )
        places = [(step.first, step.size) for step in steps]
        self._reading = owner.thread.submit(
            owner.dataset._reader.read, places, owner.seed, steps[0].epoch, self._host.numpy()
        )

    def is_read(self) -> bool:
        """A failed read raises only when its block is needed."""
        return self._reading.done() and self._reading.exception() is None

    def send(self, owner: Prefetcher) -> None:
        self._reading.result()
        count = len(self.steps)
        with owner.allocating():
            self.data = self._host.to(owner.device, non_blocking=owner.copies is not None)
            # Unlike views, these parts have a version counter each. So editing one batch in place
            # doesn't make autograd refuse another that it has saved.
            parts = self.data.unsafe_split_with_sizes([x.size for x in self.steps] * len(KEYS))
        self._batches.extend(parts[i::count] for i in range(count))
        if owner.copies is not None:
            self._copied = owner.copies.record_event()

    def take(self) -> tuple[dict[str, Tensor], Cursor]:
        if self._copied is not None and self.data is not None:
            stream = torch.cuda.current_stream(self.data.device)
            if self._user is None or stream != self._user:
                stream.wait_event(self._copied)
                self.data.record_stream(stream)
                self._user = stream
        return dict(zip(KEYS, self._batches.popleft(), strict=True)), self.steps.popleft().after
