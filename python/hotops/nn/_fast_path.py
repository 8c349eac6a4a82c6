"""When a fused op may replace a call of a module, and which weight it gets.

These checks run at each call, since hooks, adapters and sharding can be added at any time.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hotops._private_api import has_hooks, has_saved_tensor_hooks

is_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]

# torch's own functions, or None if other code replaced them before this import. They are looked up
# once, so that each call needs only an identity check, which torch.compile can trace.
_LINEAR_FORWARD = (
    nn.Linear.forward
    if getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear)
    else None
)
_LINEAR = nn.functional.linear if inspect.isbuiltin(nn.functional.linear) else None


def is_ordinary(tensor: Tensor) -> bool:
    """False for DTensors, quantized weights and the like, which support only torch's own ops."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and (tensor.is_cuda or tensor.is_cpu)
        and not tensor.is_nested
    )


def are_trained(parameters: Iterable[Any]) -> bool:
    return all(is_ordinary(parameter) and parameter.requires_grad for parameter in parameters)


def is_eager_training(x: Tensor) -> bool:
    """Whether autograd records an op on `x`, with no compiler, tracer or saved-tensor hook active.

    The compiler does its own fusion. Activation checkpointing uses saved-tensor hooks, and its
    recomputation must save the same tensors, even if a module hook was added or removed meanwhile.
    """
    return (
        not torch.compiler.is_compiling()
        and not is_tracing()
        and torch.is_grad_enabled()
        and is_ordinary(x)
        and not torch.overrides.has_torch_function_unary(x)
        and not has_saved_tensor_hooks()
    )


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """What autocast would cast `x` to in a linear layer."""
    device = "cuda" if x.is_cuda else "cpu"
    if x.dtype == torch.float64 or not torch.is_autocast_enabled(device):
        return None
    return torch.get_autocast_dtype(device)


def can_bypass(module: nn.Module) -> bool:
    """Whether calling the module would run its class's forward and nothing else."""
    return not (has_hooks(module) or "forward" in module.__dict__)


def can_bypass_linear(module: nn.Module) -> bool:
    """Whether calling the module would run torch's own linear op and nothing else."""
    return (
        type(module).forward is _LINEAR_FORWARD
        and nn.functional.linear is _LINEAR
        and can_bypass(module)
    )


def is_plain_linear(module: Any) -> bool:
    """Whether a fused op may read this layer's weight and bias instead of calling it."""
    return type(module) is nn.Linear and can_bypass_linear(module) and is_ordinary(module.weight)
