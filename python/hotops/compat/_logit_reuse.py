"""A cross-entropy that stores the gradient in the logits' memory when nothing else can read it.

The forward pass cannot know that: its caller may still hold the logits. So it leaves them intact,
and the backward pass overwrites them if by then it is the only owner of their storage.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hotops._private_api import is_graph_retained, is_in_func_transform, is_sole_storage_owner
from hotops.nn import functional
from hotops.nn._fast_path import is_eager_training


def cross_entropy_reusing_logits(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    """`functional.cross_entropy` of [tokens, classes] logits."""
    if (
        is_eager_training(logits)
        and logits.grad_fn is not None
        and not target.is_floating_point()
        and not is_in_func_transform()
        and forward_ad.unpack_dual(logits).tangent is None  # type: ignore[no-untyped-call]
    ):
        loss: Tensor = _ReusingLoss.apply(logits, target, options)[0]  # type: ignore[no-untyped-call]
        return loss
    return functional.cross_entropy(logits, target, **options)


class _ReusingLoss(torch.autograd.Function):
    """Saves a detached alias of the logits, so that every other reference counts as another owner.

    A double backward needs the logits with their history. For that there is a second output, zeros
    that take no memory and pass their gradient on to the logits.
    """

    @staticmethod
    def forward(
        context: Any, logits: Tensor, target: Tensor, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        alias = logits.detach().requires_grad_()
        with torch.enable_grad():
            loss = functional.cross_entropy(alias, target, **options)
        zeros = logits.new_zeros(()).expand_as(logits)
        context.save_for_backward(alias, target, loss, zeros)
        context.set_materialize_grads(False)
        context.options = options
        return loss.detach().clone(), zeros

    @staticmethod
    def backward(
        context: Any, grad_loss: Tensor | None, grad_zeros: Tensor | None
    ) -> tuple[Tensor | None, None, None]:
        if grad_loss is None:
            return grad_zeros, None, None
        logits, target, loss, zeros = context.saved_tensors
        create_graph, retain_graph = torch.is_grad_enabled(), is_graph_retained()
        overwrites = not (create_graph or retain_graph) and is_sole_storage_owner(logits)
        if overwrites or create_graph:
            # Autocast, as in the forward pass, gives a float32 loss of 16-bit logits.
            widens = loss.dtype != logits.dtype
            autocast = torch.autocast(logits.device.type, logits.dtype if widens else None, widens)
            with torch.enable_grad(), autocast:
                logits = logits.detach() + zeros if create_graph else logits
                loss = functional.cross_entropy(
                    logits, target, overwrite_logits=overwrites, **context.options
                )
        (gradient,) = torch.autograd.grad(loss, logits, grad_loss, retain_graph, create_graph)
        return gradient if grad_zeros is None else gradient + grad_zeros, None, None
