"""AdamW's step for DTensors. It goes through `torch.ops`, where other tensor subclasses see it."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hotops._native import _C
from hotops.optim import _fake  # noqa: F401  (defines the ops and their fake kernels)


def gradient_norm(groups: list[_C.AdamWLists], grad_scale: Tensor | None, /) -> Tensor:
    """Counts each shard and each replicated value once. Every rank gets the same bits."""
    for lists in groups:
        lists.grads = list(map(_placed_like, lists.grads, lists.params))
    gradients: list[Any] = [gradient for lists in groups for gradient in lists.grads]
    by_sharding: dict[tuple[Any, tuple[int, ...]], list[Tensor]] = {}
    for gradient in gradients:
        placements = getattr(gradient, "placements", ())
        dims = tuple(dim for dim, each in enumerate(placements) if not each.is_replicate())
        by_sharding.setdefault((gradient.device_mesh if dims else None, dims), []).append(gradient)
    norms: list[Tensor] = []
    for (mesh, dims), alike in by_sharding.items():
        parts = torch.ops.hotops._gradient_norm(_local_parts(alike), grad_scale)[None]
        for dim in dims:
            # An all-reduce might add in another order in each replica's group.
            parts = parts.to(mesh.device_type)
            gathered = [torch.empty_like(parts) for _ in range(mesh.size(dim))]
            dist.all_gather(gathered, parts, mesh.get_group(dim))
            parts = torch.cat(gathered)
        norms.append(parts.to(norms[0].device) if norms else parts)
    norm: Tensor = torch.linalg.vector_norm(torch.cat(norms))
    return norm


def update(lists: _C.AdamWLists, /, *options: Any) -> None:
    tensors = lists.params, lists.grads, lists.exp_avgs, lists.exp_avg_sqs, lists.max_exp_avg_sqs
    torch.ops.hotops._adamw(*map(_local_parts, tensors), lists.steps, lists.seeds, *options)
    torch.autograd.graph.increment_version(lists.params)


def _local_parts(tensors: Iterable[Any]) -> list[Tensor]:
    return [tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors]


def _placed_like(gradient: Any, parameter: Any) -> Any:
    """Under sequence parallelism, a replicated parameter's gradient is still a sum over ranks."""
    if not hasattr(parameter, "placements") or gradient.placements == parameter.placements:
        return gradient
    return gradient.redistribute(placements=parameter.placements)
