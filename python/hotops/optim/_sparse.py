"""Helpers for sparse gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hotops._private_api import unchecked_sparse_coo_tensor
from hotops.optim import _fake  # noqa: F401  (defines the ops and their fake kernels)


def sparse_tensor(
    indices: Tensor, values: Tensor, shape: Sequence[int], *, is_coalesced: bool = False
) -> Tensor:
    tensor: Tensor = unchecked_sparse_coo_tensor(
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


def summed_by_row(rows: Tensor, values: Tensor, row_count: int) -> Tensor:
    """Adds each of `values` to its row of a [row_count, dim] tensor, in a fixed order."""
    sums: Tensor = (
        torch.ops.aten.embedding_dense_backward(values, rows, row_count, -1, False)
        if values.dtype == torch.float64
        else torch.ops.hotops._dense_table_gradient(rows, values, row_count)
    )
    return sums
