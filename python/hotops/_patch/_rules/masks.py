"""A stack of layers that makes its masks with transformers' functions gets ours in their place.

See `_varlen/_stack.py`. The stack also need not look for packed sequences in positions that it
has counted itself: reading that answer lets the GPU's queue of kernels run dry in each step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from hotops._patch._rebound import with_globals
from hotops._patch._rule import Argument, ModuleClass
from hotops._patch._tracing.symbol import Node
from hotops._patch._tracing.trace import Tracer, parameters
from hotops._patch._varlen._makers import instead_of, is_mask_maker
from hotops._patch._varlen._stack import StackCall


@dataclass(frozen=True)
class Masks:
    makers: tuple[tuple[str, Callable[..., Any]], ...]
    # Without these arguments, the positions are a count. None if that is not known.
    unless: tuple[Argument, ...] | None
    summary = "skips padding and dense masks"

    def around(self, inner: Callable[..., Any], original: ModuleClass) -> Callable[..., Any]:
        meanings = {name: (theirs, instead_of(theirs)) for name, theirs in self.makers}
        ours, unless = with_globals(original.forward, meanings), self.unless

        def forward(stack: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            counts = unless is not None and all(each.of(args, kwargs) is None for each in unless)
            return StackCall(stack, ours, counts).run(args, kwargs)

        return forward


def find_masks(tracer: Tracer, functions: dict[str, Any]) -> Masks | None:
    """`functions` are the global ones that the forward names."""
    makers = {name: function for name, function in functions.items() if is_mask_maker(function)}
    return Masks(tuple(makers.items()), _uncounted(tracer, makers)) if makers else None


def _uncounted(tracer: Tracer, makers: dict[str, Any]) -> tuple[Argument, ...] | None:
    given = [each.name for each in parameters(tracer.function)[:1]]

    def counts(given: list[str]) -> list[bool]:
        """For each mask that is made from positions, whether they are a count."""
        calls = (node for node in tracer.guess(given).nodes if node.op == "call")
        masks = (each for each in calls if any(each.args[0].args[0] is f for f in makers.values()))
        return [_is_count(p) for each in masks if (p := each.kwargs.get("position_ids"))]

    if not (usual := counts(given)) or not all(usual):
        return None
    unless = [name for name in tracer.optional(given) if not all(counts([*given, name]))]
    return tuple(Argument.named(tracer.function, name) for name in unless)


def _is_count(node: Any) -> bool:
    """Whether it is `arange(length)`, perhaps with an offset and more dims in front."""
    if not isinstance(node, Node):
        return False
    rest = node.args[1:]
    if (
        node.op == "expand"
        or (node.op == "unsqueeze" and rest == (0,))
        or (node.op == "reshape" and rest == (*[1] * (len(rest) - 1), -1))
        or (node.op == "getitem" and rest == (0,))  # A multimodal model's positions in the text.
    ):
        return _is_count(node.args[0])
    if node.op == "add":  # A cache's length, for one. It has no dtype, as it is no tensor.
        return _is_count(node.args[0]) and getattr(node.args[1], "dtype", None) is None
    return node.op == "arange" and len(node.args) < 3 and "step" not in node.kwargs
