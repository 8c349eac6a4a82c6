"""Patches a module again as it is unpickled. The code that was traced may have changed since."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from hotops._patch._classes import restore
from hotops._patch._rule import ModuleClass, Rule
from hotops._patch._walk import patch, patch_module


@dataclass(frozen=True)
class TraceAgain(Rule):
    """The rule of a module until its state has been set."""

    def forward(self, original: ModuleClass) -> Callable[..., Any]:
        return original.forward

    def members(self, original: ModuleClass) -> dict[str, Any]:
        def set_state(module: nn.Module, state: Any) -> None:
            restore(module)
            module.__setstate__(state)  # type: ignore[no-untyped-call]
            self.patch(module)

        return {"__setstate__": set_state}

    def patch(self, module: nn.Module) -> None:
        patch_module(module)


@dataclass(frozen=True)
class PatchAgain(TraceAgain):
    """For a language model that the first release pickled, whose head must be found anew."""

    keep_logits: bool = False

    def patch(self, module: nn.Module) -> None:
        patch(module, keep_logits=self.keep_logits)
