"""Notices when other code has replaced a function of torch or transformers.

A rule does the work of some such functions without calling them. That is right only while they are
*stock*: as their library defines them, neither replaced nor wrapped.
"""

import importlib
from collections.abc import Iterable
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

# The packages whose decorators transformers puts on its own functions.
_STOCK_DECORATORS = ("transformers.", "kernels.")

# Says that `getattr(owner, name)` is `value`.
Binding = tuple[Any, str, Any]


class Function(NamedTuple):
    """The function that code in `module` reaches by the dotted `path`, and where it is defined."""

    module: str
    path: str
    home: str | None = None  # None for `module` itself.

    def bindings(self) -> list[Binding]:
        """Each step along the path, as it resolves at present."""
        steps: list[Binding] = []
        owner: Any = importlib.import_module(self.module)
        for name in self.path.split("."):
            steps.append((owner, name, getattr(owner, name)))
            owner = steps[-1][-1]
        return steps

    def is_stock(self) -> bool:
        _, name, function = self.bindings()[-1]
        return is_stock(function, name, self.home or self.module)


def torch_function(name: str) -> Function:
    return Function("torch.nn", f"functional.{name}", "torch.nn.functional")


def home_of(function: Any) -> str:
    """The module that defines it. `__module__` won't do, as `functools.wraps` copies that."""
    home: str = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    return home


def is_stock(function: Any, name: str, home: str) -> bool:
    """Whether `function` is the one that the module `home` defines under this name."""
    if isinstance(function, BuiltinFunctionType):
        return function.__name__ == name
    if hasattr(function, "__wrapped__"):
        is_their_decorator = home_of(function).startswith(_STOCK_DECORATORS)
        return is_their_decorator and is_stock(function.__wrapped__, name, home)
    if not isinstance(function, FunctionType):
        return type(function).__module__ == home  # As the `kernels` package wraps a function.
    # Edited source that was run with `exec` has the module's globals, but not its file.
    code = function.__code__
    is_from_file = PurePath(code.co_filename).stem == home.rpartition(".")[2]
    return home_of(function) == home and is_from_file and code.co_name == name


def snapshot(functions: Iterable[Function]) -> tuple[Binding, ...]:
    """What `is_unchanged` needs to notice that one of the functions has been replaced since."""
    bindings: list[Binding] = []
    for each in functions:
        bindings += each.bindings()
        function = bindings[-1][-1]
        if isinstance(function, FunctionType):  # Some tools edit a function in place.
            bindings.append((function, "__code__", function.__code__))
    return tuple(bindings)


def is_unchanged(bindings: Iterable[Binding]) -> bool:
    """Cheap enough for every call. torch.compile traces it, and recompiles when it changes."""
    for owner, name, value in bindings:  # noqa: SIM110  (a generator takes twice as long)
        if getattr(owner, name) is not value:
            return False
    return True
