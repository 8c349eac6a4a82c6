"""A function that applies a rotary embedding (RoPE) to one or two tensors of heads.

Which columns it pairs can depend on the widths and on its other arguments, so that is worked out
at the first call with each combination of those.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops._patch._rules.rotary_layout import Layout, Operand, find_layouts
from hotops._patch._stock import home_of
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
_ROWS = "bs", "1s"  # Tables for each sequence, and for all.

# The arguments of a call, each as its name and its value. A tensor's value is `tuple(Operand)`.
_Signature = tuple[tuple[str, bool, Any], ...]


class _Plan(NamedTuple):
    heads: tuple[str, ...]
    tables: tuple[str, ...]
    returns_tuple: bool
    dtypes: tuple[torch.dtype, ...]  # Those of the results, without autocast.
    joins: bool  # Its last step joins parts, which makes the results contiguous.
    layouts: tuple[Layout, ...]


class _FittedPlan(NamedTuple):
    """A plan for one call's shapes, with the places of its tensors among the arguments."""

    heads: list[int]
    tables: list[int]
    returns_tuple: bool
    dtypes: tuple[torch.dtype, ...]
    joins: bool
    layout: Layout


class Pairing(NamedTuple):
    interleaved: bool
    widens: bool  # The function's results are wider than the heads.


