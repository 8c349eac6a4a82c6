"""When a fused op may replace a call of a module.

These checks run at each call, since hooks, adapters and sharding can be added at any time.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function_unary

from hotops._native import _C
from hotops._private_api import (
    disabled_torch_function,
    has_hooks,
    has_modes,
    has_saved_tensor_hooks,
    own_parameters,
)

is_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]

# torch's own functions, or None if other code replaced them before this import. They are looked up
# once, so that each call needs only an identity check, which torch.compile can trace.
_LINEAR_FORWARD = (
    nn.Linear.forward
    if getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear)
    else None
)
_LINEAR = nn.functional.linear if inspect.isbuiltin(nn.functional.linear) else None


class Watched(Tensor):
    """A tensor that reports `+` and `*` to a watcher, which may compute the add in its place.

    `hotops.patch` gives a residual stream this class for a moment, to fuse its add with a norm.
    """

    __torch_function__ = disabled_torch_function
    watchers: ClassVar[dict[int, Any]] = {}  # By the tensor's id, so that a copy has no watcher.

    @staticmethod
    def watch(tensor: Tensor, watcher: Any) -> Tensor:
        """The caller must keep `tensor` alive until it has released it."""
        if type(tensor) is Tensor:
            Watched.watchers[id(tensor)] = watcher
            tensor.__class__ = Watched
        return tensor

    @staticmethod
    def release(tensor: Tensor) -> None:
        if Watched.watchers.pop(id(tensor), None) is not None:
            tensor.__class__ = Tensor

    def __add__(self, other: Any) -> Any:
        watcher = None if torch.compiler.is_compiling() else Watched.watchers.get(id(self))
        total = None if watcher is None else watcher.add(self, other)
        return Tensor.__add__(self, other) if total is None else total

    def __mul__(self, other: Any) -> Any:
        product = Tensor.__mul__(self, other)
        watcher = None if torch.compiler.is_compiling() else Watched.watchers.get(id(self))
        if watcher is not None and isinstance(other, (int, float)):
            watcher.watch(product)
        return product

    def __radd__(self, other: Any) -> Any:
        return self.__add__(other) if isinstance(other, Tensor) else Tensor.__radd__(self, other)

    __rmul__ = __mul__


_ORDINARY = (Tensor, nn.Parameter, Watched)


def is_ordinary(tensor: Any) -> bool:
    """False for DTensors, quantised weights and the like, which know only torch's own ops."""
    return type(tensor) in _ORDINARY and (tensor.is_cuda or tensor.is_cpu) and not tensor.is_nested


def are_trained(parameters: Iterable[Any]) -> bool:
    for parameter in parameters:  # noqa: SIM110  (a generator takes twice as long)
        if not (is_ordinary(parameter) and parameter.requires_grad):
            return False
    return True


def is_eager_training(x: Tensor) -> bool:
    """Whether autograd records an op on `x`, with no compiler, tracer, mode or saved-tensor hook.

    The compiler does its own fusion. Activation checkpointing uses saved-tensor hooks, and its
    recomputation must save the same tensors, even if a module hook was added or removed meanwhile.
    """
    return (
        not torch.compiler.is_compiling()
        and not is_tracing()
        and torch.is_grad_enabled()
        and is_ordinary(x)
        and not has_modes()
        and not has_saved_tensor_hooks()
    )


def fast_ops(x: Tensor) -> Any:
    """`torch.ops.hotops`, or, where nothing traces the call, a quicker way to some of its ops."""
    is_watched = torch.compiler.is_compiling() or is_tracing() or has_torch_function_unary(x)
    return torch.ops.hotops if is_watched else _C


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """What autocast would cast `x` to in a linear layer."""
    device = "cuda" if x.is_cuda else "cpu"
    if x.dtype == torch.float64 or not torch.is_autocast_enabled(device):
        return None
    return torch.get_autocast_dtype(device)


def can_bypass(module: nn.Module) -> bool:
    """Whether calling the module would run its class's forward and nothing else."""
    return not (has_hooks(module) or "forward" in module.__dict__)


def can_bypass_linear(module: nn.Module, bypasses: Callable[[Any], bool] = can_bypass) -> bool:
    """Whether calling the module would run torch's own linear op and nothing else."""
    return (
        type(module).forward is _LINEAR_FORWARD
        and nn.functional.linear is _LINEAR
        and bypasses(module)
    )


def linear_parameters(
    module: Any, bypasses: Callable[[Any], bool] = can_bypass
) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias, if a fused op may read them instead of calling this layer."""
    if type(module) is not nn.Linear or not can_bypass_linear(module, bypasses):
        return None
    parameters = own_parameters(module)
    if "weight" in parameters and "bias" in parameters:
        weight, bias = parameters["weight"], parameters["bias"]
    else:  # As in a replica of `DataParallel`. This way is slower.
        weight, bias = module.weight, module.bias
    return (weight, bias) if is_ordinary(weight) and (bias is None or is_ordinary(bias)) else None
