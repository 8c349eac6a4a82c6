"""A lookup that runs ahead on a side stream, and knows when its result has gone stale."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hotops._private_api import assert_async, tensor_version
from hotops.ngram._pinned import usage_of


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
            # An inference tensor has no version counter, so compare its values.
            if _is_inference(argument) and not torch.equal(argument, copy):
                return None
        # The counter also misses a write through `.data`, or by a kernel outside torch. Only the
        # GPU can check for that without a wait.
        for argument, copy in zip(_inputs(arguments), _inputs(self._copies), strict=True):
            assert_async(
                (argument == copy).all(),
                "NGramEmbedding: an input was overwritten between prefetch() and the lookup",
            )
        self._result.record_stream(stream)
        return self._result


def can_prefetch(table: Tensor, arguments: Sequence[Any]) -> bool:
    """False if a change between the prefetch and the call could go unnoticed."""
    if table.is_inference() or usage_of(table).arrays:
        return False
    return not (torch.cuda.is_current_stream_capturing() and any(map(_is_inference, arguments)))


def _inputs(arguments: Sequence[Any]) -> list[Tensor]:
    """The tensors among ngram_hash's arguments that come from the caller."""
    input_ids, *_, cu_seqlens, mask, history, _ = arguments
    return [tensor for tensor in (input_ids, cu_seqlens, mask, history) if tensor is not None]


def _is_inference(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_inference()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _fingerprint(table: Tensor, arguments: Sequence[Any]) -> tuple[object, ...]:
    return (
        torch.cuda.is_current_stream_capturing(),
        table.requires_grad and torch.is_grad_enabled(),
        usage_of(table).writes,  # Fused optimizers and `.data` write without raising the version.
        *map(_identity, (table, *arguments)),
    )


def _identity(value: object) -> object:
    if not isinstance(value, Tensor):
        return value
    version = None if value.is_inference() else tensor_version(value)
    return value.data_ptr(), value.dtype, value.shape, value.stride(), version
