"""Attention keeps transformers' own code, in a copy that finds our rotary embedding."""

from collections.abc import Callable
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from hotops._patch._guards import is_ordinary
from hotops._patch._recipe import ModuleClass, Recipe, bare_forward
from hotops.nn import functional

_ROTARY = "apply_rotary_pos_emb"


@dataclass(frozen=True)
class RotaryAttention(Recipe):
    summary = "rotary embedding in one kernel"

    def objection(self, module: nn.Module, original: ModuleClass) -> str | None:
        if _ROTARY not in bare_forward(original).__code__.co_names:
            return f"its forward does not call {_ROTARY}"
        return None

    def members(self, original: ModuleClass) -> dict[str, Any]:
        theirs = bare_forward(original).__globals__[_ROTARY]

        def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kw: Any) -> Any:
            if args or kw or not is_ordinary(q):
                return theirs(q, k, cos, sin, *args, **kw)
            if cos.dtype not in (q.dtype, torch.float32):
                cos, sin = cos.float(), sin.float()
            return functional.apply_rotary(q, k, cos, sin)

        return {"forward": _with_global(original.forward, _ROTARY, rotate)}


def _with_global(function: Any, name: str, value: Any) -> Callable[..., Any]:
    """A copy of `function`, inside copies of its decorators, in which `name` means `value`."""
    namespace, closure = function.__globals__, function.__closure__
    if hasattr(function, "__wrapped__"):
        inner = _with_global(function.__wrapped__, name, value)
        closure = tuple(
            CellType(inner) if cell.cell_contents is function.__wrapped__ else cell
            for cell in closure or ()
        )
    else:
        namespace = {**namespace, name: value}
        del namespace["__name__"]  # Or torch.compile would read the module's globals instead.
    # The compiler caches by code object, so the copy needs its own.
    code = function.__code__.replace()
    copy = FunctionType(code, namespace, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__module__ = function.__module__
    return copy
