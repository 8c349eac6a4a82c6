"""Moves token counts and indices between the host and the GPU, without draining its queue."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from hotops._private_api import (
    is_in_func_transform,
    is_in_make_fx,
    is_under_compile,
    tensor_version,
)
from hotops.nn._fast_path import is_ordinary, is_tracing

Array = NDArray[Any]


def is_capturing(tensor: Tensor) -> bool:
    return (
        tensor.is_cuda
        and not torch.compiler.is_compiling()
        and torch.cuda.is_current_stream_capturing()
    )


def is_recorded() -> bool:
    """Whether the running code is being turned into a program, which must suit other inputs too."""
    return is_under_compile() or is_tracing() or is_in_func_transform() or is_in_make_fx()


def may_read(tensor: Any) -> bool:
    """Whether the host may choose what to run by this tensor's values."""
    return not is_recorded() and is_ordinary(tensor) and not is_capturing(tensor)


class HostCopy:
    """A tensor's present values. Reading them waits only for the work that was queued earlier."""

    def __init__(self, tensor: Tensor) -> None:
        self._source = tensor
        self._version = None if tensor.is_inference() else tensor_version(tensor)
        self._copy = tensor.detach().to("cpu", non_blocking=True)
        self._done = None
        if tensor.is_cuda:
            self._done = torch.cuda.current_stream(tensor.device).record_event()

    def read(self) -> Array:
        if self._done is not None:
            self._done.synchronize()
        return self._copy.numpy()

    def read_as(self, tensor: Tensor) -> Array | None:
        """The values of `tensor`, if it is the unchanged source or a reshaped view of that."""
        source = self._source
        is_same = tensor is source or (
            is_ordinary(tensor)
            and tensor.data_ptr() == source.data_ptr()
            and (tensor.numel(), tensor.dtype) == (source.numel(), source.dtype)
            and tensor.is_contiguous()
            and source.is_contiguous()
        )
        if not is_same or self._version is None or self._version != tensor_version(source):
            return None
        return self.read().reshape(tensor.shape)


def upload(values: Array, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def rounded_count(count: int) -> int:
    """cuBLAS takes half a millisecond to plan a new shape, so let few counts occur.

    This adds less than 64 tokens, or 3%.
    """
    power = 1 << count.bit_length()
    step = max(8, min(64, power // 16), power // 64)
    return max(step, count + -count % step)
