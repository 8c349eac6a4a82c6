"""Checks made at each call, since hooks, adapters and sharding can come after the patch."""

from torch import Tensor, nn
from torch.nn.modules import module as _registry


def is_ordinary(tensor: Tensor) -> bool:
    """False for DTensors, quantised weights and the like, which know only torch's own ops."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and (tensor.is_cuda or tensor.is_cpu)
        and not tensor.is_nested
    )


def has_global_hooks() -> bool:
    return bool(
        _registry._global_forward_hooks
        or _registry._global_forward_pre_hooks
        or _registry._global_backward_hooks
        or _registry._global_backward_pre_hooks
    )


def can_bypass(module: nn.Module) -> bool:
    """Whether calling the module would run its class's forward and nothing else."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or has_global_hooks()
    )


def is_plain_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear and can_bypass(module) and is_ordinary(module.weight)
