"""The experts of a mixture-of-experts layer."""

from typing import Any

import torch
from torch import Tensor

from hotops.nn._distributed import any_dtensor
from hotops.nn._distributed._layout import Layout, as_meta

_ops = torch.ops.hotops


def moe(
    input: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    gated: bool = True,
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> Tensor:
    """Each token's sum of its chosen experts' outputs, times their `expert_weights`.

    `input` is [..., features], and `expert_ids` and `expert_weights` are [..., choices]. An id
    equal to the number of experts chooses none. `gate_up_weight` is [experts, 2 * intermediate,
    features] and `down_weight` is [experts, features, intermediate]. Pass `weight.mT` for a weight
    that is stored the other way round.

    An expert computes `down(activation(gate) * up)`, where gate and up are the halves of its first
    projection or, if `interleaved`, its even and odd columns. Unless `gated`, it computes
    `down(activation(up))`. `limit` clamps the gate from above and up from both sides, `up_offset`
    is then added to up, and `alpha` makes SiLU `gate * sigmoid(alpha * gate)`.
    """
    tensors = input, gate_up_weight, down_weight, expert_ids, expert_weights
    options = activation, gated, interleaved, limit, alpha, up_offset
    if any_dtensor(*tensors, gate_up_bias, down_bias):
        return _on_shards((*tensors, gate_up_bias, down_bias), options)
    output: Tensor = _ops.moe.default(*tensors, gate_up_bias, down_bias, *options)
    return output


def _on_shards(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Tensor:
    """Each rank gathers all the experts for its tokens."""
    shape = _ops.moe.default(*map(as_meta, tensors), *options).shape
    input, gate_up, down, ids, weights, gate_up_bias, down_bias = tensors
    tokens = Layout([input], [-1])
    every_dim = range(-max(input.dim(), 3), 0)
    matrices = tokens.local(gate_up, every_dim), tokens.local(down, every_dim)
    biases = tokens.local(gate_up_bias, every_dim), tokens.local(down_bias, every_dim)
    routing = tokens.local(ids), tokens.local(weights)
    output = _ops.moe.default(tokens.local(input), *matrices, *routing, *biases, *options)
    return tokens.result(output, shape)
