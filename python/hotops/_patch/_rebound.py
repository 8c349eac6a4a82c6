"""Copies of transformers' forward functions, in which some global names mean something else."""

import logging
import sys
from collections.abc import Callable, Mapping
from types import CellType, FunctionType
from typing import Any

from hotops._patch._recipe import ModuleClass, bare_forward
from hotops._patch._stock import Binding


def rebound_forward(original: ModuleClass, meanings: Mapping[str, Any]) -> Callable[..., Any]:
    """The copy has its own globals. Call the original instead if `used_globals` have changed."""
    return _with_globals(original.forward, meanings)


def used_globals(original: ModuleClass) -> list[Binding]:
    """The globals that the forward names, with their present values."""
    source = sys.modules[original.__module__]
    return [
        (source, name, value)
        for name in sorted(vars(source).keys() & bare_forward(original).__code__.co_names)
        # The compiler can't compare loggers.
        if not isinstance(value := getattr(source, name), logging.Logger)
    ]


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
