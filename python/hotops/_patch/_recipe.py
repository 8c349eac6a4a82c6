"""What every kind of swap has to say about itself."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

ModuleClass = type[nn.Module]

# The packages whose decorators transformers puts on its own functions.
_STOCK_DECORATORS = ("transformers.", "kernels.")


@dataclass(frozen=True)
class Recipe(ABC):
    """Describes a subclass of a module's original class."""

    summary: ClassVar[str]  # For the report.

    @abstractmethod
    def members(self, original: ModuleClass) -> dict[str, Any]:
        """The subclass's namespace."""

    def base(self, original: ModuleClass) -> ModuleClass:
        return original

    def objection(self, module: nn.Module, original: ModuleClass) -> str | None:
        """Why this module has to stay as it is, if it does."""
        return None


def bare_forward(original: ModuleClass) -> Callable[..., Any]:
    """The forward function without its decorators."""
    function: Callable[..., Any] = inspect.unwrap(original.forward)
    return function


def home_of(function: Any) -> str:
    """The module that defines it. `__module__` won't do, as `functools.wraps` copies that."""
    home: str = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    return home


def is_stock(function: Any, usual_home: str) -> bool:
    """Whether `function` is as the module `usual_home` defines it: not replaced or wrapped."""
    home = home_of(function)
    if hasattr(function, "__wrapped__"):
        return home.startswith(_STOCK_DECORATORS) and is_stock(function.__wrapped__, usual_home)
    return home == usual_home


def unknown_steps(original: ModuleClass, known: set[str]) -> str | None:
    """An objection if the forward that we would replace uses anything but the `known` names."""
    unknown = sorted(set(bare_forward(original).__code__.co_names) - known)
    return f"its forward also uses {', '.join(unknown)}" if unknown else None


def positional_names(original: ModuleClass) -> tuple[str, ...]:
    """The names of the arguments that forward takes by position, after self."""
    code = bare_forward(original).__code__
    return code.co_varnames[1 : code.co_argcount]
