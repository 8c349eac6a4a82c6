"""The heads of post-training: per-token log-probabilities, and distillation."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.nn._distributed import _sharded_heads, any_dtensor

_ops = torch.ops.hotops


class TokenStatistics(NamedTuple):
    """Metrics of each token's distribution p = softmax(z). They have no gradient."""

    is_top1: Tensor  # whether argmax(z) is the target
    mean_logits: Tensor  # mean(z)
    log_sum_sq_probs: Tensor  # log(sum(p²))
    log_probs: Tensor  # log(p[target]), also when the op reduces it


def stable_head(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The head's parameters, for a backward pass that computes the logits again.

    It gets the same logits even if the parameters' `.data` has been assigned to since.
    """
    if torch.compiler.is_compiling():
        return weight, bias
    return weight[...], bias.clone() if isinstance(bias, Tensor) else bias


def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    ignore_index: int = -100,
    reduction: str = "none",
    return_entropy: bool = False,
    return_statistics: bool = False,
) -> Any:
    """Each token's log-probability of its target, without storing all the logits.

    `input` is [..., features] and `target` is [...]. The logits are multiplied by `logit_scale`,
    soft-capped, and then divided by `temperature`. Results are float32, and 0 where the target is
    ignored. A `reduction` of "sum" or "mean" applies to the log-probabilities alone.

    `return_entropy` and `return_statistics` make the result a tuple, and add to it, in this order,
    each token's differentiable entropy and a `TokenStatistics`.
    """
    options = temperature, softcap, logit_scale, ignore_index, return_entropy, return_statistics
    op = _sharded_heads.linear_log_probs
    if not any_dtensor(input, linear_weight, target, linear_bias):
        op = _ops.linear_log_probs.default
        linear_weight, linear_bias = stable_head(linear_weight, linear_bias)
    outputs = op(input, linear_weight, target, linear_bias, reduction, *options)
    results: list[Any] = [outputs[0], outputs[1]] if return_entropy else [outputs[0]]
    if return_statistics:
        results.append(TokenStatistics(outputs[-4], outputs[-3], outputs[-2], outputs[-1]))
    return results[0] if len(results) == 1 else tuple(results)


def linear_kl_div(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    beta: float = 0.0,
    reduction: str = "mean",
    linear_bias: Tensor | None = None,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    teacher_bias: Tensor | None = None,
    teacher_softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    return_entropy: bool = False,
) -> Any:
    """The divergence between a student's and a teacher's heads, without storing all the logits.

    It is KL(teacher || student) at `beta=0`, the reverse at 1, and the generalised Jensen-Shannon
    divergence between. Only tokens where `mask` is nonzero count. The loss is float32, and the
    teacher gets no gradient. `return_entropy` returns the loss and each token's student entropy.
    """
    student = softcap, logit_scale
    options = temperature, beta, *student, teacher_softcap, teacher_logit_scale, return_entropy
    op = _sharded_heads.linear_kl_div
    if not any_dtensor(
        input, linear_weight, teacher_input, teacher_weight, linear_bias, teacher_bias, mask
    ):
        op = _ops.linear_kl_div.default
        linear_weight, linear_bias = stable_head(linear_weight, linear_bias)
    heads = input, linear_weight, teacher_input, teacher_weight, linear_bias, teacher_bias
    outputs = op(*heads, mask, reduction, *options)
    return (outputs[0], outputs[1]) if return_entropy else outputs[0]
