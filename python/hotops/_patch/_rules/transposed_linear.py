"""A linear layer that stores its weight as [inputs, outputs], as GPT-2's `Conv1D` does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hotops._patch._rule import ModuleClass, TracedRule
from hotops._patch._tracing.symbol import Node, Unrecognised
from hotops._patch._tracing.trace import TENSOR, Tracer, required
from hotops._private_api import own_parameters
from hotops.nn._fast_path import are_trained, is_eager_training
from hotops.nn._sublayer import sublayer


@dataclass(frozen=True)
class TransposedLinear(TracedRule):
    weight: str
    bias: str
    summary = "a leaner backward pass"

    def forward(self, original: ModuleClass) -> Callable[..., Any]:
        def forward(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            parameters: Any = own_parameters(layer)
            weight, bias = parameters.get(self.weight), parameters.get(self.bias)
            is_ours = len(args) == 1 and not kwargs and is_eager_training(args[0])
            is_ours = is_ours and are_trained([weight, bias])
            results = sublayer(args[0], [(weight.t(), bias, None, False)]) if is_ours else []
            return results[0] if results else original.forward(layer, *args, **kwargs)

        return forward


def recognise_transposed_linear(tracer: Tracer) -> TransposedLinear:
    found = set()
    for trace in tracer.exact(dict.fromkeys(required(tracer.function), TENSOR)):
        match _tree(trace.result):
            case (
                "reshape",
                ("addmm", ("weight", bias), ("reshape", x, -1, width), ("weight", weight)),
                ("add", ("getitem", shape, leading), (int(),)),
            ) if (
                x[0] == "input"
                and (shape, leading) == (("shape", x), slice(None, -1))
                and width == ("getitem", shape, -1)
            ):
                found.add((weight, bias))
            case _:
                raise Unrecognised("it is no linear layer")
    if len(found) != 1:
        raise Unrecognised("it is no linear layer")
    return TransposedLinear(tracer.guards, *found.pop())


def _tree(value: Any) -> Any:
    if isinstance(value, Node):
        return (value.op, *map(_tree, value.args), *value.kwargs.items())
    return tuple(map(_tree, value)) if isinstance(value, tuple) else value
