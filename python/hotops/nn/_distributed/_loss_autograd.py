"""The collectives of a cross-entropy whose vocabulary is sharded, and its autograd.

The arithmetic between the collectives is in csrc/ops/nn/sharded_loss.cpp.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

_ops = torch.ops.hotops

# reduction, ignore_index, label_smoothing, z_loss and softcap, as the helper ops take them.
OpOptions = tuple[int, int, float, float, float]


@dataclasses.dataclass(frozen=True)
class ClassShard:
    """This rank's classes, and the groups whose ranks hold the others."""

    first: int
    count: int
    groups: Sequence[dist.ProcessGroup]


def _all_reduce(
    values: Tensor, groups: Sequence[dist.ProcessGroup], op: Any = dist.ReduceOp.SUM
) -> Tensor:
    for group in groups if values.numel() else []:
        dist.all_reduce(values, op, group)
    return values


class SumOverRanks(torch.autograd.Function):
    """Every rank gets the sum, and in the backward pass the same upstream gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, groups: Sequence[dist.ProcessGroup]) -> Tensor:
        return _all_reduce(values.clone(), groups)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None


class TokenLosses(torch.autograd.Function):
    """Each token's loss, and its weight in a mean.

    `input` is this rank's logits or, with a `head`, the hidden states that make them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        head: Tensor | None,
        bias: Tensor | None,
        target: Tensor,
        class_weights: Tensor,
        shard: ClassShard,
        options: OpOptions,
    ) -> tuple[Tensor, Tensor]:
        operands = input, head, bias, target, class_weights
        statistics = _ops._sharded_loss_statistics(*operands, shard.first, *options)
        own_maximum = statistics[:, 0].clone(memory_format=torch.contiguous_format)
        maximum = _all_reduce(own_maximum, shard.groups, dist.ReduceOp.MAX)
        sums = _all_reduce(_ops._sharded_loss_sums(statistics, maximum), shard.groups)
        losses, row_terms, token_weights = _ops._sharded_loss_finish(
            maximum, sums, target, class_weights, *options
        )
        ctx.save_for_backward(row_terms, *operands)
        ctx.mark_non_differentiable(token_weights)
        ctx.shard, ctx.options = shard, options
        return losses, token_weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_losses: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        row_terms, input, head, *others = ctx.saved_tensors
        wanted = ctx.needs_input_grad[:3]
        grad_input, grad_head, grad_bias = _ops._sharded_loss_backward(
            grad_losses, row_terms, input, head, *others, ctx.shard.first, wanted, *ctx.options
        )
        if head is not None and grad_input is not None:
            grad_input = _all_reduce(grad_input, ctx.shard.groups).to(input.dtype)
        return grad_input, grad_head, grad_bias, None, None, None, None
