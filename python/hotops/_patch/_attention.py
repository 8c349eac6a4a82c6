"""Attention keeps transformers' own code, in a copy that finds our rotary embedding."""

import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hotops._patch._linears import call_together
from hotops._patch._rebound import rebound_forward, watch_forward
from hotops._patch._recipe import ModuleClass, Recipe, bare_forward, home_of, is_stock
from hotops._patch._stand_in import StandIn
from hotops._private_api import attention_implementation, submodules
from hotops.nn import functional
from hotops.nn._fast_path import is_eager_training, is_ordinary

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

        copy = rebound_forward(original, {_ROTARY: rotate})
        is_unchanged = watch_forward(original, _ROTARY_PARTS)
        # Unpickling gets here without asking for an objection.
        is_usable = _replaced_rotary(original) is None

        def forward(attention: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not (is_usable and is_unchanged()):
                return original.forward(attention, *args, **kwargs)
            hidden = kwargs.get("hidden_states")
            if hidden is not None and is_eager_training(hidden) and _only_reads(attention, source):
                attention = _projected(attention, hidden)
            return copy(attention, *args, **kwargs)

        return {"forward": forward}


def _only_reads(attention: Any, source: Any) -> bool:
    """Whether the attention function is transformers' own, for which a stand-in will do."""
    name = attention_implementation(attention.config)
    function = source.ALL_ATTENTION_FUNCTIONS.get(name, source.eager_attention_forward)
    return home_of(function).startswith("transformers.")


def _projected(attention: Any, hidden: Tensor) -> Any:
    """The module, or a stand-in whose three projections of `hidden` were made in one call."""
    layers = [submodules(attention).get(name) for name in _PROJECTIONS]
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
        if name in namespace and not is_stock(namespace[name], original.__module__):
            return f"other code has replaced {name}"
    return None
