"""Gradient clipping that also takes sparse gradients."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

import hotops._native  # noqa: F401  (defines the ops)


def clip_grad_norm_(
    params: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_` for dense and sparse gradients together.

    A sparse gradient counts with its repeated rows summed, as its dense form would. Returns the
    norm before clipping.
    """
    params = [params] if isinstance(params, Tensor) else list(params)
    graded = [(p, p.grad) for p in params if p.grad is not None]
    dense = {p: gradient for p, gradient in graded if not gradient.is_sparse}
    sparse = {p: gradient for p, gradient in graded if gradient.is_sparse and gradient._nnz()}
    norm_type = float(norm_type)
    if sparse and norm_type < 0:
        raise ValueError(
            f"clip_grad_norm_: expected norm_type >= 0 for sparse gradients, but got {norm_type}"
        )
    with torch.no_grad():
        parts = [*dense.values(), *(_row_norms(g, norm_type) for g in sparse.values())]
        norm = torch.nn.utils.get_total_norm(parts, norm_type, error_if_nonfinite, foreach)
        torch.nn.utils.clip_grads_with_norm_(list(dense), max_norm, norm, foreach)
        factor = (float(max_norm) / (norm + 1e-6)).clamp(max=1.0)
        for parameter, gradient in sparse.items():
            parameter.grad = _scaled(gradient, factor)
    return norm


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    """A copy, because autograd lets the sparse gradients of a + b share their values."""
    values = torch.empty_like(gradient._values())
    # Given a dimension, the factor keeps its precision beside 16-bit values.
    torch.mul(gradient._values(), factor.to(values.device)[None], out=values)
    # torch.sparse_coo_tensor would warn about invariants, even when told not to check them.
    scaled: Tensor = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors(
        gradient.sparse_dim(),
        gradient.dense_dim(),
        gradient.shape,
        gradient._indices(),
        values,
        dtype=values.dtype,
        layout=gradient.layout,
        device=values.device,
        is_coalesced=gradient.is_coalesced(),
    )
    return scaled


def _row_norms(gradient: Tensor, norm_type: float) -> Tensor:
    sizes = gradient.shape[: gradient.sparse_dim()]
    rows, *inner_indices = gradient._indices()
    for size, index in zip(sizes[1:], inner_indices, strict=True):
        rows = rows * size + index
    values = gradient._values().reshape(len(rows), -1)
    if values.dtype == torch.float64:
        values = values.float()
    _, sums = torch.ops.hotops._merge_rows(rows, values, math.prod(sizes))
    norms: Tensor = torch.linalg.vector_norm(sums, norm_type, dim=1)
    return norms
