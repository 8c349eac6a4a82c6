"""Checks made at each call, since hooks, adapters and sharding can come after the patch."""

from torch import nn

from hotops._patch._recipe import is_stock
from hotops.nn._bypass import can_bypass
from hotops.nn._plain import is_ordinary

# Found once, so that the check at each call is one that torch.compile can trace.
_LINEAR_FORWARD = nn.Linear.forward if is_stock(nn.Linear.forward, nn.Linear.__module__) else None


def is_plain_linear(module: nn.Module) -> bool:
    return (
        type(module) is nn.Linear
        and nn.Linear.forward is _LINEAR_FORWARD
        and can_bypass(module)
        and is_ordinary(module.weight)
    )
