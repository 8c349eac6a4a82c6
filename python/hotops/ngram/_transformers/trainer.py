"""Lets transformers' Trainer measure, clip and average sparse gradients."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from hotops.ngram._distributed._prepare import prepare_distributed
from hotops.optim._clip import clip_grad_norm_


def prepare_trainer(trainer: Any) -> None:
    """Makes a `Trainer`, or a subclass's instance, clip with `hotops.optim.clip_grad_norm_`.

    A model with a sparse table needs this even with `max_grad_norm=0`, as Trainer logs the norm.
    On several ranks, each must call it, as it also calls `prepare_distributed`.
    """
    accelerator = getattr(trainer, "accelerator", None)
    if accelerator is None:
        raise TypeError(f"prepare_trainer: expected a Trainer, but got {type(trainer).__name__}")
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        raise ValueError("prepare_trainer: FSDP and DeepSpeed need a dense table")
    if accelerator.num_processes > 1:
        prepare_distributed(trainer.model)

    def clip(parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        accelerator.unscale_gradients()
        return clip_grad_norm_(parameters, max_norm, norm_type)

    accelerator.clip_grad_norm_ = clip
