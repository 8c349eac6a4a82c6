"""The ranks that train an unsharded table together, and how they learn of one's bad input."""

import dataclasses
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from hotops._lockstep import failing_together
from hotops._private_api import (
    ddp_reduced_parameters,
    is_ignored_in_ddp,
    is_in_backward_pass,
    running_ddp,
)
from hotops.optim._row_shard import shard_of

# On a sparse table whose gradient is averaged: the hook's handle, or None if it is in host memory.
AVERAGING = "_hotops_averaging"


@dataclasses.dataclass(frozen=True)
class Peers:
    """Their status travels on `wire`."""

    group: "dist.ProcessGroup"
    wire: torch.device

    def all_or_none(self, look_up: Callable[[], Tensor]) -> Tensor:
        """The result of `look_up`, unless it raises on any rank. Every rank must call this."""
        # Checkpointing's second run repeats a good call, and may end by an exception of its own.
        if is_in_backward_pass():
            return look_up()
        try:
            rows = look_up()
        except Exception:
            self._any(failed=True)
            with failing_together(self.group):
                raise
        if self._any(failed=False):
            with failing_together(self.group):
                pass  # It raises with the other rank's error.
        return rows

    def _any(self, *, failed: bool) -> bool:
        failures = torch.full((1,), failed, dtype=torch.int32, device=self.wire)
        dist.all_reduce(failures, group=self.group)
        return bool(failures)


def is_inside_ddp(table: Tensor) -> bool:
    """Whether the DDP whose forward pass is running holds this table, unprepared."""
    wrapper = running_ddp()
    if wrapper is None:
        return False
    if is_ignored_in_ddp(table) or shard_of(table) is not None:
        return any(table is p for p in ddp_reduced_parameters(wrapper))
    # DDP ignores by name, so also a prepared table's copy or replacement, which nothing averages.
    return any(table is p for p in wrapper.parameters())
