"""Each token's loss from one rank's classes: what is exchanged, and what backward keeps."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

from hotops._native import _C
from hotops.nn._distributed._loss_blocks import Scorer

_CPU_BLOCK_LOGITS = 1 << 22
_GPU_BLOCK_LOGITS = 1 << 27
_BLOCK_CLASSES_UNIT = 256
_ALIGNED_CLASSES = 8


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


def _score(
    scorer: Scorer, shard: ClassShard, blocks: Iterable[tuple[Tensor, int]]
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's loss, top and softmax factor, from blocks of logits and their first classes."""
    ours = scorer.of_no_classes()
    for block in itertools.starmap(scorer.statistics, blocks):
        ours = ours.joined(block)
    top = _all_reduce(ours.top.clone(), shard.groups, dist.ReduceOp.MAX)
    ours = ours.raised_to(top)
    exp_sum, gap = _all_reduce(torch.stack([ours.exp_sum, ours.gap]), shard.groups)
    losses, factor = scorer.finish(top, exp_sum, gap)
    return losses, top, factor


class Summed(torch.autograd.Function):
    """The sum over ranks, each of which then gets the same upstream gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, groups: Sequence[dist.ProcessGroup]) -> Tensor:
        return _all_reduce(values.clone(), groups)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None


class LogitLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, scorer: Scorer, shard: ClassShard) -> Tensor:
        losses, top, factor = _score(scorer, shard, [(logits, shard.first)] if shard.count else [])
        # The scorer's tensors are saved so that a write to them before backward is an error.
        ctx.save_for_backward(logits, top, factor, scorer.target, scorer.class_weights)
        ctx.scorer, ctx.shard = scorer, shard
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        logits, top, factor, *_ = ctx.saved_tensors
        if not ctx.shard.count:
            return torch.zeros_like(logits), None, None
        return ctx.scorer.gradient(logits, ctx.shard.first, top, factor, upstream), None, None


class LinearLosses(torch.autograd.Function):
    """Makes the logits a block of classes at a time, and again in backward."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, head: Tensor, bias: Tensor | None, scorer: Scorer, shard: ClassShard
    ) -> Tensor:
        blocks = (
            (_logits(x, head[rows], bias, rows), shard.first + rows.start)
            for rows in _class_blocks(x, shard.count)
        )
        with torch.autocast(x.device.type, enabled=False):
            losses, top, factor = _score(scorer, shard, blocks)
        ctx.save_for_backward(x, head, bias, top, factor, scorer.target, scorer.class_weights)
        ctx.scorer, ctx.shard = scorer, shard
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, head, bias, top, factor, *_ = ctx.saved_tensors
        wants_x, wants_head, wants_bias, *_ = ctx.needs_input_grad
        grad_x = top.new_zeros(x.shape) if wants_x else None
        grad_head = head.new_empty(head.shape) if wants_head else None
        grad_bias = bias.new_empty(bias.shape) if wants_bias else None
        with torch.autocast(x.device.type, enabled=False):
            for rows in _class_blocks(x, ctx.shard.count):
                weight = head[rows].to(x.dtype)
                first = ctx.shard.first + rows.start
                gradient = ctx.scorer.gradient(
                    _logits(x, weight, bias, rows), first, top, factor, upstream
                )
                if grad_x is not None:
                    _add_product(grad_x, gradient, weight)
                if grad_head is not None:
                    grad_head[rows] = gradient.T @ x
                if grad_bias is not None:
                    grad_bias[rows] = gradient.sum(0, dtype=top.dtype)
                del gradient  # before the next block's is made
        if grad_x is not None:
            grad_x = _all_reduce(grad_x, ctx.shard.groups).to(x.dtype)
        return grad_x, grad_head, grad_bias, None, None


def _class_blocks(x: Tensor, classes: int) -> list[slice]:
    """Unaligned rows of logits make a GPU's products slow, so the odd classes are a block apart."""
    logits = _GPU_BLOCK_LOGITS if x.is_cuda else _CPU_BLOCK_LOGITS
    step = max(logits // max(len(x), 1) // _BLOCK_CLASSES_UNIT, 1) * _BLOCK_CLASSES_UNIT
    edges = {*range(0, classes, step), classes - classes % _ALIGNED_CLASSES, classes}
    return list(itertools.starmap(slice, itertools.pairwise(sorted(edges))))


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None, rows: slice) -> Tensor:
    return linear(x, weight.to(x.dtype), None if bias is None else bias[rows].to(x.dtype))


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """The total may be float32 beside 16-bit factors."""
    if total.dtype != left.dtype and _C.has_float32_output(left):
        torch.ops.aten.addmm.dtype_out(total, left, right, total.dtype, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))
