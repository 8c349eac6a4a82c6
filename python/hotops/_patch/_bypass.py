"""Whether a fused op may do a module's work without calling it, and with which of its tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.compiler import is_compiling

from hotops._patch._checkpoints import as_in_first_run
from hotops._patch._classes import active_rule
from hotops._patch._norm_call import NormRule
from hotops._private_api import has_modes, has_saved_tensor_hooks
from hotops.nn._fast_path import autocast_dtype, can_bypass, is_ordinary, is_tracing
from hotops.nn._sublayer import Norm

Bypasses = Callable[[nn.Module], bool]

_bypassed: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def bypass_test(x: Any) -> Bypasses | None:
    """Tells which modules may be bypassed in a call on `x`. None if no module may.

    The answer doesn't depend on whether gradients are on: a reentrant checkpoint's first run has
    none, and must draw the same dropout masks as its second.
    """
    if is_compiling() or is_tracing() or not is_ordinary(x):
        return None
    if has_saved_tensor_hooks():
        return partial(_as_before, not has_modes())
    # A mode, such as a selective checkpoint's, expects to see the module's own ops.
    return None if has_modes() else can_bypass


def _as_before(is_allowed: bool, module: nn.Module) -> bool:
    return as_in_first_run(module, is_allowed and can_bypass(module), _bypassed)


def norm_operands(norm: Any, x: Tensor, dtype: Any, bypasses: Bypasses) -> Norm | None:
    """For an input of this dtype with the width and device of `x`, whose norm a matmul reads."""
    rule = active_rule(norm)
    if not (isinstance(rule, NormRule) and bypasses(norm)):
        return None
    call = rule.call_for(norm, x, dtype, copies_weight=False)
    if call is None or len(call.shape) != 1:
        return None
    if call.out_dtype not in (None, dtype) and autocast_dtype(x) is None:
        return None
    return call.weight, call.bias, call.subtract_mean, call.kernel_eps(dtype), call.offset
