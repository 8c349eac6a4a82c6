"""A function that applies a rotary embedding (RoPE) to one or two tensors of heads.

Which columns it pairs can depend on the widths and on its other arguments, so that is worked out
at the first call with each of them.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops._patch._rules.rotary_layout import Layout, Operand, find_layouts
from hotops._patch._tracing.sandbox import is_constant
from hotops._patch._tracing.symbol import Case, Node, Unrecognised, nodes_in
from hotops._patch._tracing.trace import (
    CASES,
    TENSOR,
    Trace,
    Tracer,
    describe,
    parameters,
    required,
)
from hotops._private_api import constant_under_compile
from hotops.nn._fast_path import autocast_dtype, is_ordinary, is_tracing

# What a polynomial in the inputs is made of.
_MOVES = {
    *("input", "cast", "to", "contiguous", "getitem", "cat", "stack", "chunk", "split", "unbind"),
    *("reshape", "flatten", "unflatten", "unsqueeze", "squeeze", "transpose", "permute", "expand"),
    *("repeat_interleave", "view_as_complex", "view_as_real", "type_as"),
}
_ARITHMETIC = {"add", "sub", "mul", "neg"}

# The arguments of a call, each as its name and its value. A tensor's value is `tuple(Operand)`.
_Signature = tuple[tuple[str, bool, Any], ...]


class _Plan(NamedTuple):
    heads: tuple[str, ...]
    tables: tuple[str, ...]
    returns_tuple: bool
    dtypes: tuple[torch.dtype, ...]  # Those of the results, without autocast.
    layouts: tuple[Layout, ...]


class _Choice(NamedTuple):
    """A plan for one call's shapes, with the places of its tensors among the arguments."""

    heads: list[int]
    tables: list[int]
    returns_tuple: bool
    dtypes: tuple[torch.dtype, ...]
    layout: Layout


