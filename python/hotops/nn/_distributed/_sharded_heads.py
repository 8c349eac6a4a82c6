"""linear_log_probs and linear_kl_div on DTensors: each rank gathers the head for its tokens."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hotops.nn._distributed._layout import Layout, as_meta

_ops = torch.ops.hotops


def linear_log_probs(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    reduction: str,
    *options: Any,
) -> list[Tensor]:
    op = _ops.linear_log_probs.default
    op(*map(as_meta, (input, weight, target, bias)), reduction, *options)
    tokens = _Tokens(input, reduction)
    local_target = tokens.local_values(target)
    head = tokens.local(input), tokens.whole(weight)
    outputs = op(*head, local_target, tokens.whole(bias), tokens.local_reduction, *options)
    ignore_index = options[3]
    return tokens.results(outputs, local_target != ignore_index)


def linear_kl_div(
    input: Tensor,
    weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    bias: Tensor | None,
    teacher_bias: Tensor | None,
    mask: Tensor | None,
    reduction: str,
    *options: Any,
) -> list[Tensor]:
    op = _ops.linear_kl_div.default
    tensors = input, weight, teacher_input, teacher_weight, bias, teacher_bias, mask
    op(*map(as_meta, tensors), reduction, *options)
    tokens = _Tokens(input, reduction)
    x = tokens.local(input)
    counted = (
        x.new_ones(x.shape[:-1], dtype=torch.bool) if mask is None else tokens.local_values(mask)
    )
    heads = x, tokens.whole(weight), tokens.local(teacher_input), tokens.whole(teacher_weight)
    biases = tokens.whole(bias), tokens.whole(teacher_bias)
    return tokens.results(op(*heads, *biases, counted, tokens.local_reduction, *options), counted)


class _Tokens(Layout):
    """How the input's tokens are sharded. Its features are gathered."""

    def __init__(self, input: Tensor, reduction: str) -> None:
        super().__init__([input], [-1])
        self.reduction = reduction
        self.local_reduction = "none" if reduction == "none" else "sum"

    def whole(self, parameter: Tensor | None) -> Any:
        """All of a head's weight or bias, whose dims are not those of the tokens."""
        return self.local(parameter, [-2, -1])

    def local_values(self, values: Tensor) -> Any:
        """This rank's part of a tensor that has a value for each token."""
        return self.local(values.unsqueeze(-1)).squeeze(-1)

    def results(self, outputs: list[Tensor], counted: Tensor) -> list[Tensor]:
        """The reduction applies to the first output."""
        if self.reduction == "none":
            return [self.result(output, self.shape[:-1]) for output in outputs]
        total = self._total(outputs[0])
        if self.reduction != "sum":
            total = total / self._total(counted.count_nonzero()).clamp(min=1)
        return [total, *(self.result(output, self.shape[:-1]) for output in outputs[1:])]

    def _total(self, value: Tensor) -> Tensor:
        """The sum of a scalar over the shards, replicated."""
        shards = [p if p.is_replicate() else dist.tensor.Shard(0) for p in self.placements]
        total: Any = self.spread(value.unsqueeze(0), shards).sum()
        return total.redistribute(placements=[dist.tensor.Replicate()] * len(shards))  # type: ignore[no-any-return]
