"""Gradient clipping that also takes sparse gradients."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hotops._private_api import sparse_indices, sparse_nnz, sparse_values
from hotops.optim import _fake  # noqa: F401  (defines the ops and their fake kernels)
from hotops.optim._row_shard import Shard, shard_of
from hotops.optim._sparse import sparse_tensor


def clip_grad_norm_(
    params: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_` for dense and sparse gradients together.

    A sparse gradient counts with its repeated rows summed, as its dense form would. Returns the
    norm before clipping, which covers all ranks' parts of sharded tables and of DTensors.
    """
    params = [params] if isinstance(params, Tensor) else list(params)
    graded = [(p, p.grad) for p in params if p.grad is not None]
    sparse = {p: gradient for p, gradient in graded if gradient.is_sparse}
    # torch can't take DTensors and plain tensors, or two meshes, in one call.
    by_mesh: dict[object, dict[Tensor, Tensor]] = {}
    for parameter, gradient in graded:
        if not gradient.is_sparse:
            by_mesh.setdefault(getattr(gradient, "device_mesh", None), {})[parameter] = gradient
    norm_type = float(norm_type)
    if norm_type < 0 and any(sparse_nnz(g) or shard_of(p) for p, g in sparse.items()):
        raise ValueError(
            f"clip_grad_norm_: expected norm_type >= 0 for sparse gradients, but got {norm_type}"
        )
    with torch.no_grad():
        parts: list[Tensor] = []
        for mesh, dense in by_mesh.items():
            if mesh is None or (len(by_mesh) == 1 and not sparse):
                parts += dense.values()
            else:
                parts.append(_norm_of_dtensors(list(dense.values()), norm_type, foreach))
        for parameter, gradient in sparse.items():
            if (shard := shard_of(parameter)) is not None:
                parts.append(_shard_norms(gradient, shard, norm_type))
            elif sparse_nnz(gradient):
                parts.append(_row_norms(gradient, norm_type))
        norm = torch.nn.utils.get_total_norm(parts, norm_type, error_if_nonfinite, foreach)
        for dense in by_mesh.values():
            torch.nn.utils.clip_grads_with_norm_(list(dense), max_norm, norm, foreach)
        factor = (float(max_norm) / (norm + 1e-6)).clamp(max=1.0)
        for parameter, gradient in sparse.items():
            if sparse_nnz(gradient):
                parameter.grad = _scaled(gradient, factor)
    return norm


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    """A copy, because autograd lets the sparse gradients of a + b share their values."""
    values = torch.empty_like(sparse_values(gradient))
    # A 0-dim factor would be rounded to the dtype of 16-bit values, so give it one dim.
    torch.mul(sparse_values(gradient), factor.to(values.device)[None], out=values)
    return sparse_tensor(
        sparse_indices(gradient), values, gradient.shape, is_coalesced=gradient.is_coalesced()
    )


def _shard_norms(gradient: Tensor, shard: Shard, norm_type: float) -> Tensor:
    """The norm of each rank's block."""
    own = torch.zeros(1, dtype=torch.float32, device=gradient.device)
    if sparse_nnz(gradient):
        own = torch.linalg.vector_norm(_row_norms(gradient, norm_type), norm_type, keepdim=True)
    norms = [torch.empty_like(own) for _ in range(shard.group.size())]
    dist.all_gather(norms, own, shard.group)
    return torch.cat(norms)


def _norm_of_dtensors(gradients: list[Tensor], norm_type: float, foreach: bool | None) -> Tensor:
    norm: Any = torch.nn.utils.get_total_norm(gradients, norm_type, False, foreach)
    whole: Tensor = norm.full_tensor()
    return whole


def _row_norms(gradient: Tensor, norm_type: float) -> Tensor:
    sizes = gradient.shape[: gradient.sparse_dim()]
    rows, *inner_indices = sparse_indices(gradient)
    for size, index in zip(sizes[1:], inner_indices, strict=True):
        rows = rows * size + index
    values = sparse_values(gradient).reshape(len(rows), -1)
    if values.dtype == torch.float64:
        values = values.float()
    _, sums = torch.ops.hotops._merge_rows(rows, values, math.prod(sizes))
    norms: Tensor = torch.linalg.vector_norm(sums, norm_type, dim=1)
    return norms
