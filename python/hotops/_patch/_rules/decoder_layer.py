"""A pre-norm layer of self-attention and a feed-forward block, run without its modules' calls.

On a small batch, those calls take longer than the GPU's work.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hotops._patch._bypass import Bypasses, bypass_test, norm_operands
from hotops._patch._classes import active_rule, rule_of
from hotops._patch._norm_call import NormRule
from hotops._patch._rule import ModuleClass
from hotops._patch._rules.block import Block
from hotops._patch._rules.mlp import MLP
from hotops._patch._rules.self_attention import SelfAttention
from hotops._patch._tracing.plans import Plans, child_call, filled, item_of, template_of
from hotops._patch._tracing.symbol import Node, Unrecognised
from hotops._patch._tracing.trace import Trace, parameters
from hotops._private_api import submodules
from hotops.nn._fast_path import is_ordinary

# A step between a block and its residual add: a child's name, or a multiplier.
Step = str | float


class LayerPlan(NamedTuple):
    """Children by name. Each half is `x + after(block(norm(x)))`."""

    input: str
    attention_norm: str
    attention: str
    arguments: tuple[Any, Any]  # Attention's, as templates. The input stands for its norm.
    after_attention: tuple[Step, ...]
    mlp_norm: str
    mlp: str
    mlp_returns_tuple: bool
    after_mlp: tuple[Step, ...]


class DecoderLayer:
    summary = "one op for each half"

    def __init__(self, forward: Any) -> None:
        self.input = parameters(forward)[0].name
        self.plans = Plans(forward, _match_layer)

    def around(self, inner: Callable[..., Any], original: ModuleClass) -> Callable[..., Any]:
        def forward(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            bypasses = bypass_test(args[0] if args else kwargs.get(self.input))
            result = bypasses and self._run(layer, args, kwargs, bypasses)
            return inner(layer, *args, **kwargs) if result is None else result

        return forward

    def _run(
        self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], bypasses: Bypasses
    ) -> Tensor | None:
        plan, given = self.plans.for_call(layer, args, kwargs)
        if plan is None or plan.input != self.input:
            return None
        x, children = given[plan.input], submodules(layer)
        module = children[plan.attention]
        attention = _attention_of(active_rule(module))
        # The kernels' sums are contiguous, while torch's have the layout of `x`.
        if attention is None or not (bypasses(module) and x.is_contiguous()):
            return None
        norm = norm_operands(children[plan.attention_norm], x, x.dtype, bypasses)
        args, kwargs = filled(plan.arguments, given)
        if norm is None or (args[0] if args else kwargs.get(attention.input)) is not x:
            return None
        attended = attention.run(module, args, kwargs, bypasses, norm)
        if attended is None:
            return None
        branch, stream = _after(plan.after_attention, children, attended.output), attended.stream
        del attended
        branch, stream = _feed_forward(plan, children, stream, branch, bypasses)
        total: Tensor = stream + _after(plan.after_mlp, children, branch)
        return total


def _attention_of(rule: Any) -> SelfAttention | None:
    last = rule.wrappers[-1] if type(rule) is Block and rule.wrappers else None
    return last if isinstance(last, SelfAttention) else None


def _after(steps: tuple[Step, ...], children: Any, x: Any) -> Any:
    for step in steps:
        x = children[step](x) if isinstance(step, str) else x * step
    return x


def _feed_forward(
    plan: LayerPlan, children: Any, stream: Any, branch: Any, bypasses: Bypasses
) -> tuple[Any, Any]:
    """The block's result for `stream + branch`, and that sum."""
    norm, mlp = children[plan.mlp_norm], children[plan.mlp]
    call = None
    if is_ordinary(branch) and branch.shape == stream.shape:
        rule = active_rule(mlp)
        operands = norm_operands(norm, stream, stream.dtype, bypasses)
        if operands and type(rule) is MLP and not plan.mlp_returns_tuple and bypasses(mlp):
            results = rule.run_fused(mlp, stream, bypasses, operands, branch)
            if results:
                return results[0], results[1]
        if operands and isinstance(norm_rule := active_rule(norm), NormRule):
            call = norm_rule.call_for(norm, stream, torch.promote_types(stream.dtype, branch.dtype))
    if call is None:
        stream = stream + branch
        normed = norm(stream)
    else:
        normed, stream = call.add(branch, stream, None)
    result = mlp(normed)
    return result[0] if plan.mlp_returns_tuple else result, stream


def _match_layer(trace: Trace) -> LayerPlan:
    middle, result, after_mlp = _residual_add(trace.result)
    source = item_of(result, 0, "child")
    mlp = child_call(source or result)
    mlp_norm = mlp and child_call(mlp[1])
    if mlp is None or mlp_norm is None or mlp_norm[1] is not middle:
        raise Unrecognised("it has no feed-forward block")
    x, result, after_attention = _residual_add(middle)
    call = item_of(result, 0, "child")
    norms = [node for node in trace.users(x) if not node.is_metadata and node is not middle]
    norm = child_call(norms[0]) if len(norms) == 1 else None
    if x.op != "input" or call is None or norm is None or call.operands.count(norms[0]) != 1:
        raise Unrecognised("it has no attention block")
    args = tuple(x if each is norms[0] else each for each in call.args[1:])
    kwargs = {name: x if each is norms[0] else each for name, each in call.kwargs.items()}
    return LayerPlan(
        x.args[0],
        norm[0],
        call.args[0],
        template_of((args, kwargs)),
        after_attention,
        mlp_norm[0],
        mlp[0],
        source is not None,
        after_mlp,
    )


def _residual_add(total: Any) -> tuple[Node, Node, tuple[Step, ...]]:
    """The stream before the add, the block's result, and the steps from that to the add."""
    is_add = isinstance(total, Node) and total.op == "add" and not total.kwargs
    if not is_add or len(total.operands) != 2:
        raise Unrecognised("it has no residual add")
    stream, node = total.args if total.args[0] in total.args[1].ancestors() else total.args[::-1]
    steps: list[Step] = []
    while True:
        call = child_call(node)
        block_input = call and child_call(call[1])
        if node.op == "mul" and len(node.operands) == 1 and type(node.args[1]) in (int, float):
            node, step = node.args
        elif call and not (block_input and block_input[1] is stream):
            step, node = call
        else:
            return stream, node, tuple(steps)
        steps.insert(0, step)


# Modules of one class share the wrapper, and so their subclass.
_wrapper = functools.cache(DecoderLayer)


def find_decoder_layer(
    module: nn.Module, forward: Any, given: tuple[str, ...]
) -> DecoderLayer | None:
    """`given` names the arguments of a usual call."""
    if not given or not any(_attention_of(rule_of(each)) for each in submodules(module).values()):
        return None
    wrapper = _wrapper(forward)
    plan, _ = wrapper.plans.for_call(module, (), dict.fromkeys(given, Tensor))
    return None if plan is None else wrapper
