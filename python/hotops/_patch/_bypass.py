"""Whether a fused op may do a module's work without calling it, and with which of its tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.compiler import is_compiling

from hotops._patch._checkpoints import Choices, as_in_first_run
from hotops._patch._classes import active_rule
from hotops._patch._norm_call import NormRule
from hotops._private_api import has_global_hooks, has_modes, has_own_hooks, has_saved_tensor_hooks
from hotops.nn._fast_path import is_ordinary, is_tracing
from hotops.nn._sublayer import Norm

Bypasses = Callable[[nn.Module], bool]

_bypassed: Choices = WeakKeyDictionary()


def bypass_test(x: Any) -> Bypasses | None:
    """Tells which modules may be bypassed in a call on `x`. None if no module may.

    The answer doesn't depend on whether gradients are on: a reentrant checkpoint's first run has
    none, and must draw the same dropout masks as its second.
    """
    if is_compiling() or is_tracing() or not is_ordinary(x):
        return None
    # A mode, such as a selective checkpoint's, expects to see the module's own ops.
    is_allowed = not (has_modes() or has_global_hooks())
    if has_saved_tensor_hooks():
        return partial(_as_before, is_allowed)
    return _runs_only_its_forward if is_allowed else None


def _runs_only_its_forward(module: nn.Module) -> bool:
    return not (has_own_hooks(module) or "forward" in module.__dict__)


def _as_before(is_allowed: bool, module: nn.Module) -> bool:
    return as_in_first_run(module, is_allowed and _runs_only_its_forward(module), _bypassed)


def norm_operands(norm: Any, x: Tensor, dtype: Any, bypasses: Bypasses) -> Norm | None:
    """For an input of this dtype with the width and device of `x`, whose norm a matmul reads."""
    rule = active_rule(norm)
    is_norm = isinstance(rule, NormRule) and bypasses(norm)
    return rule.operands(norm, x, dtype) if is_norm else None  # type: ignore[union-attr]
