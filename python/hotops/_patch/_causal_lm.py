"""Causal language models run transformers' own forward, with our head and loss standing in."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hotops._patch._classes import recipe_of
from hotops._patch._head import can_fuse, fused_loss
from hotops._patch._proxy import Proxy
from hotops._patch._recipe import ModuleClass, Recipe, positional_names
from hotops._patch._skipped_logits import SKIPPED_LOGITS
from hotops._patch._stock import Function
from hotops._private_api import HF_LOSS_MODULE, is_exporting, loss_function_getter
from hotops.nn import functional
from hotops.nn._fast_path import is_ordinary, is_tracing


@dataclass(frozen=True)
class CausalLM(Recipe):
    """`softcaps`: the model applies its config's `final_logit_softcapping`."""

    softcaps: bool = False
    keep_logits: bool = False
    summary = "hotops's loss"

    def inlined(self, original: ModuleClass) -> list[Function]:
        return [
            Function(HF_LOSS_MODULE, "ForCausalLMLoss"),
            Function(HF_LOSS_MODULE, "fixed_cross_entropy"),
            Function(HF_LOSS_MODULE, "nn.functional.cross_entropy", "torch.nn.functional"),
        ]

    def forward(self, original: ModuleClass) -> Callable[..., Any]:
        stock_loss = importlib.import_module(HF_LOSS_MODULE).ForCausalLMLoss
        loss_of_model = loss_function_getter()
        labels_at = positional_names(original).index("labels")

        def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
            labels = args[labels_at] if len(args) > labels_at else kwargs.get("labels")
            # Not `self`: accelerate holds on to this function, through later patches and unpatches.
            recipe = recipe_of(model)
            if (
                labels is not None
                and isinstance(recipe, CausalLM)
                and loss_of_model(model) is stock_loss
            ):
                if not recipe.keep_logits and _needs_only_loss(model):
                    model = _WithoutLogits(model, recipe.softcaps)
                else:
                    model = _WithLogits(model)
            return original.forward(model, *args, **kwargs)

        return forward


def _needs_only_loss(model: Any) -> bool:
    if is_exporting() or is_tracing():  # Such a program can return only tensors.
        return False
    return model.training and torch.is_grad_enabled() and can_fuse(model.lm_head)


class _Uncapped(Proxy):
    final_logit_softcapping = None


class _WithLogits(Proxy):
    def loss_function(self, logits: Tensor, labels: Tensor, vocab_size: int, **kwargs: Any) -> Any:
        if not is_ordinary(logits):
            return self._wrapped.loss_function(logits, labels, vocab_size, **kwargs)

        def loss_of(target: Tensor, finish: Callable[[Tensor], Tensor], **options: Any) -> Tensor:
            return finish(_float32_loss(logits.flatten(0, -2), target.to(logits.device), **options))

        return _next_token_loss(loss_of, labels, **kwargs)


class _WithoutLogits(Proxy):
    """Puts the head off until the loss is asked for. Any other use of the logits raises."""

    def __init__(self, model: Any, softcaps: bool) -> None:
        super().__init__(model)
        self._softcap = model.config.final_logit_softcapping if softcaps else None
        self.config = _Uncapped(model.config)

    def lm_head(self, hidden: Tensor) -> object:
        self._hidden = hidden
        return SKIPPED_LOGITS

    def loss_function(self, logits: object, labels: Tensor, vocab_size: int, **kwargs: Any) -> Any:
        def loss_of(**options: Any) -> Tensor:
            return fused_loss(self._wrapped.lm_head, self._hidden, softcap=self._softcap, **options)

        return _next_token_loss(loss_of, labels, **kwargs)


def _float32_loss(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    if logits.dtype not in (torch.float16, torch.bfloat16):
        return functional.cross_entropy(logits, target, **options).float()
    # Under autocast the op returns float32 from 16-bit logits, which it reads as they are.
    with torch.autocast(logits.device.type, logits.dtype):
        return functional.cross_entropy(logits, target, **options)


def _next_token_loss(
    loss_of: Callable[..., Tensor],
    labels: Tensor,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **model_arguments: Any,
) -> Tensor:
    """Takes the options of transformers' loss."""
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    reduction = "mean" if num_items_in_batch is None else "sum"

    def finish(loss: Tensor) -> Tensor:
        if isinstance(num_items_in_batch, Tensor):
            return loss / num_items_in_batch.to(loss.device)
        return loss if num_items_in_batch is None else loss / num_items_in_batch

    return loss_of(
        target=shift_labels.flatten(), finish=finish, ignore_index=ignore_index, reduction=reduction
    )
