"""A table in pinned host memory, which the GPU reads in place.

A lookup is only queued when its call returns, while the CPU writes at once. So the table, and each
alias of it, is a tensor subclass whose in-place ops first wait for the devices that read it.
"""

import dataclasses
import functools
import math
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from hotops._private_api import is_registered_op, mark_as_parameter
from hotops.ngram._interception import (
    SET_DATA,
    InterceptingTensor,
    call_unintercepted,
    op_name,
    tensors_in,
)

_PORTABLE_AND_MAPPED = 3  # cudaHostRegisterPortable | cudaHostRegisterMapped

# These give out the memory itself, to be written where no subclass can see it.
_EXPORTS = {"numpy", "__array__", "__dlpack__", "untyped_storage", "storage"}
_IN_PLACE_OPERATORS = {"__setitem__", "__ipow__", "__imod__", "__ifloordiv__"}


@dataclasses.dataclass
class Usage:
    """Who may be reading one table's memory, and how often it has been written."""

    devices: set[torch.device] = dataclasses.field(default_factory=set)
    writes: int = 0
    # The NumPy arrays that share the memory. An array is not hashable, so the key is its id.
    arrays: "weakref.WeakValueDictionary[int, Any]" = dataclasses.field(
        default_factory=weakref.WeakValueDictionary
    )

    def wait(self) -> None:
        # The whole device, as a prefetch or a graph's replay may read on any stream.
        for device in list(self.devices):
            torch.cuda.synchronize(device)


_usage_by_address: dict[int, Usage] = {}


def _address(tensor: Tensor) -> int:
    return call_unintercepted(Tensor.untyped_storage, tensor).data_ptr()


def usage_of(table: Tensor) -> Usage:
    address = _address(table)
    return _usage_by_address.get(address) or _usage_by_address.setdefault(address, Usage())


def record_read(table: Tensor, input_ids: Tensor) -> None:
    """Follows the launch of a lookup, so that later writes know which device to wait for."""
    if not input_ids.is_cuda:
        return
    usage = usage_of(table)
    usage.devices.add(input_ids.device)
    # Nothing can hold up a write to a NumPy array, so the lookup has to finish now.
    if usage.arrays and not torch.cuda.is_current_stream_capturing():
        usage.wait()


def _before_write(table: Tensor) -> None:
    """Waits for the lookups that are queued on a host table. Any other tensor needs no wait."""
    if isinstance(table, _HostTensor):
        usage = usage_of(table)
        usage.wait()
        usage.writes += 1


class _HostTensor(InterceptingTensor):
    """A host table's parameter, its `.data`, its entry in a state dict, or a view of those."""

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        # Loaders replace a parameter with `type(old)(data, requires_grad=...)`.
        return nn.Parameter(data, requires_grad)

    def _plain(self) -> Tensor:
        plain = super()._plain()
        return nn.Parameter(plain, self.requires_grad) if isinstance(self, nn.Parameter) else plain

    @staticmethod
    def _intercept(
        function: Callable[..., Any], arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        name = op_name(function)
        inputs = tensors_in([*arguments, *options.values()])
        tables = [tensor for tensor in inputs if isinstance(tensor, _HostTensor)]
        if _may_write(function, name, options):
            for table in tables:
                _before_write(table)
        result = function(*arguments, **options)
        if function == SET_DATA and not (moved := arguments[0]).is_cpu:
            moved.__class__ = nn.Parameter if isinstance(moved, nn.Parameter) else Tensor
        if name in ("numpy", "__array__") and not result.flags.owndata:
            usage_of(tables[0]).arrays[id(result)] = result
        for output in tensors_in(result):
            is_dense = type(output) is Tensor and output.layout == torch.strided
            if is_dense and output.is_cpu and _address(output) in map(_address, tables):
                output.__class__ = _HostTensor
        return result


def _may_write(function: Callable[..., Any], name: str, options: Mapping[str, Any]) -> bool:
    if name.endswith("_") and not name.endswith("__"):
        return name != "requires_grad_"
    module = getattr(function, "__module__", None) or ""
    return (
        name in _EXPORTS
        or name in _IN_PLACE_OPERATORS
        or function == SET_DATA
        or isinstance(options.get("out"), Tensor | tuple)
        or bool(options.get("inplace"))
        # Neither a custom op's name nor a collective's tells whether it writes.
        or is_registered_op(function)
        or module.startswith("torch.distributed")
    )


def _before_step(optimizer: Optimizer, *_: object) -> None:
    """An optimizer with kernels of its own writes through raw pointers, unseen by the subclass."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            _before_write(parameter)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def keep_on_host(table: nn.Parameter) -> None:
    """Moves a parameter to pinned memory unless it is there, and makes writes to it wait."""
    if not is_on_host(table):
        table.data = empty_on_host(table.shape, table.dtype).copy_(table.detach())
    if type(table) is nn.Parameter:
        # In place, because an optimizer or a tied module may already hold the parameter.
        table.__class__ = _HostTensor  # type: ignore[assignment]
        mark_as_parameter(table)
        _watch_optimizers()


class _PinnedPages(mmap.mmap):
    """Whole pages, which is what CUDA pins. They live as long as the tensor's storage.

    torch's own pinned allocator would round a table's size up to a power of two.
    """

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
        # Waiting would break a graph capture. The pages are then freed with the next table's.
        if not torch.cuda.is_current_stream_capturing():
            while _to_unpin:
                pages = _to_unpin.pop()
                _usage_by_address.pop(pages._address, Usage()).wait()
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
