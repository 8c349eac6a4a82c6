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
    """As torch's. One argument on the meta device sends a whole call to the fake kernel, so this
    also refuses a call that would leave a real tensor without its values."""

    def register(kernel: _Kernel) -> _Kernel:
        @functools.wraps(kernel)
        def checked(*arguments: Any, **options: Any) -> Any:
            _introduce_to_inductor(op)
            results = kernel(*arguments, **options)
            if any(isinstance(x, Tensor) and x.is_meta for x in (*arguments, *options.values())):
                # An op without results writes to its first argument.
                _check_meta(op, arguments[0] if results is None else results)
            return results

        torch.library.register_fake(op, checked)
        return kernel

    return register


def _introduce_to_inductor(op: str) -> None:
    """On an unknown op, Inductor formats a log message that spells out every path to its inputs,
    and their number doubles with each residual block. This waits for the op to be traced, because
    importing Inductor takes seconds."""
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
