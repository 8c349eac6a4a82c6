"""The methods that give one of TRL's `DistillationTrainer`s our divergence."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from hotops._patch._stock import home_of
from hotops._patch._trainer._code import CannotFollow, rebound
from hotops._patch._trainer._forwards import Link
from hotops._patch._trainer._kernels import SummedDivergence, skips_unscored_tokens
from hotops._patch._trainer._probe import check_agreement, sample
from hotops._patch._varlen import skip_padding

DIVERGENCE_LOSS = "_chunked_divergence_loss"

_FUNCTION = "ChunkedDivergenceFunction"
_BACKBONE_CALL = "_get_last_hidden_state"


def distillation_methods(trainer: Any) -> dict[str, Link]:
    compute_loss = _trl_method(trainer, "_compute_loss")
    theirs = compute_loss.__globals__.get(DIVERGENCE_LOSS)
    if _FUNCTION not in getattr(theirs, "__globals__", ()):
        raise CannotFollow(f"its loss does not use {_FUNCTION}")
    return {
        "_compute_loss": rebound(compute_loss, {DIVERGENCE_LOSS: _checked(theirs)}),
        _BACKBONE_CALL: _without_padding(_trl_method(trainer, _BACKBONE_CALL)),
    }


def _without_padding(theirs: Link) -> Link:
    signature = inspect.signature(theirs)
    if not {"attention_mask", "logits_to_keep"} <= signature.parameters.keys():
        raise CannotFollow(f"{_BACKBONE_CALL} takes other arguments than hotops knows")

    def call_backbone(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        mask = given["attention_mask"]
        # The position before each token of a completion. After an empty prompt, that is padding.
        completion = mask[:, 1:][:, -given["logits_to_keep"] :] != 0
        scored = nn.functional.pad(completion, (mask.shape[1] - completion.shape[1] - 1, 1))
        with skip_padding(scored):
            return theirs(*args, **kwargs)

    return call_backbone


def _trl_method(trainer: Any, name: str) -> Any:
    method: Any = getattr(type(trainer), name, None)
    if name in vars(trainer) or not home_of(inspect.unwrap(method)).startswith("trl."):
        raise CannotFollow(f"the trainer's {name} is not TRL's")
    return method


def _checked(theirs: Any) -> Link:
    divergence = SummedDivergence(theirs.__globals__[_FUNCTION])
    ours = rebound(theirs, {_FUNCTION: divergence, "_use_triton": skips_unscored_tokens})

    def call(loss: Link, hidden: Tensor, weight: Tensor, bias: Tensor, *, beta: float) -> Any:
        return loss(
            *(hidden, sample(2, 3, 4, seed=3), weight, sample(7, 4, seed=4)),
            completion_mask=torch.tensor([[1, 1, 0], [0, 1, 1]], device="cpu"),
            beta=beta,
            student_lm_head_bias=bias,
            teacher_lm_head_bias=sample(7, seed=5),
            student_logit_scale=0.5,
            teacher_logit_scale=1.5,
            student_final_logit_softcapping=3.0,
            teacher_final_logit_softcapping=4.0,
            temperature=0.7,
            vocab_size=6,
        )

    operands = [sample(2, 3, 8, seed=0), sample(7, 8, seed=1), sample(7, seed=2)]
    for beta in (0.0, 0.3, 1.0):
        check_agreement(DIVERGENCE_LOSS, functools.partial(call, beta=beta), theirs, ours, operands)
    return ours
