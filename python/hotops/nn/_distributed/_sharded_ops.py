"""Every op but cross-entropy on DTensors: each rank runs the kernel on its own shard."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hotops._private_api import is_strided_shard
from hotops.nn._distributed import any_dtensor
from hotops.nn._distributed._layout import Layout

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
    _ops.softmax.default(_as_meta(input), dim, dtype, is_causal, scale)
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
    _ops.apply_rotary.default(*map(_as_meta, (q, k, cos, sin)), interleaved)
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


def linear_log_probs(
    input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, *options: object
) -> list[Tensor]:
    op = _ops.linear_log_probs.default
    op(*map(_as_meta, (input, weight, target, bias)), *options)
    layout = Layout([input], [-1])
    head = layout.local(input), _whole(layout, weight)
    outputs = op(*head, _local_tokens(layout, target), _whole(layout, bias), *options)
    return [layout.result(output, target.shape) for output in outputs]


def linear_kl_div(
    input: Tensor,
    weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    bias: Tensor | None,
    teacher_bias: Tensor | None,
    mask: Tensor | None,
    reduction: str,
    *options: object,
) -> list[Tensor]:
    op = _ops.linear_kl_div.default
    tensors = input, weight, teacher_input, teacher_weight, bias, teacher_bias, mask
    op(*map(_as_meta, tensors), reduction, *options)
    layout = Layout([input], [-1])
    local_mask = _local_tokens(layout, mask)
    loss, *entropy = op(
        layout.local(input),
        _whole(layout, weight),
        layout.local(teacher_input.detach()),
        _whole(layout, teacher_weight.detach()),
        _whole(layout, bias),
        _whole(layout, None if teacher_bias is None else teacher_bias.detach()),
        local_mask,
        "none" if reduction == "none" else "sum",
        *options,
    )
    tokens = input.shape[:-1]
    loss = layout.result(loss, tokens) if reduction == "none" else _total(layout, loss)
    if reduction not in ("none", "sum"):
        if mask is None:
            loss = loss / max(tokens.numel(), 1)
        else:
            loss = loss / _total(layout, local_mask.count_nonzero()).clamp(min=1)
    return [loss, *(layout.result(values, tokens) for values in entropy)]


def _whole(layout: Layout, parameter: Tensor | None) -> Any:
    """All of a head's weight or bias, whose dims are not those of the tokens."""
    return layout.local(parameter, [-2, -1])


def _local_tokens(layout: Layout, values: Tensor | None) -> Any:
    """This rank's part of a tensor that has a value for each token."""
    return None if values is None else layout.local(values.unsqueeze(-1)).squeeze(-1)


def _total(layout: Layout, value: Tensor) -> Tensor:
    """The sum of a scalar over the shards, replicated."""
    shards = [p if p.is_replicate() else dist.tensor.Shard(0) for p in layout.placements]
    values = layout.spread(value.unsqueeze(0), shards)
    return values.redistribute(placements=[dist.tensor.Replicate()] * len(shards)).sum()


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


def _as_meta(tensor: Tensor | None) -> Tensor | None:
    """A meta tensor of the global shape. Checking the arguments with it makes all ranks raise."""
    return None if tensor is None else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
