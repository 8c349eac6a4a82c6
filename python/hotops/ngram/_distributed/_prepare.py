"""Prepares tables for DDP and FSDP2, and averages the gradient of a replicated sparse table."""

import functools

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hotops._lockstep import carries, check_agreement
from hotops._private_api import default_process_group, ignore_in_ddp, sparse_indices, sparse_values
from hotops.ngram._distributed._peers import AVERAGING, Peers
from hotops.ngram._embedding import NGramEmbedding
from hotops.optim._sparse import sparse_tensor, summed_by_row

# A table in host memory passes through the GPU in pieces of about this many values.
_BROADCAST_VALUES = 2**26


def prepare_distributed(
    model: nn.Module, process_group: "dist.ProcessGroup | None" = None
) -> set[nn.Parameter]:
    """Readies a model's n-gram tables for DDP or FSDP2, neither of which reduces a sparse one.

    Call it on every rank, once the model is on its device and before it is wrapped. DDP then
    leaves the sparse tables alone; for FSDP2, pass the result to `fully_shard` as `ignored_params`.
    An unsharded sparse table gets rank 0's values, and from then on its gradient is averaged over
    `process_group` (by default, all ranks) in every backward pass.

    All ranks must then make the same calls that train a table, dense or sparse, and one rank's bad
    input to such a call raises on all.
    """
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise TypeError("prepare_distributed: expected the model before DDP wraps it")
    group = process_group or default_process_group()
    embeddings = {
        name: module for name, module in model.named_modules() if isinstance(module, NGramEmbedding)
    }
    check_agreement(group, tables=list(embeddings))
    for name, embedding in embeddings.items():
        table, shard = embedding.weight, embedding._shard
        check_agreement(
            group,
            **embedding.hasher._summary(),
            layer_id=embedding.layer_id,
            sparse=embedding.sparse,
            shape=(shard.table_rows if shard else len(table), embedding.head_dim),
            sharded_over=shard.group.size() if shard else None,
            dtype=table.dtype,
            requires_grad=table.requires_grad,
        )
        if shard is None:
            if embedding.sparse:
                _replicate(name, embedding, group)
            embedding._peers = _peers_of(embedding, group)
        elif shard.group.size() != group.size():
            raise ValueError(
                f"prepare_distributed: expected {name} to be sharded over all {group.size()} "
                f"ranks, but its group has {shard.group.size()}"
            )

    sparse = [embedding for embedding in embeddings.values() if embedding.sparse]
    # The hash's constants agree and never change, so DDP need not broadcast them at every step.
    outside = {t for each in sparse for t in (each.weight, *each.buffers())}
    tensors = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    names = {name for name, tensor in tensors if tensor in outside}
    ignore_in_ddp(model, names)
    return {embedding.weight for embedding in sparse}


def _peers_of(embedding: NGramEmbedding, group: "dist.ProcessGroup") -> Peers | None:
    if carries(group, "cpu"):
        return Peers(group, torch.device("cpu"))
    # Reading a status from the GPU waits for it, which a dense table's step never does.
    return Peers(group, embedding.hasher.primes.device) if embedding.sparse else None


def _replicate(name: str, embedding: NGramEmbedding, group: "dist.ProcessGroup") -> None:
    table, device = embedding.weight, embedding.hasher.primes.device
    if table.is_meta or hasattr(table, "device_mesh"):
        raise ValueError(
            f"prepare_distributed: expected {name} to hold its whole table, but it is on the "
            "meta device or inside FSDP2"
        )
    if embedding.pin_memory and table.dtype == torch.float64:
        raise TypeError(f"prepare_distributed: {name} is in host memory, so it can't be float64")
    for piece in torch.split(table.detach(), max(1, _BROADCAST_VALUES // embedding.head_dim)):
        moved = piece.to(device)
        dist.broadcast(moved, group=group, group_src=0)
        piece.copy_(moved)
    average = functools.partial(_averaged, group=group, device=device)
    if (hook := getattr(table, AVERAGING, None)) is not None:
        hook.remove()
    if embedding.pin_memory:
        # A host tensor's hook runs on another thread than DDP's, so their collectives would race.
        embedding._after_backward = lambda gradients, _: (average(gradients[0]), *gradients[1:])
        setattr(table, AVERAGING, None)
    else:
        # A frozen table may train later, but torch refuses it a hook.
        trains = table.requires_grad
        setattr(table, AVERAGING, table.requires_grad_().register_hook(average))  # type: ignore[no-untyped-call]
        table.requires_grad_(trains)


def _averaged(gradient: Tensor, group: "dist.ProcessGroup", device: torch.device) -> Tensor:
    """All ranks' entries in rank order, so that every copy of the table takes the same step."""
    if not gradient.is_sparse:
        raise RuntimeError("a sparse table got a dense gradient: use its weight nowhere else")
    rows, places = torch.unique(sparse_indices(gradient)[0].to(device), return_inverse=True)
    sums = summed_by_row(places, sparse_values(gradient).to(device), len(rows)).div_(group.size())
    counts = _joined(rows.new_tensor([len(rows)]), [1] * group.size(), group).tolist()
    rows, sums = (_joined(part, counts, group).to(gradient.device) for part in (rows, sums))
    return sparse_tensor(rows[None], sums, gradient.shape)


def _joined(entries: Tensor, counts: list[int], group: "dist.ProcessGroup") -> Tensor:
    """gloo gathers only equal shapes, so each rank pads its entries."""
    padded = entries.new_zeros(max(1, *counts), *entries.shape[1:])
    padded[: len(entries)] = entries
    parts = [torch.empty_like(padded) for _ in counts]
    dist.all_gather(parts, padded, group)
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
