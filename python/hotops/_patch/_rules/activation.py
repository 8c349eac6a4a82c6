"""Modules that compute SiLU, a GELU or squared ReLU, however they spell it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hotops._patch._classes import active_rule
from hotops._patch._rule import ModuleClass, TracedRule
from hotops._patch._tracing.algebra import ACTIVATIONS, Evaluator, variable
from hotops._patch._tracing.symbol import Unrecognised
from hotops._patch._tracing.trace import TENSOR, Tracer, required
from hotops.nn._fast_path import can_bypass, is_ordinary


@dataclass(frozen=True)
class Activation(TracedRule):
    function: str  # A key of `ACTIVATIONS`.
    argument: str
    summary = "hotops's kernel"

    def forward(self, original: ModuleClass) -> Callable[..., Any]:
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            x: Any = args[0] if args else kwargs.get(self.argument)
            if len(args) + len(kwargs) != 1 or not (is_ordinary(x) and x.is_floating_point()):
                return original.forward(module, *args, **kwargs)
            return activate(x, self.function)

        return forward


def can_skip_activation(module: nn.Module, cls: ModuleClass | None, rule: Activation) -> bool:
    """Whether a call of `module`, which matched `rule` as a `cls`, would still do only that."""
    is_same = rule.guards.hold(module) if type(module) is cls else active_rule(module) is rule
    return is_same and can_bypass(module)


def activate(x: torch.Tensor, function: str) -> Any:
    if function.startswith("gelu"):
        return torch.ops.hotops.gelu.default(x, "none" if function == "gelu" else "tanh")
    return torch.ops.hotops._activation.default(x, function)


def recognise_activation(tracer: Tracer) -> Activation:
    names = required(tracer.function)
    if len(names) != 1:
        raise Unrecognised("it takes several arguments")
    known = {formula(variable("input", names[0])): name for name, formula in ACTIVATIONS.items()}
    found = set()
    for trace in tracer.exact({names[0]: TENSOR}):
        found.add(known.get(Evaluator()(trace.result)))
        if None in found or len(found) > 1 or trace.result.dtype is not trace.case.input_dtype:
            raise Unrecognised("hotops has no kernel for its formula")
    return Activation(tracer.guards, str(found.pop()), names[0])
