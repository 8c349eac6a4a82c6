"""What the fake kernels of all domains share."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

import hotops._native  # noqa: F401  (defines the ops)
from hotops._private_api import register_inductor_fallback

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])
_INDUCTOR_LOGS_LAZILY = torch.__version__ >= "2.16"


def register_fake(op: str) -> Callable[[_Kernel], _Kernel]:
    """`torch.library.register_fake`, with a check for calls that mix real and meta tensors.

    One meta argument sends the whole call to the fake kernel, which would return an uninitialized
    real tensor. Such a call raises instead.
    """

    def register(kernel: _Kernel) -> _Kernel:
        @functools.wraps(kernel)
        def checked(*arguments: Any, **options: Any) -> Any:
            _register_with_inductor(op)
            results = kernel(*arguments, **options)
            if any(isinstance(x, Tensor) and x.is_meta for x in (*arguments, *options.values())):
                # An op without results writes to its first argument.
                _check_meta(op, arguments[0] if results is None else results)
            return results

        torch.library.register_fake(op, checked)
        return kernel

    return register


def _register_with_inductor(op: str) -> None:
    """Registers the op with Inductor. It is done while tracing, as Inductor is slow to import.

    For an unknown op, Inductor formats a log message that lists every path to the op's inputs. The
    number of paths doubles with each residual block, so a deep model would never finish compiling.
    """
    if not _INDUCTOR_LOGS_LAZILY:
        register_inductor_fallback(getattr(torch.ops.hotops, op.removeprefix("hotops::")).default)


def _check_meta(op: str, outputs: Tensor | tuple[Tensor | None, ...]) -> None:
    for output in [outputs] if isinstance(outputs, Tensor) else outputs:
        if output is not None and not output.is_meta:
            raise RuntimeError(
                f"{op}: expected all tensors on {output.device}, but one is on the meta device"
            )


def contiguous_like(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.new_empty(tensor.shape)
