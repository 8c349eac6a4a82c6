"""Per-token log-probabilities whose gradients were computed early, for their sum.

SFT sums them. The gradients of a sum can be computed in the forward pass, which saves computing
the logits again. The backward pass checks that the loss did weigh all tokens alike.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class TermsOfSum(torch.autograd.Function):
    """Returns `terms`, which have no gradient, as a function of their sum, `total`.

    If the terms turn out to have different weights, `again(*operands)` computes them anew.
    """

    @staticmethod
    def forward(
        ctx: Any, total: Tensor, terms: Tensor, again: Callable[..., Tensor], *operands: Any
    ) -> Tensor:
        ctx.again = again
        ctx.save_for_backward(*operands)
        return terms.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needed, has_graph = ctx.needs_input_grad[3:], torch.is_grad_enabled()
        # This waits for the GPU, which TRL has just done for its metrics.
        if not has_graph and (gradient == gradient[:1]).all():
            return gradient[:1].sum(), None, None, *(None for _ in needed)
        with torch.enable_grad(), torch.autocast(gradient.device.type, enabled=False):
            # The aliases keep a weight that is tied to the embedding from being counted twice.
            operands: list[Any] = [
                each if each is None else each[...] for each in ctx.saved_tensors
            ]
            terms = ctx.again(*operands)
        wanted = [each for each, is_needed in zip(operands, needed, strict=True) if is_needed]
        found = iter(torch.autograd.grad(terms, wanted, gradient, create_graph=has_graph))
        return None, None, None, *(next(found) if each else None for each in needed)
