"""Checks made at each call, since hooks, adapters and sharding can come after the patch."""

from torch import Tensor, nn

from hotops._patch._recipe import is_stock
from hotops.nn._bypass import can_bypass

# Found once, so that the check at each call is one that torch.compile can trace.
_LINEAR_FORWARD = nn.Linear.forward if is_stock(nn.Linear.forward, nn.Linear.__module__) else None


def is_ordinary(tensor: Tensor) -> bool:
    """False for DTensors, quantised weights and the like, which know only torch's own ops."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and (tensor.is_cuda or tensor.is_cpu)
        and not tensor.is_nested
    )


def is_plain_linear(module: nn.Module) -> bool:
    return (
        type(module) is nn.Linear
        and nn.Linear.forward is _LINEAR_FORWARD
        and can_bypass(module)
        and is_ordinary(module.weight)
    )
