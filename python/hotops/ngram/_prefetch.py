"""A lookup that runs ahead on a side stream, and knows when its result has gone stale."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from hotops._private_api import tensor_version


class Prefetch:
    """Starts `look_up(arguments)`, which reads `table`, behind the current stream's work."""

    def __init__(
        self, look_up: Callable[[Sequence[Any]], Tensor], table: Tensor, arguments: Sequence[Any]
    ) -> None:
        device = arguments[0].device
        # Holding the originals keeps their addresses from being used again.
        self._originals = (table.detach(), *arguments)
        self._fingerprint = _fingerprint(table, arguments)
        # The side stream reads copies, since the caller may overwrite the originals meanwhile.
        self._copies = [a.clone() if isinstance(a, Tensor) else a for a in arguments]
        stream = _side_stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            self._result = look_up(self._copies)
        self._done = stream.record_event()
        for copy in self._copies:
            if isinstance(copy, Tensor):
                copy.record_stream(stream)

    def result_for(self, table: Tensor, arguments: Sequence[Any]) -> Tensor | None:
        """The result, ready on the current stream, or None if a lookup now could differ."""
        fingerprint = _fingerprint(table, arguments)
        stream = torch.cuda.current_stream(self._result.device)
        if fingerprint[0] == self._fingerprint[0]:
            # A capture must join the side stream even if the result is not used.
            stream.wait_event(self._done)
        if fingerprint != self._fingerprint:
            return None
        for argument, copy in zip(arguments, self._copies, strict=True):
            # An inference tensor counts no writes, so only its values can tell.
            if is_inference(argument) and not torch.equal(argument, copy):
                return None
        self._result.record_stream(stream)
        return self._result


def is_inference(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_inference()


class _StepCounter:
    """Fused optimizers write to a parameter without raising its version."""

    def __init__(self) -> None:
        self.steps = 0
        register_optimizer_step_post_hook(self._count)

    def _count(self, *_: object) -> None:
        self.steps += 1


_step_counter = functools.cache(_StepCounter)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _fingerprint(table: Tensor, arguments: Sequence[Any]) -> tuple[object, ...]:
    return (
        torch.cuda.is_current_stream_capturing(),
        table.requires_grad and (torch.is_grad_enabled(), _step_counter().steps),
        *map(_identity, (table, *arguments)),
    )


def _identity(value: object) -> object:
    if not isinstance(value, Tensor):
        return value
    version = None if value.is_inference() else tensor_version(value)
    return value.data_ptr(), value.dtype, value.shape, value.stride(), version
