"""What every kind of swap has to say about itself."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from hotops._patch._stock import Function

ModuleClass = type[nn.Module]


@dataclass(frozen=True)
class Recipe(ABC):
    """Describes a subclass of a module's original class."""

    summary: ClassVar[str]  # For the report.

    @abstractmethod
    def forward(self, original: ModuleClass) -> Callable[..., Any]:
        """Makes the subclass's forward."""

    def base(self, original: ModuleClass) -> ModuleClass:
        return original

    def inlined(self, original: ModuleClass) -> list[Function]:
        """What the original forward calls and ours does not.

        While other code has replaced one of these, or the original forward, the module runs that.
        """
        return []

    def skip_reason(self, module: nn.Module, original: ModuleClass) -> str | None:
        """Why this module has to stay as it is, if it does."""
        return None


def bare_forward(original: ModuleClass) -> Callable[..., Any]:
    """The forward function without its decorators."""
    function: Callable[..., Any] = inspect.unwrap(original.forward)
    return function


def unknown_steps(original: ModuleClass, known: set[str]) -> str | None:
    """A skip reason if the original forward uses anything but the `known` names."""
    unknown = sorted(set(bare_forward(original).__code__.co_names) - known)
    return f"its forward also uses {', '.join(unknown)}" if unknown else None


def positional_names(original: ModuleClass) -> tuple[str, ...]:
    """The names of the arguments that forward takes by position, after self."""
    code = bare_forward(original).__code__
    return code.co_varnames[1 : code.co_argcount]
