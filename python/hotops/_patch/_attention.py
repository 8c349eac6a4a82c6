"""Attention keeps transformers' own code, in a copy that finds our rotary embedding."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from hotops._patch._guards import is_ordinary
from hotops._patch._linears import call_together, is_plain_training
from hotops._patch._recipe import ModuleClass, Recipe, bare_forward, home_of, is_stock
from hotops._patch._stand_in import StandIn
from hotops.nn import functional

_ROTARY = "apply_rotary_pos_emb"
_ROTARY_PARTS = (_ROTARY, "rotate_half")
_PROJECTIONS = ("q_proj", "k_proj", "v_proj")


@dataclass(frozen=True)
class RotaryAttention(Recipe):
    summary = "rotary embedding in one kernel"

    def objection(self, module: nn.Module, original: ModuleClass) -> str | None:
        if _ROTARY not in bare_forward(original).__code__.co_names:
            return f"its forward does not call {_ROTARY}"
        return _replaced_rotary(original)

    def members(self, original: ModuleClass) -> dict[str, Any]:
        source = sys.modules[original.__module__]
        theirs = getattr(source, _ROTARY)

        def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kw: Any) -> Any:
            if args or kw or not is_ordinary(q):
                return theirs(q, k, cos, sin, *args, **kw)
            if cos.dtype not in (q.dtype, torch.float32):
                cos, sin = cos.float(), sin.float()
            return functional.apply_rotary(q, k, cos, sin)

        copied = original.forward
        copy = _with_global(copied, _ROTARY, rotate)
        names = {*bare_forward(original).__code__.co_names, *_ROTARY_PARTS} & vars(source).keys()
        copied_globals = [(name, getattr(source, name)) for name in sorted(names)]
        # Unpickling gets here without asking for an objection.
        is_usable = _replaced_rotary(original) is None

        def forward(attention: nn.Module, *args: Any, **kwargs: Any) -> Any:
            # Attention is what other code most often replaces, and the copy would not see that.
            is_current = original.forward is copied and all(
                getattr(source, name) is value for name, value in copied_globals
            )
            if not (is_usable and is_current):
                return original.forward(attention, *args, **kwargs)
            hidden = kwargs.get("hidden_states")
            if hidden is not None and is_plain_training(hidden) and _only_reads(attention, source):
                attention = _projected(attention, hidden)
            return copy(attention, *args, **kwargs)

        return {"forward": forward}


def _only_reads(attention: Any, source: Any) -> bool:
    """Whether the attention function is transformers' own, for which a stand-in will do."""
    name = attention.config._attn_implementation
    function = source.ALL_ATTENTION_FUNCTIONS.get(name, source.eager_attention_forward)
    return home_of(function).startswith("transformers.")


def _projected(attention: Any, hidden: Tensor) -> Any:
    """The module, or a stand-in whose three projections of `hidden` were made in one call."""
    layers = [attention._modules.get(name) for name in _PROJECTIONS]
    results = call_together(layers, hidden)
    if results is None:
        return attention

    def answer(layer: nn.Module, result: Tensor, x: Tensor) -> Any:
        return result if x is hidden else layer(x)

    stand_in = StandIn(attention)
    for name, layer, result in zip(_PROJECTIONS, layers, results, strict=True):
        setattr(stand_in, name, partial(answer, layer, result))
    return stand_in


def _replaced_rotary(original: ModuleClass) -> str | None:
    namespace = vars(sys.modules[original.__module__])
    for name in _ROTARY_PARTS:
        if name in namespace and not is_stock(namespace[name], original):
            return f"other code has replaced {name}"
    return None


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
