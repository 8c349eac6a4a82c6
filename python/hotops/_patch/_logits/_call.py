"""One call of a head's owner, and the family of lazy logits that it starts."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from hotops._patch._logits._weights import WatchedWeight
from hotops._patch._transfers import Array, HostCopy, is_capturing, may_read
from hotops._private_api import saved_tensor_hooks


class Deferred:
    """The values of one lazy tensor: a function of its parents' values, until that has run."""

    def __init__(self, compute: Callable[[], Tensor], layout: Tensor) -> None:
        self.compute: Callable[[], Tensor] | None = compute
        self.layout = layout  # A meta tensor with the shape, strides and dtype.
        self.value: Any = None
        self.is_bypassed = False  # Whether a fused loss sends its gradient around this tensor.

    def run(self) -> None:
        assert self.compute is not None
        value, layout = self.compute(), self.layout
        if value.stride() != layout.stride():
            value = value.new_empty_strided(layout.shape, layout.stride()).copy_(value)
        self.value, self.compute = value, None  # This lets go of the parents.


class Call:
    """`defers`: heads may return lazy logits. `traced`: they do so under torch.compile."""

    def __init__(
        self, *, defers: bool, traced: bool = False, trains_with_labels: bool = False
    ) -> None:
        self.defers = defers
        self.traced = traced
        self.trains_with_labels = trains_with_labels
        self.grad_enabled = torch.is_grad_enabled()
        self.has_returned = False
        self.weights: list[WatchedWeight] = []
        self.labels: HostCopy | None = None
        if defers and not traced:
            self.hooks = saved_tensor_hooks()
            self.inference = torch.is_inference_mode_enabled()
            self.pending: deque[ref[Deferred]] = deque()

    def is_same_context(self) -> bool:
        """False inside a checkpoint that began after the call did.

        That part runs again later, when nothing is lazy, and must save the same tensors each time.
        """
        return (
            saved_tensor_hooks() in (None, self.hooks)
            and torch.is_inference_mode_enabled() == self.inference
        )

    def on_host(self, target: Tensor) -> Array | None:
        """The values of a loss's target, if they can be had without making the GPU wait."""
        if not may_read(target):
            return None
        if target.is_cpu:
            return target.numpy()
        return None if self.labels is None else self.labels.read_as(target)

    def watch(self, weight: Tensor) -> Tensor:
        """Returns the weight to compute the logits from."""
        if not self.traced:  # An alias keeps the old memory after `weight.data = ...`.
            weight = weight[...] if self.grad_enabled else weight.detach()
        self.weights.append(WatchedWeight(weight, has_version=not self.traced))
        return weight

    def defer(self, compute: Callable[[], Tensor], layout: Tensor) -> Deferred:
        deferred = Deferred(compute, layout)
        self.pending.append(ref(deferred))
        return deferred

    def unread(self) -> list[Deferred]:
        return [deferred for each in self.pending if (deferred := each()) is not None]

    def finish(self) -> None:
        self.has_returned = True
        if not self.weights or not (self.traced or self.unread()):
            return
        is_captured = not self.traced and is_capturing(self.weights[0].weight)
        if is_captured and not any(each.is_bypassed for each in self.unread()):
            self.compute_all()  # They are the CUDA graph's result.
        for weight in self.weights:
            weight.take_checksum()

    def check_weights(self, *, wait: bool) -> None:
        for weight in self.weights:
            weight.check(wait=wait)

    def compute_all(self) -> None:
        """Gives values to the whole family at once, before any member can be changed in place."""
        with torch.inference_mode(self.inference), torch.no_grad():
            self.check_weights(wait=True)
            while self.pending:
                if (deferred := self.pending[0]()) is not None:
                    deferred.run()
                self.pending.popleft()
        self.weights = []


class _Running(threading.local):
    def __init__(self) -> None:
        self.call: Call | None = None


running = _Running()
