"""Linear layers that share an input, as attention's query, key and value do.

They run as one autograd node, whose backward pass is little but the matmuls.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from hotops._patch._ahead import NORM_INPUTS, take_result
from hotops._patch._bypass import bypass_test
from hotops._patch._rule import Argument, ModuleClass
from hotops._patch._rules.lora import layer_operands
from hotops._patch._tracing.trace import Trace, Tracer
from hotops._private_api import autograd_modes, submodules, tensor_version
from hotops.nn._sublayer import sublayer


def call_together(layers: Sequence[Any], x: Any) -> list[Tensor]:
    """Each layer's result for `x`, or nothing if they have to be called one by one."""
    bypasses = bypass_test(x)
    operands: list[Any] = [bypasses and layer_operands(layer, bypasses) for layer in layers]
    if None in operands:
        return []
    # If an RMS norm made `x`, the backward pass can run it again, and `x` need not be kept.
    source, norm = take_result(NORM_INPUTS, x) or (None, None)
    return sublayer(x, operands, norm=norm, norm_input=source)


@dataclass(frozen=True)
class Projections:
    input: Argument
    layers: tuple[str, ...]
    unless: tuple[Argument, ...]  # Given one of these, the forward projects something else.
    summary = "projections share a backward pass"

    def around(self, inner: Callable[..., Any], original: ModuleClass) -> Callable[..., Any]:
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            x, children = self.input.of(args, kwargs), submodules(module)
            for argument in self.unless:
                x = x if argument.of(args, kwargs) is None else None
            layers: list[Any] = [children.get(name) for name in self.layers]
            # Tensors made in inference mode don't count their changes.
            is_counted = not is_compiling() and isinstance(x, Tensor) and not x.is_inference()
            results = call_together(layers, x) if is_counted else []
            if not results:
                return inner(module, *args, **kwargs)
            # The layers keep their class. For this call they get a forward that knows the answer.
            seen = tensor_version(x), autograd_modes()
            for layer in layers:
                layer.__dict__["forward"] = partial(_answer, layer, x, seen, [results.pop(0)])
            try:
                return inner(module, *args, **kwargs)
            finally:
                for layer in layers:
                    layer.__dict__.pop("forward", None)

        return forward


def _answer(
    layer: nn.Module, x: Tensor, seen: object, result: list[Tensor], /, *args: Any, **kwargs: Any
) -> Any:
    """Gives the result away, so that it lives no longer than the model's code needs it."""
    is_same = len(args) == 1 and args[0] is x and not kwargs
    if is_same and result and seen == (tensor_version(x), autograd_modes()):
        return result.pop()
    return type(layer).forward(layer, *args, **kwargs)


def find_projections(tracer: Tracer, outline: Trace, given: Sequence[str]) -> Projections | None:
    assert tracer.module is not None
    found = _shared_input(tracer.module, outline)
    if found is None:
        return None
    others = [(name, tracer.guess((*given, name))) for name in tracer.optional(given)]
    unless = [name for name, trace in others if _shared_input(tracer.module, trace) != found]
    argument = partial(Argument.named, tracer.function)
    return Projections(argument(found[0]), found[1], tuple(map(argument, unless)))


def _shared_input(module: nn.Module, trace: Trace) -> tuple[str, tuple[str, ...]] | None:
    for node in trace.nodes:
        if node.op != "input":
            break
        calls = [each for each in trace.users(node) if each.op == "child" and len(each.args) == 2]
        children = {submodules(module)[each.args[0]]: each.args[0] for each in calls}
        names = tuple(name for layer, name in children.items() if is_linear(layer))
        if len(names) > 1:
            return node.args[0], names
    return None


def is_linear(module: Any) -> bool:
    """Also under an adapter of PEFT's, which may be merged away later."""
    return isinstance(_base(module), nn.Linear)


def _base(module: Any) -> Any:
    children = submodules(module)  # A scripted module's has no `get`.
    return children["base_layer"] if "base_layer" in children else module  # noqa: SIM401
