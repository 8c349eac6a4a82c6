"""Every op but the losses on DTensors: each rank runs the kernel on its own shard."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hotops._private_api import is_strided_shard
from hotops.nn._distributed import any_dtensor
from hotops.nn._distributed._layout import Layout, as_meta

_ops = torch.ops.hotops
_HEADS = -3
_SEED_LIMIT = 2**63
_SEED_STEP = 0x1E3779B97F4A7C15  # Large, so that consecutive seeds don't collide across shards.


def norm(
    op: Callable[..., Any],
    input: Tensor,
    shape: Sequence[int],
    parameters: Sequence[Tensor | None],
    *options: object,
) -> Tensor:
    layout = Layout([input], range(-len(shape), 0))
    return layout.result(op(layout.local(input), shape, *map(layout.local, parameters), *options))


def add_norm(
    op: Callable[..., Any],
    x: Tensor,
    residual: Tensor,
    shape: Sequence[int],
    parameters: Sequence[Tensor | None],
    *options: object,
) -> tuple[Tensor, Tensor]:
    layout = Layout([residual, x], range(-len(shape), 0))
    normed, total = op(
        layout.local(x), layout.local(residual), shape, *map(layout.local, parameters), *options
    )
    return layout.result(normed), layout.result(total)


def gelu(input: Tensor, approximate: str) -> Tensor:
    layout = Layout([input])
    return layout.result(_ops.gelu.default(layout.local(input), approximate), like=input)


def gated(op: Callable[..., Any], gate: Tensor, up: Tensor | None, *options: object) -> Tensor:
    if up is not None:
        layout = Layout([gate, up])
        return layout.result(op(layout.local(gate), layout.local(up), *options))
    layout = Layout([gate], [-1])
    output = op(layout.local(gate), None, *options)
    return layout.result(output, (*gate.shape[:-1], output.shape[-1]))


def softmax(
    input: Any, dim: int, dtype: torch.dtype | None, is_causal: bool, scale: float
) -> Tensor:
    _ops.softmax.default(as_meta(input), dim, dtype, is_causal, scale)
    whole_dims = [dim if dim < 0 else dim - input.dim()]
    if is_causal and any(is_strided_shard(placement) for placement in input.placements):
        whole_dims.append(-2)
    layout = Layout([input], whole_dims)
    scores = layout.local(input)
    # The kernel lets a shard's last query see every key, so slice off the keys that it must not.
    later = input.shape[-2] - layout.shard_end(-2) if is_causal else 0
    if later == 0:
        return layout.result(_ops.softmax.default(scores, dim, dtype, is_causal, scale))
    output = _ops.softmax.default(scores[..., :-later], dim, dtype, is_causal, scale)
    return layout.result(torch.nn.functional.pad(output, (0, later)))


def apply_rotary(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    _ops.apply_rotary.default(*map(as_meta, (q, k, cos, sin)), interleaved)
    if cos.dim() == 3:
        cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    of_q, of_k = Layout([q], [-1]), Layout([k], [-1])

    def rotate(layout: Layout, first: Tensor, second: Tensor) -> Any:
        tables = layout.local(cos, [_HEADS]), layout.local(sin, [_HEADS])
        return _ops.apply_rotary.default(first, second, *tables, interleaved)

    local_q, local_k = of_q.local(q), of_k.local(k)
    if of_q.mesh == of_k.mesh and of_q.placements == of_k.placements:
        local_q, local_k = rotate(of_q, local_q, local_k)
    else:
        local_q = rotate(of_q, local_q, local_q[:, :0])[0]
        local_k = rotate(of_k, local_k, local_k[:, :0])[0]
    return of_q.result(local_q, like=q), of_k.result(local_k, like=k)


def dropout(input: Tensor, p: float, seed: Any) -> Tensor:
    layout = Layout([input])
    if seed is None:
        seed = _shared_by_replicas(
            torch.randint(_SEED_LIMIT - 1, (1,), device=input.device), layout
        )
    elif any_dtensor(seed):
        seed = seed.full_tensor()
    if not seed.is_floating_point():  # The op itself refuses a floating-point seed.
        seed = seed ^ (layout.shard_number() * _SEED_STEP % _SEED_LIMIT)
    return layout.result(_ops.dropout.default(layout.local(input), p, seed))


def _shared_by_replicas(seed: Tensor, layout: Layout) -> Tensor:
    """Ranks are often seeded differently, yet replicas must stay equal."""
    same, largest = dist.tensor.Replicate(), dist.tensor.Partial("max")
    placements = [largest if placement.is_replicate() else same for placement in layout.placements]
    return layout.spread(seed, placements).full_tensor()
