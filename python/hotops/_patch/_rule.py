"""What every rule has to say about itself."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, ClassVar, NamedTuple

from torch import nn

from hotops._patch._stock import Function
from hotops._patch._tracing.guards import Guards

ModuleClass = type[nn.Module]


@dataclass(frozen=True)
class Rule(ABC):
    """Describes a subclass of a module's original class."""

    summary: ClassVar[str]  # For the report.
    calls_original: ClassVar[bool] = False  # Then it does not matter what that forward is.
    is_traced: ClassVar[bool] = False  # Then it refers to live code, and can't be pickled.

    @abstractmethod
    def forward(self, original: ModuleClass) -> Callable[..., Any]:
        """Makes the subclass's forward."""

    def base(self, original: ModuleClass) -> ModuleClass:
        return original

    def members(self, original: ModuleClass) -> dict[str, Any]:
        """What else the subclass defines."""
        return {}

    def inlined(self, original: ModuleClass) -> list[Function]:
        """Functions of torch or transformers whose work the rule does without calling them.

        While other code has replaced one of these, or the original forward, the module runs that.
        """
        return []

    def check(self) -> Callable[[nn.Module], bool] | None:
        """A test for each call, in place of that of `inlined` and of the original forward.

        While it is false, the module runs its original forward.
        """
        return None

    def __deepcopy__(self, memo: object) -> "Rule":
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        from hotops._patch._unpickling import TraceAgain  # It needs every rule.

        return (TraceAgain, ()) if self.is_traced else super().__reduce_ex__(protocol)


@dataclass(frozen=True)
class TracedRule(Rule):
    """Does all the work of a forward whose exact trace it has matched."""

    guards: Guards
    is_traced = True

    def check(self) -> Callable[[nn.Module], bool]:
        return self.guards.hold


class Argument(NamedTuple):
    """One of a forward's arguments, which a call may give by position or by name."""

    name: str
    position: int | None

    @staticmethod
    def named(forward: Any, name: str) -> "Argument":
        found = inspect.signature(forward).parameters
        is_positional = found[name].kind is not inspect.Parameter.KEYWORD_ONLY
        return Argument(name, list(found).index(name) - 1 if is_positional else None)

    def of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.position is not None and self.position < len(args):
            return args[self.position]
        return kwargs.get(self.name)

    def replaced(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], value: Any
    ) -> tuple[Any, Any]:
        if self.position is not None and self.position < len(args):
            return (*args[: self.position], value, *args[self.position + 1 :]), kwargs
        return args, kwargs | {self.name: value}


def has_python_forward(cls: ModuleClass) -> bool:
    """Containers have none, and a scripted module's is compiled."""
    forward = next(vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base))
    return isinstance(forward, FunctionType) and forward is not nn.Module.forward


def bare_forward(original: ModuleClass) -> Callable[..., Any]:
    """The forward function without its decorators."""
    function: Callable[..., Any] = inspect.unwrap(original.forward)
    return function


def positional_names(original: ModuleClass) -> tuple[str, ...]:
    """The names of the arguments that forward takes by position, after self."""
    code = bare_forward(original).__code__
    return code.co_varnames[1 : code.co_argcount]
