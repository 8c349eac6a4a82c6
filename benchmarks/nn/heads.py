"""The peers of linear_log_probs and linear_kl_div. Each imports its library when it is called."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# TRL's own setting, which Liger gets too in place of its 4096.
CHUNK_CLASSES = 32768
LIGER_CHUNK_TOKENS = 2048


def eager_log_probs(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return -F.cross_entropy(F.linear(x, weight).float(), targets, reduction="none")


def trl_log_probs(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    from trl.kernels import ChunkedLogProbFunction

    options = 1.0, CHUNK_CLASSES, None, 1.0, ()
    return ChunkedLogProbFunction.apply(x, weight, None, targets, *options)[0]


def liger_log_probs(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """On Hopper this needs the `liger-kernel[cutedsl]` extra."""
    from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction

    return -LigerFusedLinearScaledCrossEntropyFunction.apply(x, weight, targets)


def liger_grpo_log_probs(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The head of Liger's GRPO loss."""
    from liger_kernel.chunked_loss.fused_linear_ppo import _ChunkedSelectiveLogProbFunction

    return _ChunkedSelectiveLogProbFunction.apply(x, weight, targets, None, 1.0, CHUNK_CLASSES)


def eager_divergence(beta: float, x: Tensor, weight: Tensor, *teacher: Tensor) -> Tensor:
    log_s, log_t = (F.linear(*head).float().log_softmax(-1) for head in ((x, weight), teacher))

    def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
        return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)

    if beta == 0:
        return kl(log_t, log_s)
    log_m = torch.logaddexp(log_s + math.log1p(-beta), log_t + math.log(beta))
    return beta * kl(log_t, log_m) + (1 - beta) * kl(log_s, log_m)


def trl_divergence(beta: float, x: Tensor, weight: Tensor, *teacher: Tensor) -> Tensor:
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    return ChunkedDivergenceFunction.apply(x, weight, None, *teacher, None, beta)[0].mean()


def liger_divergence(beta: float, *heads: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_jsd

    return liger_fused_linear_jsd(*heads, jsd_beta=beta)


def liger_compiled_divergence(beta: float, *heads: Tensor) -> Tensor:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    loss = LigerFusedLinearJSDLoss(
        weight_hard_loss=0.0, weight_soft_loss=1.0, beta=beta, chunk_size=LIGER_CHUNK_TOKENS
    )
    labels = heads[0].new_zeros(len(heads[0]), dtype=torch.int64)
    return loss(*heads, labels)
