"""Whether a fused op may read a module's parameters in place of calling it."""

from torch import nn
from torch.nn.modules import module as _registry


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
