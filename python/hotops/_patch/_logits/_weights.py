"""Notices that a head's weight has changed since its logits were deferred."""

import torch
from torch import Tensor

from hotops._patch._transfers import is_capturing
from hotops._private_api import assert_async, tensor_version

_CURE = "or call hotops.patch(model, keep_logits=True)."
_CHANGED = (
    "These logits were not computed in the forward pass, and the head's weight has changed since. "
    f"Read them before the optimizer's step, {_CURE}"
)
_CAPTURED = (
    "These logits were not computed in the CUDA graph that holds their forward pass. "
    f"Read them during the capture, {_CURE}"
)
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class WatchedWeight:
    """The version counter misses fused optimizers and writes to `.data`. A checksum sees them."""

    def __init__(self, weight: Tensor, *, has_version: bool) -> None:
        self.weight = weight
        self.version = tensor_version(weight) if has_version and not weight.is_inference() else None
        self.checksum: Tensor | None = None

    def take_checksum(self) -> None:
        weight, size = self.weight, self.weight.element_size()
        # Eager mode would sum narrower integers by way of a 64-bit copy of the whole weight.
        is_aligned = not torch.compiler.is_compiling() and weight.stride(1) == 1
        if is_aligned:
            counts = weight.shape[1], weight.stride(0), weight.storage_offset()
            is_aligned = all(count * size % 8 == 0 for count in counts)
        self.word_size = 8 if is_aligned else size
        self.is_captured = is_capturing(weight)
        self.checksum = self._row_sums()

    def check(self, *, wait: bool) -> None:
        """Without `wait`, a change that only the checksum shows trips an assertion on the GPU."""
        if torch.compiler.is_compiling():
            wait = False
        elif self.version is not None and self.version != tensor_version(self.weight):
            raise RuntimeError(_CHANGED)
        if self.checksum is None:
            return
        if self.is_captured and not is_capturing(self.weight):
            raise RuntimeError(_CAPTURED)
        if self.weight.device != self.checksum.device:
            raise RuntimeError(_CHANGED)
        is_same = (self._row_sums() == self.checksum).all()
        if not wait or self.is_captured:
            assert_async(is_same, _CHANGED)
        elif not is_same:
            raise RuntimeError(_CHANGED)

    def _row_sums(self) -> Tensor:
        """Of the bits: an integer sum is exact in any order, and misses no small update."""
        return self.weight.detach().view(_INTEGERS[self.word_size]).sum(1)
