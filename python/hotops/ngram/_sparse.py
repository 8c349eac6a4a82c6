"""Helpers for sparse gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from hotops.ngram._shard import shard_of


def sparse_tensor(
    indices: Tensor, values: Tensor, shape: Sequence[int], *, is_coalesced: bool = False
) -> Tensor:
    # torch.sparse_coo_tensor would warn about invariants, even when told not to check them.
    tensor: Tensor = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors(
        len(indices),
        values.dim() - 1,
        shape,
        indices,
        values,
        dtype=values.dtype,
        layout=torch.sparse_coo,
        device=values.device,
        is_coalesced=is_coalesced,
    )
    return tensor


def is_inside_ddp(table: Tensor) -> bool:
    """Whether the DDP whose forward pass is running holds this table, unprepared."""
    wrapper = DistributedDataParallel._active_ddp_module
    if wrapper is None:
        return False
    if hasattr(table, "_ddp_ignored") or shard_of(table) is not None:
        return any(table is p for p in wrapper._module_parameters)
    # DDP ignores by name, so also a prepared table's copy or replacement, which nothing averages.
    return any(table is p for p in wrapper.parameters())


def summed_by_row(rows: Tensor, values: Tensor, row_count: int) -> Tensor:
    """[row_count, dim], with the same bits every run."""
    sums: Tensor = (
        torch.ops.aten.embedding_dense_backward(values, rows, row_count, -1, False)
        if values.dtype == torch.float64
        else torch.ops.hotops._dense_table_gradient(rows, values, row_count)
    )
    return sums
