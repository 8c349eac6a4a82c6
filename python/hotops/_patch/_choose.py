"""Tries the rules on a module. A new rule goes in `_exact_rule` or in `_block`."""

from collections import defaultdict
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from hotops._patch._classes import original_class, rule_of
from hotops._patch._norm_call import NormRule
from hotops._patch._rebound import used_globals
from hotops._patch._rule import ModuleClass, Rule, has_python_forward
from hotops._patch._rules.activation import Activation, recognise_activation
from hotops._patch._rules.block import Block, Wrapper
from hotops._patch._rules.decoder_layer import find_decoder_layer
from hotops._patch._rules.drop_in import DROP_INS, drop_in_rule
from hotops._patch._rules.experts import is_experts, recognise_experts
from hotops._patch._rules.in_place import may_change_a_child, unsafe_norms
from hotops._patch._rules.lora import is_adapted, recognise_lora
from hotops._patch._rules.masks import find_masks
from hotops._patch._rules.mlp import recognise_mlp
from hotops._patch._rules.norm import NORM_OPS, NormFunction, recognise_norm
from hotops._patch._rules.projections import find_projections, is_linear
from hotops._patch._rules.residual import find_residual
from hotops._patch._rules.rotary import looks_rotary, recognise_rotary
from hotops._patch._rules.self_attention import find_self_attention
from hotops._patch._rules.transposed_linear import recognise_transposed_linear
from hotops._patch._tracing.guards import Guards
from hotops._patch._tracing.symbol import Unrecognised
from hotops._patch._tracing.trace import Tracer, required
from hotops._patch._varlen._mask import attention_tables
from hotops._private_api import function_inside_hub_wrapper, own_parameters, submodules


class Choice(NamedTuple):
    """`reason` says why the module, or a function that it calls, is a near miss."""

    rule: Any = None
    reason: str | None = None
    unsafe_norms: tuple[str, ...] = ()  # Children whose input the module later changes in place.


def choose(module: nn.Module) -> Choice:
    """The module's children must have their rules already."""
    original = original_class(module)
    if original in DROP_INS:
        return Choice(drop_in_rule(original))
    if is_adapted(module):
        return Choice(*recognise_lora(module))
    if original.__module__.startswith("hotops.") or not has_python_forward(original):
        return Choice()
    if is_experts(original):
        return _experts(module, original)
    exact = _exact_rule(module, original)
    if isinstance(exact.rule, Activation) and exact.rule.function == "silu":
        return Choice()  # On its own, torch's kernel is as fast. An MLP fuses it all the same.
    if exact.rule is not None:
        return exact
    block = _block(module, original)
    return block._replace(reason=exact.reason or block.reason)


# A model has few classes and many modules. Each result serves wherever its guards hold.
_known: dict[Any, list[tuple[Guards, Choice]]] = defaultdict(list)


def _remembered(
    key: Any, function: Any, module: nn.Module | None, decide: Callable[[Tracer], Choice]
) -> Choice:
    for guards, choice in _known[function, key]:
        if guards.hold(module):
            return choice
    tracer = Tracer(function, module)
    if module is not None:
        tracer.guards.bind(original_class(module), "forward", function)
    choice = decide(tracer)
    _known[function, key].append((tracer.guards, choice))
    return choice


def _exact_rule(module: nn.Module, original: ModuleClass) -> Choice:
    """A rule that does all of the forward's work."""
    children = {name: child for name, child in submodules(module).items() if child is not None}
    if not children:
        return _remembered(original, original.forward, module, _leaf)
    layers = sum(is_linear(child) for child in children.values())
    activations = _activations(module)

    def decide(tracer: Tracer) -> Choice:
        try:
            return Choice(recognise_mlp(tracer, activations))
        except Unrecognised as reason:
            is_near = layers in (2, 3) and (activations or tracer.ops & {"silu", "gelu"})
            is_small = len(children) < 6 and not own_parameters(module)
            has_one_input = len(required(tracer.function)) == 1
            return Choice(reason=str(reason) if is_near and is_small and has_one_input else None)

    key = original, layers, tuple(activations.items())
    return _remembered(key, original.forward, module, decide)


def _activations(module: nn.Module) -> dict[str, tuple[ModuleClass, Activation]]:
    """The children that compute one."""
    activations = {}
    for name, child in submodules(module).items():
        if child is None or submodules(child) or is_linear(child):
            continue
        cls = original_class(child)
        rule = _exact_rule(child, cls).rule if has_python_forward(cls) else None
        if isinstance(rule, Activation):
            activations[name] = cls, rule
    return activations


def _experts(module: nn.Module, original: ModuleClass) -> Choice:
    activations = _activations(module)

    def decide(tracer: Tracer) -> Choice:
        try:
            return Choice(recognise_experts(tracer, activations))
        except Unrecognised as reason:
            return Choice(reason=str(reason))

    return _remembered((original, tuple(activations.items())), original.forward, module, decide)


def _leaf(tracer: Tracer) -> Choice:
    reasons = []
    for recognise in (recognise_norm, recognise_activation, recognise_transposed_linear):
        try:
            return Choice(recognise(tracer))
        except Unrecognised as reason:
            reasons.append(str(reason))
    is_norm_like = tracer.ops & NORM_OPS or {"mean", "pow"} <= tracer.ops
    return Choice(reason=reasons[0] if is_norm_like else None)


def _function(tracer: Tracer) -> Choice:
    try:
        if len(required(tracer.function, is_method=False)) == 1:
            return Choice(NormFunction(recognise_norm(tracer)))
        return Choice(recognise_rotary(tracer))
    except Unrecognised as reason:
        return Choice(reason=str(reason) if looks_rotary(tracer) else None)


def _block(module: nn.Module, original: ModuleClass) -> Choice:
    """A rule that takes over some of the forward's steps."""
    if original.__module__.startswith("torch.") and not submodules(module):
        return Choice()
    named = used_globals(original.forward)
    plain = {name: function_inside_hub_wrapper(f) or f for name, f in named.items()}
    functions = {name: f for name, f in plain.items() if isinstance(f, FunctionType)}
    choices = {name: _remembered(None, f, None, _function) for name, f in functions.items()}
    rules = tuple((name, named[name], c.rule) for name, c in choices.items() if c.rule)
    if rules:  # The forward is copied anyway. Others reach the same kernels through SDPA.
        rules += attention_tables(named)
    reasons = [f"{name}: {choice.reason}" for name, choice in choices.items() if choice.reason]

    tracer = Tracer(original.forward, module)
    children = [child for child in submodules(module).values() if child is not None]
    found: list[Wrapper | None] = [None if rules else find_masks(tracer, functions)]
    has_norm = any(isinstance(rule_of(child), NormRule) for child in children)
    unsafe: tuple[str, ...] = ()
    if has_norm or sum(map(is_linear, children)) > 1:
        outline, given = tracer.outline()
        unsafe = unsafe_norms(module, outline)
        # These rules do a child's work early, so its weights must be final by then.
        if not may_change_a_child(outline):
            found.append(find_projections(tracer, outline, given))
            found.append(find_residual(tracer, outline))
        # These come last, and so run first. Where they can't, the others still apply.
        found.append(find_self_attention(module, original.forward, rules, given))
        found.append(find_decoder_layer(module, original.forward, given))
    wrappers = tuple(each for each in found if each is not None)
    rule: Rule | None = Block(rules, wrappers) if rules or wrappers else None
    return Choice(rule, "; ".join(reasons) or None, unsafe)
