"""Pinned host memory of the exact size: torch's allocator rounds up to a power of two."""

import math
import mmap
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_PORTABLE_AND_MAPPED = 3


class _PinnedPages(mmap.mmap):
    """Pages of their own, since CUDA pins whole pages. They live as long as a tensor's storage."""

    _pinned_by: int | None = None

    def pin(self, address: int) -> None:
        self._runtime: Any = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        status = self._runtime.cudaHostRegister(address, len(self), _PORTABLE_AND_MAPPED)
        if int(status):
            raise RuntimeError(
                f"could not pin {len(self)} bytes of host memory for the table: "
                + self._runtime.cudaGetErrorString(status)
            )
        self._address, self._pinned_by = address, os.getpid()

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit this module's globals may be gone, and a forked worker must not call CUDA.
        if is_exiting() or self._pinned_by != os.getpid():
            return
        _to_unpin.append(self)
        # Waiting would ruin a graph's capture, so the next table to go takes these pages along.
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()  # A kernel may still be reading.
            while _to_unpin:
                pages = _to_unpin.pop()
                pages._runtime.cudaHostUnregister(pages._address)


_to_unpin: list[_PinnedPages] = []


def empty_on_host(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A CPU tensor, pinned if there is a GPU to read it."""
    if not torch.cuda.is_available():
        return torch.empty(shape, dtype=dtype, device="cpu")
    pages = _PinnedPages(-1, math.prod(shape) * dtype.itemsize)
    with torch.inference_mode(False):
        tensor = torch.frombuffer(pages, dtype=dtype).view(shape).detach()
    pages.pin(tensor.data_ptr())
    return tensor


def is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu and (tensor.is_pinned() or not torch.cuda.is_available())
