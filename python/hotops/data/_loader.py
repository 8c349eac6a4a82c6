"""Batches of a TokenDataset, in a shuffled order that the ranks share and that can be resumed."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hotops._arguments import checked_bool, checked_int
from hotops.data._dataset import TokenDataset
from hotops.data._prefetch import Cursor, Prefetcher, Step

_STATE_VERSION = 1
# Batches are read and copied in blocks of about this size, so that small ones cost little.
_BLOCK_TOKENS = 1 << 18
_BLOCK_STEPS = 128


class TokenLoader:
    """Yields dicts of `input_ids`, `position_ids` and `labels`, each [batch_size, sequence_length].

    A loop over it runs to the end of the current epoch, and the next loop takes the next epoch.
    `batch_size` is each rank's. `rank` and `world_size` default to those of the whole job; pass
    them if only some of its ranks take different data. Batches are on the CPU, or on `device`.
    """

    def __init__(
        self,
        dataset: TokenDataset,
        batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        device: torch.device | str | int | None = None,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if not isinstance(dataset, TokenDataset):
            raise TypeError(f"expected dataset to be a TokenDataset, but got {dataset!r:.80}")
        self.dataset = dataset
        self.batch_size = checked_int("batch_size", batch_size, 1)
        self._seed = checked_int("seed", seed, 0, 2**64 - 1)
        self._shuffle = checked_bool("shuffle", shuffle)
        self._device = torch.device("cpu" if device is None else device)
        if self._device.type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"device is {str(self._device)!r}, but torch finds no GPU")
        drop_last = checked_bool("drop_last", drop_last)
        self._follows_job = rank is None
        self._plan = _Plan(len(dataset), self.batch_size, *_ranks(rank, world_size), drop_last)
        if len(dataset) < self._plan.smallest_step:
            raise ValueError(
                f"the dataset has {len(dataset):,} runs, but a step of all ranks needs at least "
                f"{self._plan.smallest_step:,}. Use more text or a shorter sequence_length"
            )
        self._identity = dataset._identity()
        self._cursor = Cursor(0, 0)
        self._prefetcher: Prefetcher | None = None

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self._cursor.epoch

    def __len__(self) -> int:
        """The number of batches in a whole epoch, which is the same on every rank."""
        full, rest = divmod(self._plan.runs, self.batch_size * self._plan.world_size)
        return full + bool(rest and not self._plan.drop_last and self._plan.can_finish(rest))

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        epoch = self.epoch
        while self.epoch == epoch:
            yield self._next_batch()

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers and strings. Ranks that have taken equally many batches have the same."""
        order = {"seed": self._seed, "shuffle": self._shuffle, **self._cursor._asdict()}
        return {"version": _STATE_VERSION, **order, **self._identity}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues the saved order, with its seed. The batch size and the ranks may differ."""
        if not isinstance(state, Mapping):
            raise TypeError(f"expected the state of a TokenLoader, but got {state!r:.80}")
        if missing := sorted(self.state_dict().keys() - state.keys()):
            raise ValueError(f"expected the state of a TokenLoader, but it lacks {missing}")
        checked_int("the state's version", state["version"], 1, _STATE_VERSION)
        for name, value in self._identity.items():
            if state[name] != value:
                raise ValueError(
                    f"cannot resume, as the state is of another dataset: its {name} was "
                    f"{state[name]}, and this one's is {value}"
                )
        seed = checked_int("the state's seed", state["seed"], 0, 2**64 - 1)
        shuffle = checked_bool("the state's shuffle", state["shuffle"])
        epoch = checked_int("the state's epoch", state["epoch"])
        position = checked_int("the state's position", state["position"], 0, self._plan.runs)
        self._seed, self._shuffle, self._cursor = seed, shuffle, self._plan.cursor(epoch, position)
        self._prefetcher = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_prefetcher": None}

    def _next_batch(self) -> dict[str, Tensor]:
        # After an error or Ctrl-C in here, the next call starts again from the cursor.
        prefetcher, self._prefetcher = self._prefetcher, None
        # A forked process doesn't have the thread.
        if prefetcher is None or prefetcher.process != os.getpid():
            self._check_ranks()
            batch_tokens = self.batch_size * self.dataset.sequence_length
            steps = max(1, min(_BLOCK_TOKENS // batch_tokens, _BLOCK_STEPS))
            blocks = self._plan.blocks(self._cursor, steps)
            seed = self._seed if self._shuffle else None
            prefetcher = Prefetcher(self.dataset, blocks, seed, self._device)
        batch, self._cursor = prefetcher.take()
        self._prefetcher = prefetcher
        return batch

    def _check_ranks(self) -> None:
        """Or else processes that were spawned with one loader would all train on its batches."""
        rank, world_size = self._plan.rank, self._plan.world_size
        if self._follows_job and (job := _joined_ranks()) and job != (rank, world_size):
            raise RuntimeError(
                f"the loader was made for rank {rank} of {world_size}, but this is rank {job[0]} "
                f"of {job[1]}. Make it after init_process_group, or pass rank and world_size"
            )


@dataclass(frozen=True)
class _Plan:
    """Cuts each epoch's order into steps, and each step into the ranks' batches."""

    runs: int
    batch_size: int
    rank: int
    world_size: int
    drop_last: bool

    @property
    def smallest_step(self) -> int:
        return self.world_size * (self.batch_size if self.drop_last else 1)

    def can_finish(self, rest: int) -> bool:
        """Whether a last step is possible when the full ones leave `rest` runs."""
        return rest >= self.world_size or self.batch_size > 1

    def cursor(self, epoch: int, position: int) -> Cursor:
        is_over = self.runs - position < self.smallest_step
        return Cursor(epoch + 1, 0) if is_over else Cursor(epoch, position)

    def step(self, cursor: Cursor) -> Step:
        epoch, position = cursor
        left = self.runs - position
        size = min(left, self.batch_size * self.world_size)
        rest = left - size
        # A rank without a last batch would make the others wait forever, so leave a run for each.
        if not self.drop_last and 0 < rest < self.world_size and self.can_finish(rest):
            size = left - self.world_size
        begin, end = (size * rank // self.world_size for rank in (self.rank, self.rank + 1))
        return Step(epoch, position + begin, end - begin, self.cursor(epoch, position + size))

    def blocks(self, cursor: Cursor, length: int) -> Iterator[list[Step]]:
        """All steps from `cursor` on, in lists of at most `length` that end with their epoch."""
        while True:
            steps = [self.step(cursor)]
            while len(steps) < length and steps[-1].after.epoch == cursor.epoch:
                steps.append(self.step(steps[-1].after))
            cursor = steps[-1].after
            yield steps


def _ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if (rank is None) != (world_size is None):
        raise ValueError("expected both rank and world_size, or neither")
    if world_size is not None:
        world_size = checked_int("world_size", world_size, 1)
        return checked_int("rank", rank, 0, world_size - 1), world_size
    if job := _joined_ranks():
        return job
    # A launcher has set these if the script makes its loader before it joins the process group.
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return _ranks(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return 0, 1


def _joined_ranks() -> tuple[int, int] | None:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None
