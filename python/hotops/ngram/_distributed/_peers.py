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

# An attribute that marks a sparse table whose gradient is averaged. It holds the hook's handle, or
# None for a table in host memory.
AVERAGING = "_hotops_averaging"


@dataclasses.dataclass(frozen=True)
class Peers:
    """A process group, and the device of the tensor in which its ranks report a failure."""

    group: "dist.ProcessGroup"
    device: torch.device

    def all_or_none(self, look_up: Callable[[], Tensor]) -> Tensor:
        """The result of `look_up`, unless it raises on any rank. Every rank must call this."""
        # Activation checkpointing reruns a call that succeeded, and may stop it early by raising.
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
                pass  # Leaving this block raises the other rank's error.
        return rows

    def _any(self, *, failed: bool) -> bool:
        failures = torch.full((1,), failed, dtype=torch.int32, device=self.device)
        dist.all_reduce(failures, group=self.group)
        return bool(failures)


def is_inside_ddp(table: Tensor) -> bool:
    """Whether the running DDP forward pass holds this table without prepare_distributed."""
    wrapper = running_ddp()
    if wrapper is None:
        return False
    if is_ignored_in_ddp(table) or shard_of(table) is not None:
        return any(table is p for p in ddp_reduced_parameters(wrapper))
    # DDP ignores parameters by name, so it would also skip a prepared table's copy or replacement,
    # whose gradient nothing averages.
    return any(table is p for p in wrapper.parameters())
