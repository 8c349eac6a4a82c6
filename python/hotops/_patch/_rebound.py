"""Copies of a model's forward, in which some global names mean a function of ours."""

import builtins
import dis
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from hotops._patch._stock import is_unchanged
from hotops._patch._tracing.guards import MISSING
from hotops._private_api import uses_hub_kernel


class _Namespace:
    pass


def globals_owner(namespace: dict[str, Any]) -> Any:
    """An object whose attributes are these globals: their module, unless `exec` made them."""
    module = sys.modules.get(namespace.get("__name__", ""))
    if getattr(module, "__dict__", None) is namespace:
        return module
    owner = _Namespace()
    owner.__dict__ = namespace
    return owner


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def used_globals(forward: Any) -> dict[str, Any]:
    """The globals that the forward reads, with MISSING for those that are yet to be defined.

    Empty if it assigns one, which a copy would hide.
    """
    function = inspect.unwrap(forward)
    if not isinstance(function, FunctionType):
        return {}
    uses = [each for each in _instructions(function.__code__) if each.opname.endswith("_GLOBAL")]
    if any(each.opname != "LOAD_GLOBAL" for each in uses):
        return {}
    namespace = function.__globals__
    names = {each.argval for each in uses} - (vars(builtins).keys() - namespace.keys())
    return {name: namespace.get(name, MISSING) for name in sorted(names)}


def with_globals(forward: Any, meanings: Mapping[str, tuple[Any, Any]]) -> Callable[..., Any]:
    """`meanings` has their function and ours, by name.

    The original runs once a global has been defined or replaced, or the user has chosen a kernel
    from the Hub.
    """
    owner = globals_owner(inspect.unwrap(forward).__globals__)
    values = used_globals(forward) | {name: theirs for name, (theirs, _) in meanings.items()}
    undefined = [name for name, value in values.items() if value is MISSING]
    values = {name: value for name, value in values.items() if value is not MISSING}
    # The compiler can't compare loggers.
    bindings = [(owner, n, v) for n, v in values.items() if not isinstance(v, logging.Logger)]
    copy = _copy(forward, {name: ours for name, (_, ours) in meanings.items()})

    def rebound(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_current = is_unchanged(bindings) and not uses_hub_kernel(module)
        for name in undefined:
            is_current = is_current and not hasattr(owner, name)
        return (copy if is_current else forward)(module, *args, **kwargs)

    return rebound


def _copy(function: Any, meanings: Mapping[str, Any]) -> Callable[..., Any]:
    """A copy of `function`, inside copies of its decorators."""
    namespace, closure = function.__globals__, function.__closure__
    if hasattr(function, "__wrapped__"):
        inner = _copy(function.__wrapped__, meanings)
        closure = tuple(
            CellType(inner) if cell.cell_contents is function.__wrapped__ else cell
            for cell in closure or ()
        )
    else:
        namespace = {**namespace, **meanings}
        namespace.pop("__name__", None)  # Or torch.compile would read the module's globals instead.
    # The compiler caches by code object, so the copy needs its own.
    code = function.__code__.replace()
    copy = FunctionType(code, namespace, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__module__ = function.__module__
    return copy