@dataclass(frozen=True, eq=False)
class Rotary:
    tracer: Tracer
    number: int  # Its place in `_functions`, as the compiler passes only constants to `_plan`.
    plans: dict[_Signature, Any] = field(default_factory=dict)
    pairings: dict[tuple[Any, ...], Pairing | None] = field(default_factory=dict)
    summary = "rotary embedding in one kernel"

    def pairing(
        self, dtype: torch.dtype, dim: int, table_dtype: torch.dtype, width: int, options: Any
    ) -> Pairing | None:
        """For a call on q, k, cos and sin that are laid out as `apply_rotary` takes them."""
        key = dtype, dim, table_dtype, width, options
        if key not in self.pairings:
            names = tuple(each.name for each in parameters(self.tracer.function, is_method=False))
            operands = [(dtype, 4, dim)] * 2 + [(table_dtype, 3, width)] * 2
            tensors = [(name, True, each) for name, each in zip(names, operands, strict=False)]
            plan = _plan(self.number, (*tensors, *[(name, False, x) for name, x in options]))
            self.pairings[key] = None
            if plan is not None and plan[:3] == (names[:2], names[2:4], True):
                layouts, widens = {Layout(*each) for each in plan[-1]}, plan[3] != (dtype, dtype)
                for interleaved in (False, True):
                    if all(Layout("bhs", t, interleaved, False, (), 1) in layouts for t in _ROWS):
                        self.pairings[key] = Pairing(interleaved, widens)
        return self.pairings[key] if self.tracer.guards.hold(None) else None

    def instead_of(self, theirs: Callable[..., Any]) -> Callable[..., Any]:
        names = tuple(each.name for each in parameters(self.tracer.function, is_method=False))
        guards, number = self.tracer.guards, self.number
        # Other code may `view` the results. transformers' attention doesn't, and is spared a copy.
        needs_layout = not home_of(self.tracer.function).startswith("transformers.")
        recent: dict[tuple[Any, ...], _FittedPlan | None] = {}

        def fit(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _FittedPlan | None:
            given = {**dict(zip(names, args, strict=False)), **kwargs}
            signature = _signature(given) if len(given) == len(args) + len(kwargs) else None
            plan = None if signature is None else _plan(number, signature)
            if plan is None:
                return None
            *name_lists, returns_tuple, dtypes, joins, layouts = plan
            heads, tables = ([given[name] for name in each] for each in name_lists)
            at = [[list(given).index(name) for name in each] for each in name_lists]
            for each in layouts:
                if Layout(*each).fits(heads, tables):
                    return _FittedPlan(at[0], at[1], returns_tuple, dtypes, joins, Layout(*each))
            return None

        def rotate(*args: Any, **kwargs: Any) -> Any:
            values = (*args, *kwargs.values())
            if not guards.hold(None):
                fitted = None
            elif torch.compiler.is_compiling() or is_tracing():
                fitted = fit(args, kwargs)
            else:
                key = (*kwargs, *map(_key, values))
                if key not in recent:
                    if len(recent) > 64:
                        recent.clear()
                    recent[key] = fit(args, kwargs)
                fitted = recent.get(key)
            if fitted is None:
                return theirs(*args, **kwargs)
            heads = [values[at] for at in fitted.heads]
            rotated = fitted.layout.rotate(heads, [values[at] for at in fitted.tables])
            # Under autocast, attention would cast a wider result back.
            if rotated[0].dtype != fitted.dtypes[0] or rotated[-1].dtype != fitted.dtypes[-1]:
                keeps = autocast_dtype(heads[0]) is not None
                rotated = rotated if keeps else list(map(Tensor.to, rotated, fitted.dtypes))
            if needs_layout:
                rotated = [
                    y.contiguous() if fitted.joins or x.is_contiguous() else y
                    for x, y in zip(heads, rotated, strict=True)
                ]
            return tuple(rotated) if fitted.returns_tuple else rotated[0]

        return rotate


_functions: list[Rotary] = []


def _key(value: Any) -> Any:
    """All that a `_FittedPlan` depends on."""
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
    traces = _polynomial(tracer, dict.fromkeys(operands, TENSOR) | constants)
    trace, results = traces[0], nodes_in(traces[0].result)
    used = {n.args[0] for each in traces for n in each.nodes if n.op == "input" and each.users(n)}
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
    typed = tracer.exact(inputs | constants, [Case(torch.float32, operands[heads[0]].dtype)])
    dtypes = {tuple(n.dtype or torch.float32 for n in nodes_in(each.result)) for each in typed}
    if len(dtypes) > 1:
        raise Unrecognised("its dtype depends on a shape")
    last = results[0]
    while last.op in ("cast", "to", "type_as"):
        last = last.args[0]
    returns_tuple, joins = not isinstance(trace.result, Node), last.op not in _ARITHMETIC
    return _Plan(heads, tables, returns_tuple, dtypes.pop(), joins, tuple(layouts))


def _polynomial(tracer: Tracer, arguments: Mapping[str, Any]) -> list[Trace]:
    """Its traces, if the function is the same polynomial for every dtype and number of tokens."""
    cases = [case for case in CASES if case.training and case.input_dtype is case.weight_dtype]
    traces = list(tracer.exact(arguments, cases))
    # A plan is for one rank, so it may branch on that. Any other test must guard a `raise`.
    branches = [tuple(a for test, a in each.conditions if _is_about_rank(test)) for each in traces]
    forms = {(branch, _steps(trace)) for branch, trace in zip(branches, traces, strict=True)}
    if not len(forms) == len(set(branches)) == len(traces) / len(cases):
        raise Unrecognised("it branches on a shape or a dtype")
    for node in (node for trace in traces for node in trace.nodes):
        if node.is_metadata:
            continue
        if node.op not in _MOVES | _ARITHMETIC or node.is_overwritten or _is_conversion(node):
            raise Unrecognised(f"it also uses {describe(node)}")
        if node.op in _ARITHMETIC and any(each.is_metadata for each in node.operands):
            raise Unrecognised("it computes with a tensor's size")
        if node.op == "getitem" and _cuts_tokens(node.args[1]):
            raise Unrecognised("it treats some tokens or heads apart")
    return traces


def _is_about_rank(node: Node) -> bool:
    """Whether it is computed from nothing but the number of dims of tensors."""
    is_arithmetic = node.is_metadata and bool(node.operands)
    return node.op in ("dim", "ndim") or (is_arithmetic and all(map(_is_about_rank, node.operands)))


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
    return not all(map(_takes_all_tokens, slices))


def _takes_all_tokens(part: slice) -> bool:
    """`table[: x.shape[1]]` does too, since a layout fits only tables with a row for each token."""
    stop = part.stop
    is_size = isinstance(stop, Node) and stop.op == "getitem" and stop.args[0].op == "shape"
    return part.start in (None, 0) and part.step is None and (stop is None or is_size)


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
    heads = len(nodes_in(_polynomial(tracer, dict.fromkeys(names, TENSOR))[0].result))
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
