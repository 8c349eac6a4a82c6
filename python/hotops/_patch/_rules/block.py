"""A module whose own forward keeps running, with some of its steps done by our kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from hotops._patch._rebound import with_globals
from hotops._patch._rule import ModuleClass, Rule
from hotops._patch._rules.lora import patches_new_adapters


class FunctionRule(Protocol):
    @property
    def summary(self) -> str: ...

    def instead_of(self, theirs: Callable[..., Any]) -> Callable[..., Any]: ...


class Wrapper(Protocol):
    @property
    def summary(self) -> str: ...

    def around(self, inner: Callable[..., Any], original: ModuleClass) -> Callable[..., Any]: ...


@dataclass(frozen=True)
class Block(Rule):
    """`functions` are global ones that the forward calls: each one's name, itself and its rule."""

    functions: tuple[tuple[str, Callable[..., Any], FunctionRule], ...]
    wrappers: tuple[Wrapper, ...]
    is_traced = True

    @property
    def summary(self) -> str:  # type: ignore[override]
        summaries = [rule.summary for _, _, rule in self.functions]
        return ", ".join(dict.fromkeys(summaries + [each.summary for each in self.wrappers]))

    def forward(self, original: ModuleClass) -> Callable[..., Any]:
        forward: Callable[..., Any] = original.forward
        if self.functions:
            meanings = {name: (f, rule.instead_of(f)) for name, f, rule in self.functions}
            forward = with_globals(forward, meanings)
        for wrapper in self.wrappers:
            forward = wrapper.around(forward, original)
        return forward

    def members(self, original: ModuleClass) -> dict[str, Any]:
        return patches_new_adapters(original)
