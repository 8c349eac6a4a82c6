"""Notices a loss that reads padding which was dropped, by the gradient that it sends there.

That is a second loss on the output of a call with labels, which nothing announces.
"""

import warnings

import torch
from torch import Tensor

from hotops._patch._transfers import Array, HostCopy

_MESSAGE = (
    "A loss has read logits of padding, which the patched model had skipped, so that step's loss "
    "and gradients were not the plain model's. The model computes its padding from now on. "
    "To have it do so from the start, call hotops.patch(model, keep_logits=True)."
)


class Misreads:
    """A model's record. It is looked at in the next padded call, which waits for the GPU anyway."""

    def __init__(self) -> None:
        self._pending: list[tuple[HostCopy, Array]] = []
        self._has_any = False

    def watch(self, hidden: Tensor, dropped: Array) -> None:
        """`hidden` is the last layer's result, with its padding restored."""

        def record(grad: Tensor | None) -> None:
            if grad is not None:
                largest = torch.linalg.vector_norm(grad.detach().flatten(2), torch.inf, dim=2)
                self._pending.append((HostCopy(largest > 0), dropped))

        if hidden.requires_grad:
            hidden.register_hook(record)  # type: ignore[no-untyped-call]

    def has_any(self) -> bool:
        pending, self._pending = self._pending, []
        if not self._has_any and any((copy.read() & dropped).any() for copy, dropped in pending):
            self._has_any = True
            warnings.warn(_MESSAGE, stacklevel=2)
        return self._has_any
