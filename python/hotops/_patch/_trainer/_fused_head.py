"""The forward that TRL gives a model for SFT, DPO, KTO, GRPO and RLOO, with our head in it.

TRL's own code still runs, as a copy in which its autograd function means our op.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from hotops._patch._trainer import _forwards
from hotops._patch._trainer._code import CannotFollow, rebound
from hotops._patch._trainer._forwards import Link
from hotops._patch._trainer._kernels import LogProbs, skips_unscored_tokens
from hotops._patch._trainer._probe import check_agreement, sample
from hotops._patch._varlen import skip_padding

FUSED_HEAD = "fused_lm_head"  # The keyword by which a call asks for it.

_FUNCTION = "_ChunkedLogProbFunction"
# With another keyword, the forward might read hidden states that no label scores.
_KEYWORDS = {FUSED_HEAD, "labels", "shift_labels", "num_items_in_batch"}
_KEYWORDS |= {"support_ids", "score_ids", "router_aux_loss_coef"}


def replace_fused_head(model: nn.Module, expects_sum: bool) -> None:
    """`expects_sum` says that the loss probably weighs all tokens alike, which is cheaper."""
    owners = [m for m in model.modules() if any(map(_forwards.is_trl_head, _forwards.links(m)))]
    if not owners:
        raise CannotFollow("the model has a forward that hotops does not know")
    for owner in owners:
        _forwards.replace_links(owner, functools.partial(_with_our_head, expects_sum))


def _with_our_head(expects_sum: bool, theirs: Any) -> Link | None:
    if not _forwards.is_trl_head(theirs):
        return None
    if unknown := theirs.__kwdefaults__.keys() - _KEYWORDS:
        raise CannotFollow(f"its forward takes {min(unknown)}, which hotops does not know")
    if _FUNCTION not in theirs.__globals__:
        raise CannotFollow(f"its forward does not use {_FUNCTION}")
    log_probs = _checked(theirs.__globals__[_FUNCTION])
    log_probs.expects_sum = expects_sum
    ours = rebound(theirs, {_FUNCTION: log_probs, "_use_triton": skips_unscored_tokens})

    def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get(FUSED_HEAD):
            return theirs(model, *args, **kwargs)
        with skip_padding(_scored(kwargs.get("labels"), kwargs.get("shift_labels"))):
            return ours(model, *args, **kwargs)

    return _forwards.mark(functools.wraps(theirs)(forward), theirs)


def _scored(labels: Any, shift_labels: Tensor | None) -> Tensor:
    """The positions whose hidden state the head reads. One may be padding, before a first token."""
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    return shift_labels != -100


def _checked(theirs: Any) -> LogProbs:
    ours = LogProbs(theirs)

    def call(function: Any, hidden: Tensor, weight: Tensor, bias: Tensor) -> Any:
        targets = torch.arange(6, device="cpu")
        outputs = "log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
        return function.apply(
            hidden, weight, bias, targets, 0.7, 4, 3.0, 0.5, outputs, None, None, 6
        )

    operands = [sample(6, 8, seed=0), sample(7, 8, seed=0), sample(7, seed=1)]
    check_agreement(theirs.__name__, call, theirs, ours, operands)
    return ours