@dataclass(frozen=True, eq=False)
class Rotary:
    tracer: Tracer
    number: (
        int  # Its place in `_functions`. The compiler can pass nothing but constants to `_plan`.
    )
    plans: dict[_Signature, Any] = field(default_factory=dict)
    summary = "rotary embedding in one kernel"

    def instead_of(self, theirs: Callable[..., Any]) -> Callable[..., Any]:
        names = tuple(each.name for each in parameters(self.tracer.function, is_method=False))
        guards, number = self.tracer.guards, self.number
        recent: dict[tuple[Any, ...], _Choice | None] = {}

        def choose(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Choice | None:
            given = {**dict(zip(names, args, strict=False)), **kwargs}
            signature = _signature(given) if len(given) == len(args) + len(kwargs) else None
            plan = None if signature is None else _plan(number, signature)
            if plan is None:
                return None
            *name_lists, returns_tuple, dtypes, layouts = plan
            heads, tables = ([given[name] for name in each] for each in name_lists)
            at = [[list(given).index(name) for name in each] for each in name_lists]
            for each in layouts:
                if Layout(*each).fits(heads, tables):
                    return _Choice(at[0], at[1], returns_tuple, dtypes, Layout(*each))
            return None

        def rotate(*args: Any, **kwargs: Any) -> Any:
            values = (*args, *kwargs.values())
            if not guards.hold(None):
                choice = None
            elif torch.compiler.is_compiling() or is_tracing():
                choice = choose(args, kwargs)
            else:
                key = (*kwargs, *map(_key, values))
                if key not in recent:
                    if len(recent) > 64:
                        recent.clear()
                    recent[key] = choose(args, kwargs)
                choice = recent.get(key)
            if choice is None:
                return theirs(*args, **kwargs)
            heads = [values[at] for at in choice.heads]
            rotated = choice.layout.rotate(heads, [values[at] for at in choice.tables])
            # Under autocast, attention would cast a wider result back.
            if rotated[0].dtype != choice.dtypes[0] or rotated[-1].dtype != choice.dtypes[-1]:
                keeps = autocast_dtype(heads[0]) is not None
                rotated = rotated if keeps else list(map(Tensor.to, rotated, choice.dtypes))
            return tuple(rotated) if choice.returns_tuple else rotated[0]

        return rotate


_functions: list[Rotary] = []


def _key(value: Any) -> Any:
    """All that a `_Choice` depends on."""
    if is_ordinary(value):
        return value.shape, value.dtype
    if isinstance(value, (list, tuple)):
        return tuple(map(_key, value))
    return value if isinstance(value, (int, str)) else type(value)


def _signature(given: Mapping[str, Any]) -> _Signature | None:
    entries: list[tuple[str, bool, Any]] = []
    for name, value in given.items():
        if is_ordinary(value) and value.dim() > 0:
            entries.append(
                (name, True, (value.dtype, value.dim(), operator.index(value.shape[-1])))
            )
        elif value is None or isinstance(value, (int, str)):
            entries.append((name, False, value))
        elif isinstance(value, (list, tuple)) and all(isinstance(each, int) for each in value):
            entries.append((name, False, tuple(value)))
        else:
            return None
    return tuple(entries)


@constant_under_compile
def _plan(number: int, signature: _Signature) -> Any:
    """A `_Plan` as plain tuples, or None if this call is no rotary embedding."""
    rule = _functions[number]
    if signature not in rule.plans:
        try:
            plan = _make_plan(rule.tracer, signature)
            rule.plans[signature] = (*plan[:-1], tuple(map(tuple, plan.layouts)))
        except Unrecognised:
            rule.plans[signature] = None
    return rule.plans[signature]


def _make_plan(tracer: Tracer, signature: _Signature) -> _Plan:
    operands = {name: Operand(*value) for name, is_tensor, value in signature if is_tensor}
    constants = {name: value for name, is_tensor, value in signature if not is_tensor}
    trace = _polynomial(tracer, dict.fromkeys(operands, TENSOR) | constants)
    results = nodes_in(trace.result)
    used = {node.args[0] for node in trace.nodes if node.op == "input" and trace.users(node)}
    names = [each.name for each in parameters(tracer.function, False) if each.name in used]
    heads, tables = tuple(names[: len(results)]), tuple(names[len(results) :])
    if len(heads) not in (1, 2) or len(tables) not in (1, 2):
        raise Unrecognised("it takes other tensors than heads and tables of angles")
    if not all(operands[n].dtype.is_floating_point or operands[n].dtype.is_complex for n in names):
        raise Unrecognised("it takes integers")

    def call(some_heads: Sequence[Tensor], some_tables: Sequence[Tensor]) -> Sequence[Tensor]:
        unused = dict.fromkeys(operands, some_tables[0])
        tensors = dict(zip(names, (*some_heads, *some_tables), strict=True))
        result = tracer.function(**unused | tensors | constants)
        return [result] if isinstance(result, Tensor) else result

    layouts = find_layouts(call, *([operands[n] for n in each] for each in (heads, tables)))
    if not layouts:
        raise Unrecognised("its formula is no rotary embedding that hotops has a kernel for")
    inputs = {name: each.dtype.to_real() for name, each in operands.items()}
    typed = next(tracer.exact(inputs | constants, [Case(torch.float32, operands[heads[0]].dtype)]))
    dtypes = tuple(node.dtype or torch.float32 for node in nodes_in(typed.result))
    return _Plan(heads, tables, not isinstance(trace.result, Node), dtypes, tuple(layouts))


def _polynomial(tracer: Tracer, arguments: Mapping[str, Any]) -> Trace:
    """A trace, if the function is the same polynomial for every dtype and number of tokens."""
    cases = [case for case in CASES if case.training and case.input_dtype is case.weight_dtype]
    traces = list(tracer.exact(arguments, cases))
    if any(trace.conditions for trace in traces) or len({_steps(each) for each in traces}) > 1:
        raise Unrecognised("it branches on a shape or a dtype")
    for node in traces[0].nodes:
        if node.is_metadata:
            continue
        if node.op not in _MOVES | _ARITHMETIC or node.is_overwritten or _is_conversion(node):
            raise Unrecognised(f"it also uses {describe(node)}")
        if node.op in _ARITHMETIC and any(each.is_metadata for each in node.operands):
            raise Unrecognised("it computes with a tensor's size")
        if node.op == "getitem" and _cuts_tokens(node.args[1]):
            raise Unrecognised("it treats some tokens or heads apart")
    return traces[0]


def _steps(trace: Trace) -> str:
    steps = (node for node in trace.nodes if node.op != "cast")
    return repr([(node.op, [each for each in node.args if is_constant(each)]) for node in steps])


def _is_conversion(node: Node) -> bool:
    """Whether `to` does more than move a tensor to another's device."""
    others = (*node.args[1:], *node.kwargs.values())
    return node.op == "to" and not all(
        isinstance(each, Node) and each.is_metadata for each in others
    )


def _cuts_tokens(index: Any) -> bool:
    """Whether it has a slice at a fixed place, in another dim than the last."""
    index = index if isinstance(index, tuple) else (index,)
    ends_in_last_dim = any(each is ... for each in index) or len(index) == 4
    slices = [each for each in index[: -1 if ends_in_last_dim else None] if isinstance(each, slice)]
    return any(each != slice(None) for each in slices)


def looks_rotary(tracer: Tracer) -> bool:
    """Whether a function that has been traced is worth a word in the report."""
    turns = bool(tracer.ops & {"neg", "sub"}) and bool(tracer.ops & {"cat", "stack"})
    others = tracer.ops - _MOVES - _ARITHMETIC - {"shape", "floordiv", "rest"}
    return "mul" in tracer.ops and (turns or "view_as_complex" in tracer.ops) and len(others) < 3


def recognise_rotary(tracer: Tracer) -> Rotary:
    """Tries the usual calls, with tensors for all the arguments that it must have."""
    names = required(tracer.function, is_method=False)
    if len(names) < 2:
        raise Unrecognised("it takes no table of angles")
    if len(names) <= 4:
        _check_usual_calls(tracer, names)
    else:  # The last may be a multimodal model's sections, which only a call can tell.
        _polynomial(tracer, dict.fromkeys(names[:4], TENSOR) | dict.fromkeys(names[4:], (2, 1, 1)))
        if not looks_rotary(tracer):
            raise Unrecognised("it turns no pairs")
    _functions.append(Rotary(tracer, len(_functions)))
    return _functions[-1]


def _check_usual_calls(tracer: Tracer, names: tuple[str, ...]) -> None:
    heads = len(nodes_in(_polynomial(tracer, dict.fromkeys(names, TENSOR)).result))
    dtype = torch.complex64 if "view_as_complex" in tracer.ops else torch.float32
    size = 8
    for head_rank, rank, width in ((h, r, w) for h in (4, 3) for r in (3, 2, 4) for w in (1, 2)):
        operands = [(torch.float32, head_rank, size)] * heads + [(dtype, rank, size // width)] * 4
        signature = tuple((name, True, each) for name, each in zip(names, operands, strict=False))
        try:
            _make_plan(tracer, signature)
        except Unrecognised as reason:
            last = reason
        else:
            return
    raise last
