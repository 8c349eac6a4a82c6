"""Copies of transformers' forward functions, in which some global names mean something else."""

import logging
import sys
from collections.abc import Callable, Iterable, Mapping
from types import CellType, FunctionType
from typing import Any

from hotops._patch._recipe import ModuleClass, bare_forward


def rebound_forward(original: ModuleClass, meanings: Mapping[str, Any]) -> Callable[..., Any]:
    """The copy does not see what other code replaces later: ask `watch_forward` before a call."""
    return _with_globals(original.forward, meanings)


def watch_forward(original: ModuleClass, more_names: Iterable[str] = ()) -> Callable[[], bool]:
    """A test of whether the forward, the globals that it names and `more_names` are as now."""
    forward, source = original.forward, sys.modules[original.__module__]
    names = {*bare_forward(original).__code__.co_names, *more_names} & vars(source).keys()
    values = [
        (name, value)
        for name in sorted(names)
        # The compiler can't compare loggers.
        if not isinstance(value := getattr(source, name), logging.Logger)
    ]

    def is_unchanged() -> bool:
        return original.forward is forward and all(
            getattr(source, name) is value for name, value in values
        )

    return is_unchanged


def _with_globals(function: Any, meanings: Mapping[str, Any]) -> Callable[..., Any]:
    """A copy of `function`, inside copies of its decorators."""
    namespace, closure = function.__globals__, function.__closure__
    if hasattr(function, "__wrapped__"):
        inner = _with_globals(function.__wrapped__, meanings)
        closure = tuple(
            CellType(inner) if cell.cell_contents is function.__wrapped__ else cell
            for cell in closure or ()
        )
    else:
        namespace = {**namespace, **meanings}
        del namespace["__name__"]  # Or torch.compile would read the module's globals instead.
    # The compiler caches by code object, so the copy needs its own.
    code = function.__code__.replace()
    copy = FunctionType(code, namespace, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__module__ = function.__module__
    return copy
