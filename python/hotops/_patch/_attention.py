"""Attention keeps transformers' own code, in a copy that finds our rotary embedding."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hotops._patch._linears import call_together
from hotops._patch._proxy import Proxy
from hotops._patch._rebound import rebound_forward, used_globals
from hotops._patch._recipe import ModuleClass, Recipe, bare_forward
from hotops._patch._stock import Function, home_of, is_unchanged
from hotops._private_api import attention_implementation, submodules
from hotops.nn import functional
from hotops.nn._fast_path import is_eager_training, is_ordinary

_ROTARY = "apply_rotary_pos_emb"
_PROJECTIONS = ("q_proj", "k_proj", "v_proj")


@dataclass(frozen=True)
class RotaryAttention(Recipe):
    summary = "rotary embedding in one kernel"

    def skip_reason(self, module: nn.Module, original: ModuleClass) -> str | None:
        if _ROTARY not in bare_forward(original).__code__.co_names:
            return f"its forward does not call {_ROTARY}"
        return None

    def inlined(self, original: ModuleClass) -> list[Function]:
        return [Function(original.__module__, name) for name in (_ROTARY, "rotate_half")]

    def forward(self, original: ModuleClass) -> Callable[..., Any]:
        source = sys.modules[original.__module__]
        theirs = getattr(source, _ROTARY)

        def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kw: Any) -> Any:
            if args or kw or not is_ordinary(q):
                return theirs(q, k, cos, sin, *args, **kw)
            if cos.dtype not in (q.dtype, torch.float32):
                cos, sin = cos.float(), sin.float()
            return functional.apply_rotary(q, k, cos, sin)

        copy = rebound_forward(original, {_ROTARY: rotate})
        copied_globals = used_globals(original)

        def forward(attention: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not is_unchanged(copied_globals):
                return original.forward(attention, *args, **kwargs)
            hidden = kwargs.get("hidden_states")
            if hidden is not None and is_eager_training(hidden) and _only_reads(attention, source):
                attention = _projected(attention, hidden)
            return copy(attention, *args, **kwargs)

        return forward


def _only_reads(attention: Any, source: Any) -> bool:
    """Whether the attention function is transformers' own, for which a proxy will do."""
    name = attention_implementation(attention.config)
    function = source.ALL_ATTENTION_FUNCTIONS.get(name, source.eager_attention_forward)
    return home_of(function).startswith("transformers.")


def _projected(attention: Any, hidden: Tensor) -> Any:
    """The module, or a proxy whose three projections of `hidden` were made in one call."""
    layers = [submodules(attention).get(name) for name in _PROJECTIONS]
    results = call_together(layers, hidden)
    if results is None:
        return attention

    def answer(layer: nn.Module, result: Tensor, x: Tensor) -> Any:
        return result if x is hidden else layer(x)

    proxy = Proxy(attention)
    for name, layer, result in zip(_PROJECTIONS, layers, results, strict=True):
        setattr(proxy, name, partial(answer, layer, result))
    return proxy
