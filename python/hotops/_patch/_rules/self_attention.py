"""Self-attention whose projections, norms of heads and rotary embedding are one op.

The attention function itself is still the one that the model's config names.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hotops._patch._ahead import NORM_INPUTS, take_result
from hotops._patch._bypass import Bypasses, bypass_test, norm_operands
from hotops._patch._rule import ModuleClass
from hotops._patch._rules.attention_plan import AttentionPlan, match_attention
from hotops._patch._rules.block import FunctionRule
from hotops._patch._rules.lora import layer_operands
from hotops._patch._rules.rotary import Rotary
from hotops._patch._tracing.plans import Plans, filled
from hotops._patch._tracing.trace import parameters
from hotops._private_api import submodules, uses_hub_kernel
from hotops.nn._fast_path import autocast_dtype, is_ordinary
from hotops.nn._sublayer import Heads, Norm, sublayer

Functions = tuple[tuple[str, Any, FunctionRule], ...]


class Attended(NamedTuple):
    output: Tensor
    weights: Any
    stream: Tensor | None  # The input of a norm that was applied first, for its residual add.


class SelfAttention:
    summary = "q, k and v in one op"

    def __init__(self, forward: Any, functions: Functions) -> None:
        self._rotaries = {id(f): rule for _, f, rule in functions if isinstance(rule, Rotary)}
        self._tables: dict[int, Any] = {
            id(table): rule.instead_of(table)
            for _, table, rule in functions
            if hasattr(table, "get_interface")
        }
        self.input = parameters(forward)[0].name
        self.plans = Plans(forward, match_attention, self._is_opaque)

    def _is_opaque(self, callee: Any) -> bool:
        return id(callee) in self._rotaries or id(getattr(callee, "__self__", None)) in self._tables

    def around(self, inner: Callable[..., Any], original: ModuleClass) -> Callable[..., Any]:
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            bypasses = bypass_test(args[0] if args else kwargs.get(self.input))
            result = bypasses and self.run(module, args, kwargs, bypasses)
            return result[:2] if result else inner(module, *args, **kwargs)

        return forward

    def run(
        self,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        bypasses: Bypasses,
        norm: Norm | None = None,
    ) -> Attended | None:
        """`norm` applies to the input first. None if nothing was done."""
        plan, given = self.plans.for_call(module, args, kwargs)
        if plan is None or plan.input != self.input or uses_hub_kernel(module):
            return None
        x, children = given[plan.input], submodules(module)
        layers = [layer_operands(children[name], bypasses) for name in plan.projections]
        heads = None if None in layers else self._heads(plan, children, given, bypasses)
        if heads is None:
            return None
        source = None
        if norm is None:
            source, norm = take_result(NORM_INPUTS, x) or (None, None)
        results = sublayer(x, layers, norm=norm, heads=heads, norm_input=source)  # type: ignore[arg-type]
        if not results:
            return None
        q, k, v, *stream = results
        del results
        if plan.cache is not None:
            cache, others, options = filled(plan.cache, given)
            k, v = cache.update(k, v, *others, **options)
        attend = self._tables[id(plan.table)].get_interface(*plan.choice)
        others, options = filled(plan.arguments, given)
        joined, weights = attend(module, q, k, v, *others, **options)
        del q, k, v
        joined = joined.reshape(x.shape[0], x.shape[1], -1).contiguous()
        last = children[plan.output]
        layer = layer_operands(last, bypasses) if is_ordinary(joined) else None
        outputs = (layer and sublayer(joined, [layer])) or [last(joined)]
        return Attended(outputs[0], weights, stream[0] if stream else None)

    def _heads(
        self, plan: AttentionPlan, children: Any, given: dict[str, Any], bypasses: Bypasses
    ) -> Heads | None:
        x = given[plan.input]
        dtype = autocast_dtype(x) or x.dtype
        q_weight = k_weight = cos = sin = None
        eps, offset, interleaved = 0.0, 0.0, False
        if plan.norms is not None:
            head = _like_a_head(plan.head_dim, x.device)
            q, k = (norm_operands(children[name], head, dtype, bypasses) for name in plan.norms)
            if q is None or k is None or q[2] or q[2:] != k[2:] or q[0] is None:
                return None
            (q_weight, _, _, eps, offset), k_weight = q, k[0]
        if plan.rotation is not None:
            function, tables, options = plan.rotation
            cos, sin = filled(tables, given)
            rotary = self._rotaries.get(id(function))
            if rotary is None or not (is_ordinary(cos) and is_ordinary(sin)) or cos.dim() != 3:
                return None
            found = rotary.pairing(dtype, plan.head_dim, cos.dtype, cos.shape[2], options)
            # Under autocast, attention would cast a wider result back.
            if found is None or (found.widens and autocast_dtype(x) is None):
                return None
            interleaved = found.interleaved
        return plan.head_dim, q_weight, k_weight, eps, offset, cos, sin, interleaved


@functools.cache
def _like_a_head(dim: int, device: torch.device) -> Tensor:
    return torch.empty(0, dim, device=device)


# Modules of one class share the wrapper, and so their subclass.
_wrapper: Callable[..., SelfAttention] = functools.cache(SelfAttention)


def find_self_attention(
    module: nn.Module, forward: Any, functions: Functions, given: tuple[str, ...]
) -> SelfAttention | None:
    """`given` names the arguments of a usual call."""
    if not given or not any(hasattr(function, "get_interface") for _, function, _ in functions):
        return None
    wrapper = _wrapper(forward, functions)
    plan, _ = wrapper.plans.for_call(module, (), dict.fromkeys(given, Tensor))
    return None if plan is None else wrapper
