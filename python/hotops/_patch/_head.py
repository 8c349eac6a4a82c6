"""The output layer, which can give the loss without ever holding all the logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hotops._patch._classes import active_recipe, recipe_of
from hotops._patch._recipe import ModuleClass, Recipe
from hotops._patch._stock import Function, torch_function
from hotops._private_api import output_hooks
from hotops.nn import functional
from hotops.nn._fast_path import is_ordinary, is_plain_linear


@dataclass(frozen=True)
class Head(Recipe):
    """Computes the loss inside the head's own call, where FSDP has gathered its weight."""

    summary = "fused with the loss"

    def inlined(self, original: ModuleClass) -> list[Function]:
        return [torch_function("linear")]

    def forward(self, original: ModuleClass) -> Callable[..., Any]:
        def forward(head: nn.Module, input: Tensor, **loss_arguments: Any) -> Any:
            if loss_arguments:
                return _linear_loss(head, input, **loss_arguments)
            return original.forward(head, input)

        return forward


def can_fuse(head: nn.Module) -> bool:
    """Whether the head is a linear layer whose logits nobody waits for."""
    if not isinstance(active_recipe(head), Head):
        return is_plain_linear(head)  # Resizing the vocabulary makes a new head.
    return "forward" not in head.__dict__ and all(map(_is_fsdp_hook, output_hooks(head)))


def fused_loss(head: nn.Module, hidden: Tensor, **loss_arguments: Any) -> Tensor:
    if recipe_of(head) is None:
        return _linear_loss(head, hidden, **loss_arguments)
    loss: Tensor = head(hidden, **loss_arguments)
    return loss


def _is_fsdp_hook(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp.")


def _linear_loss(
    head: Any,
    hidden: Tensor,
    *,
    target: Tensor,
    softcap: float | None,
    finish: Callable[[Tensor], Tensor],
    **options: Any,
) -> Tensor:
    """`finish` divides a sum before FSDP casts the head's output: float16 could not hold it."""
    hidden, target = hidden.flatten(0, -2), target.to(hidden.device)
    weight, bias = head.weight, head.bias
    if not (is_ordinary(weight) and is_ordinary(hidden)):
        logits = nn.functional.linear(hidden, weight, bias).float()
        if softcap is not None:
            logits = softcap * torch.tanh(logits / softcap)
        return finish(nn.functional.cross_entropy(logits, target, **options))
    loss = functional.linear_cross_entropy(
        hidden,
        weight,
        target,
        linear_bias=bias,
        softcap=softcap,
        out_dtype=torch.float32,
        **options,
    )
    return finish(loss)
