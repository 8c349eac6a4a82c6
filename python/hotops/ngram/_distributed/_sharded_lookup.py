"""The lookup in a sharded table: each rank asks the owners for its distinct rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from hotops._lockstep import check_agreement, failing_together
from hotops.ngram._distributed._peers import is_inside_ddp
from hotops.optim._row_shard import Shard, shard_of
from hotops.optim._sparse import sparse_tensor, summed_by_row

_FAILED = -1
_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class _Route(NamedTuple):
    """How many rows this rank wants from each rank, and how many it owes to each."""

    group: "dist.ProcessGroup"
    wanted: list[int]
    owed: list[int]

    def to_owners(self, entries: Tensor) -> Tensor:
        return self._exchange(entries, self.wanted, self.owed)

    def from_owners(self, entries: Tensor) -> Tensor:
        return self._exchange(entries, self.owed, self.wanted)

    def _exchange(self, entries: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = entries.new_empty(sum(received), *entries.shape[1:])
        dist.all_to_all_single(result, entries, received, sent, self.group)
        return result


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, block: Tensor, owed: Tensor, places: Tensor, route: _Route) -> Tensor:
        context.save_for_backward(owed, places)
        context.route, context.shape = route, block.shape
        return route.from_owners(block.index_select(0, owed)).index_select(0, places)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (owed, places), route = context.saved_tensors, context.route
        sums = summed_by_row(places, gradient, sum(route.wanted))
        # The mean over the ranks, as DDP and FSDP2 give the other parameters.
        values = route.to_owners(sums).div_(route.group.size())
        return sparse_tensor(owed[None].clone(), values, context.shape), None, None, None


def look_up_sharded(block: Tensor, shard: Shard, layer: int, arguments: Sequence[Any]) -> Tensor:
    """`arguments` are ngram_hash's. Every rank of the group must call this."""
    size = shard.group.size()
    trains = torch.is_grad_enabled() and block.requires_grad
    try:
        _check_block(block, shard)
        check_on_host(arguments)
        rows = torch.ops.hotops.ngram_hash(*arguments)[:, :, layer]
        distinct, places = torch.unique(rows.to(block.device).flatten(), return_inverse=True)
        bounds = torch.arange(size + 1, device=block.device) * shard.block_rows
        counts = torch.searchsorted(distinct, bounds).diff()
        mode = 2 * _DTYPES.index(block.dtype) + trains
    except Exception as error:
        fail_lookup(block, shard, error)

    wanted, owed, modes = _exchange_counts(counts, mode, shard)
    if set(modes) != {mode}:
        with failing_together(shard.group):
            pass  # It raises if another rank has failed.
        check_agreement(shard.group, dtype=block.dtype, needing_a_gradient=trains)

    route = _Route(shard.group, wanted, owed)
    owed_rows = route.to_owners(distinct) - shard.first
    fetched: Tensor = _Fetch.apply(block, owed_rows, places, route)  # type: ignore[no-untyped-call]
    return fetched.view(*rows.shape, block.shape[1]).flatten(2)


def fail_lookup(block: Tensor, shard: Shard, error: Exception) -> NoReturn:
    """Raises `error`, and makes the other ranks raise in their next lookup."""
    _exchange_counts(block.new_zeros(shard.group.size(), dtype=torch.int64), _FAILED, shard)
    with failing_together(shard.group):
        raise error


def _exchange_counts(counts: Tensor, mode: int, shard: Shard) -> tuple[list[int], ...]:
    """A failure or a disagreement travels with the counts, so a good call pays nothing for it."""
    sent = torch.stack([counts, torch.full_like(counts, mode)], 1)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=shard.group)
    wanted, _, owed, modes = torch.cat([sent, received], 1).T.tolist()
    return wanted, owed, modes


def _check_block(block: Tensor, shard: Shard) -> None:
    if is_inside_ddp(block) or shard_of(block) is not shard:
        raise RuntimeError(
            "a sharded table's weight must not be replaced, or given to DDP or FSDP2. Call "
            "hotops.ngram.prepare_distributed(model) before wrapping the model, and pass its "
            "result to fully_shard as ignored_params"
        )


def check_on_host(arguments: Sequence[Any]) -> None:
    """Raises on the host for a bad input. After a device assertion, no rank could be told."""
    if arguments[0].is_cuda and _looks_wrong(*arguments):
        torch.ops.hotops.ngram_hash(*(a.cpu() if isinstance(a, Tensor) else a for a in arguments))


def _looks_wrong(ids: Tensor, *arguments: Any) -> bool:
    *_, vocab_size, _, cu_seqlens, mask, history, _ = arguments
    if mask is not None and mask.shape == ids.shape:
        ids = ids.masked_fill(mask == 0, 0)
    signs = [(part < 0) | (part > vocab_size - 1) for part in (ids, history) if part is not None]
    if cu_seqlens is not None:
        end = cu_seqlens[-1:]
        overruns = end > ids.numel() if len(ids) == 1 else end != ids.numel()
        signs += [cu_seqlens[:1] != 0, cu_seqlens.diff() < 0, overruns]
    return bool(torch.stack([sign.any() for sign in signs]).any())
