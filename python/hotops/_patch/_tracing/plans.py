"""Plans that replace a forward which has no branch, for the arguments that a call really brings.

Code tests its optional arguments with `is None`, which a symbol can't notice. So each combination
of absent arguments and flags is traced when it first comes.
"""

import inspect
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from torch import nn

from hotops._patch._classes import original_class
from hotops._patch._stock import home_of
from hotops._patch._tracing.guards import Guards
from hotops._patch._tracing.sandbox import is_constant
from hotops._patch._tracing.symbol import Node, Unrecognised
from hotops._patch._tracing.trace import CASES, TENSOR, Trace, Tracer

Plan = TypeVar("Plan")

_MAX_TRACES = 8  # Of one module and signature. Code that reads a counter would never settle.
_MAX_SHARED = 8
_RENAMES = "transformers.utils.deprecation"
# Only the outermost decorator for checkpointing acts, and that one stays. That of the Hub's kernels
# matters only to opaque calls.
_IDLE = "transformers.modeling_layers", "kernels."


class _Entry(NamedTuple):
    guards: Guards
    plan: Any
    traces: int = 0


class Plans(Generic[Plan]):
    """`match` makes a trace's plan, or raises `Unrecognised`. `is_opaque` is the tracer's."""

    def __init__(
        self,
        forward: Any,
        match: Callable[[Trace], Plan],
        is_opaque: Callable[[Any], bool] = lambda _: False,
    ) -> None:
        self._forward, self._match, self._is_opaque = forward, match, is_opaque
        code = inspect.unwrap(forward).__code__
        self._positional = code.co_varnames[1 : code.co_argcount]
        self._shared: dict[tuple[Any, ...], list[_Entry]] = {}
        self._own: WeakKeyDictionary[nn.Module, dict[tuple[Any, ...], _Entry]] = WeakKeyDictionary()

    def for_call(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Plan | None, dict[str, Any]]:
        """The plan, and the arguments by name."""
        given = dict(zip(self._positional, args, strict=False)) | kwargs if args else kwargs
        if (
            len(given) != len(args) + len(kwargs)
            or original_class(module).forward is not self._forward
        ):
            return None, given
        flags = [x if x is None or type(x) is bool else TENSOR for x in given.values()]
        key = (module.training, *given, *flags)
        own = self._own.get(module) or self._own.setdefault(module, {})
        entry = own.get(key)
        if entry is None or not entry.guards.hold(module):
            traces = 0 if entry is None else entry.traces
            entry = own[key] = self._find(module, key, dict(zip(given, flags, strict=True)), traces)
        return entry.plan, given

    def _find(self, module: nn.Module, key: Any, arguments: dict[str, Any], traces: int) -> _Entry:
        shared = self._shared.setdefault(key, [])
        for entry in shared:
            if entry.guards.hold(module):
                return entry._replace(traces=traces)
        if traces == _MAX_TRACES:
            return _Entry(Guards(), None)
        tracer = Tracer(inspect.unwrap(self._forward), module, self._is_opaque)
        try:
            self._check_decorators(arguments)
            plan = self._plan(tracer, arguments, module.training)
        except Unrecognised:
            plan = None
        shared[:] = _Entry(tracer.guards, plan), *shared[: _MAX_SHARED - 1]
        return _Entry(tracer.guards, plan, traces + 1)

    def _plan(self, tracer: Tracer, arguments: dict[str, Any], training: bool) -> Plan:
        plans = []
        for trace in tracer.exact(arguments, [case for case in CASES if case.training == training]):
            plans.append(self._match(trace))
            if trace.conditions or plans[-1] != plans[0]:
                raise Unrecognised("it has a branch")
        return plans[0]

    def _check_decorators(self, arguments: dict[str, Any]) -> None:
        """A plan skips them, so they must have nothing to do."""
        function = self._forward
        while hasattr(function, "__wrapped__"):
            home = home_of(function)
            if home == _RENAMES:
                is_idle = inspect.getclosurevars(function).nonlocals["old_name"] not in arguments
            else:
                is_idle = home.startswith(_IDLE)
            if not is_idle:
                raise Unrecognised("it has a decorator")
            function = function.__wrapped__


class Given(NamedTuple):
    """In a plan, this stands for an argument of the call, or for an item of one."""

    name: str
    item: int | None = None


_CONTAINERS = {Given, dict, tuple}


def template_of(value: Any) -> Any:
    """A traced value that is made of constants and arguments, with `Given` for the latter."""
    if isinstance(value, Node):
        if value.op == "input":
            return Given(value.args[0])
        if value.op == "getitem" and value.args[0].op == "input" and type(value.args[1]) is int:
            return Given(value.args[0].args[0], value.args[1])
    elif type(value) is dict:
        return {key: template_of(each) for key, each in value.items()}
    elif type(value) is tuple:
        return tuple(map(template_of, value))
    elif is_constant(value):
        return value
    raise Unrecognised("it computes an argument")


def filled(template: Any, given: dict[str, Any]) -> Any:
    kind = type(template)
    if kind is Given:
        value = given[template.name]
        return value if template.item is None else value[template.item]
    if kind is dict:  # Most of its values are constants or whole arguments. This saves their calls.
        values = template.copy()
        for key, each in template.items():
            if type(each) is Given and each.item is None:
                values[key] = given[each.name]
            elif type(each) in _CONTAINERS:
                values[key] = filled(each, given)
        return values
    return tuple([filled(each, given) for each in template]) if kind is tuple else template


def item_of(value: Any, index: int, op: str) -> Node | None:
    """The node of this op, if `value` is that item of its result."""
    is_item = isinstance(value, Node) and value.op == "getitem" and value.args[1] == index
    source: Node | None = value.args[0] if is_item and value.args[0].op == op else None
    return source


def child_call(value: Any) -> tuple[str, Node] | None:
    """The child's name and its one argument, if `value` is the result of such a call."""
    is_call = isinstance(value, Node) and value.op == "child" and not value.kwargs
    if is_call and len(value.args) == 2 and isinstance(value.args[1], Node):
        return value.args[0], value.args[1]
    return None
