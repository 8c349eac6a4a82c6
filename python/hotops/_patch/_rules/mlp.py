"""Feed-forward blocks: one or two projections, an activation, and then more children in turn."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hotops._patch._ahead import NORM_INPUTS, take_result
from hotops._patch._bypass import Bypasses, bypass_test
from hotops._patch._checkpoints import as_in_first_run, may_run_again
from hotops._patch._rule import ModuleClass, TracedRule
from hotops._patch._rules.activation import Activation, activate, can_skip_activation
from hotops._patch._rules.lora import layer_operands, patches_new_adapters
from hotops._patch._rules.projections import call_together
from hotops._patch._tracing.algebra import ACTIVATIONS, Evaluator, Formula, variable
from hotops._patch._tracing.symbol import Node, Unrecognised
from hotops._patch._tracing.trace import TENSOR, Trace, Tracer, required
from hotops._private_api import submodules
from hotops.nn import functional
from hotops.nn._fast_path import fast_ops, is_ordinary, linear_parameters
from hotops.nn._sublayer import Norm, sublayer


class Steps(NamedTuple):
    """`after(function(gate) * up)`, by the names of the children."""

    projections: tuple[str, ...]  # In the order of their calls.
    gate: int  # Which projection, or which half of a joined one.
    is_gated: bool
    function: str
    activation: str | None  # The child that computes `function`, if the forward doesn't.
    after: tuple[str | float, ...]  # A number is the probability of a dropout.


@dataclass(frozen=True)
class MLP(TracedRule):
    in_training: Steps
    in_evaluation: Steps
    activation: Activation | None
    activation_class: ModuleClass | None

    @property
    def summary(self) -> str:  # type: ignore[override]
        return (
            "activation fused with its gate" if self.in_training.is_gated else "hotops's activation"
        )

    def forward(self, original: ModuleClass) -> Callable[..., Any]:
        def forward(mlp: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            steps = self.in_training if mlp.training else self.in_evaluation
            if len(args) != 1 or kwargs or not self._skips_activation(mlp):
                return original.forward(mlp, *args, **kwargs)
            bypasses = bypass_test(args[0])
            results = bypasses and self._fused(mlp, steps, args[0], bypasses)
            return results[0] if results else _run(mlp, steps, args[0])

        return forward

    def members(self, original: ModuleClass) -> dict[str, Any]:
        return patches_new_adapters(original)

    def run_fused(
        self, mlp: nn.Module, x: Tensor, bypasses: Bypasses, norm: Norm, branch: Tensor
    ) -> list[Tensor]:
        """The result for the norm of `x + branch`, and that sum. Empty if nothing was done."""
        steps = self.in_training if mlp.training else self.in_evaluation
        if not self._skips_activation(mlp):
            return []
        return self._fused(mlp, steps, x, bypasses, norm, branch)

    @staticmethod
    def _fused(
        mlp: nn.Module,
        steps: Steps,
        x: Tensor,
        bypasses: Bypasses,
        norm: Norm | None = None,
        branch: Tensor | None = None,
    ) -> list[Tensor]:
        """A gated block with a linear layer after its gate, as one op."""
        down = steps.after[0] if steps.after else None
        is_joined = len(steps.projections) == 1
        if not (steps.is_gated and isinstance(down, str)) or (is_joined and steps.gate != 0):
            return []
        children = submodules(mlp)
        names = *steps.projections[:: -1 if steps.gate else 1], down
        layers: list[Any] = [layer_operands(children[name], bypasses) for name in names]
        if None in layers:
            return []
        source = None
        if norm is None:
            source, norm = take_result(NORM_INPUTS, x) or (None, None)
        gating = steps.function, layers.pop()
        results = sublayer(x, layers, norm=norm, branch=branch, gating=gating, norm_input=source)
        if results:
            results[0] = _run_after(children, steps.after[1:], results[0])
        return results

    def _skips_activation(self, mlp: nn.Module) -> bool:
        name, rule = self.in_training.activation, self.activation
        if name is None or rule is None:
            return True
        child = submodules(mlp)[name]
        return as_in_first_run(mlp, can_skip_activation(child, self.activation_class, rule))


def _run(mlp: nn.Module, steps: Steps, x: Tensor) -> Any:
    children = submodules(mlp)
    layers = [children[name] for name in steps.projections]
    parts: Any = call_together(layers, x) or [layer(x) for layer in layers]
    # The kernels' results are contiguous, while torch's keep a layout such as channels-last.
    is_ours = is_ordinary(parts[0]) and is_ordinary(parts[-1]) and parts[0].is_contiguous()
    # The kernel takes a joined projection whole if its gate comes first.
    if steps.is_gated and len(parts) == 1 and not (is_ours and steps.gate == 0):
        parts = parts[0].chunk(2, -1)
    gate, up = parts[steps.gate], parts[1 - steps.gate] if len(parts) == 2 else None
    after = steps.after
    down = children[after[0]] if after and isinstance(after[0], str) else None
    if not is_ours:
        y = _ATEN[steps.function](gate)
        y = y if up is None else y * up
    elif not steps.is_gated:
        y = activate(gate, steps.function)
    # Fused, the gated values need not be kept for the backward pass. A checkpoint drops them
    # anyway, and must save the same tensors again even if `down` gains a hook.
    elif (parameters := linear_parameters(down)) is not None and not may_run_again():
        y = fast_ops(gate)._gated_linear(gate, up, *parameters, steps.function)
        after = after[1:]
    else:
        y = torch.ops.hotops._gated.default(gate, up, steps.function)
    return _run_after(children, after, y)


def _run_after(children: Mapping[str, Any], after: tuple[str | float, ...], y: Any) -> Any:
    for step in after:
        if isinstance(step, str):
            y = children[step](y)
        else:
            y = (functional if is_ordinary(y) else nn.functional).dropout(y, step)
    return y


_ATEN: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": nn.functional.silu,
    "gelu": nn.functional.gelu,
    "gelu_tanh": lambda x: nn.functional.gelu(x, approximate="tanh"),
    "squared_relu": lambda x: x.relu().square(),
}


def recognise_mlp(
    tracer: Tracer, activations: Mapping[str, tuple[ModuleClass, Activation]]
) -> MLP | None:
    """`activations` are the children that compute one. None if their own rules leave no more."""
    names = required(tracer.function)
    if len(names) != 1:
        raise Unrecognised("it takes several arguments")
    functions = {name: rule.function for name, (_, rule) in activations.items()}
    found: dict[bool, Steps] = {}
    for trace in tracer.exact({names[0]: TENSOR}):
        steps = _steps(trace, functions)
        if found.setdefault(trace.case.training, steps) != steps or (
            found[True]._replace(after=()) != steps._replace(after=())
        ):
            raise Unrecognised("its steps depend on the input's shape or dtype, or on a mode")
    steps = found[True]
    if not steps.is_gated and steps.activation is not None:
        return None
    cls, rule = (None, None) if steps.activation is None else activations[steps.activation]
    return MLP(tracer.guards, steps, found[False], rule, cls)


def _steps(trace: Trace, functions: Mapping[str, str]) -> Steps:
    after: list[str | float] = []
    node = trace.result
    while isinstance(node, Node):
        if node.op == "dropout":
            node, probability = _dropout(*node.args, **node.kwargs)
            after[:0] = [probability] if probability else []
        elif _is_unary_child(node) and node.args[0] not in functions and not _is_projection(node):
            after.insert(0, node.args[0])
            node = node.args[1]
        else:
            break
    evaluate = _ChildEvaluator(functions)
    formula = evaluate(node)
    ops = {each.op for each in trace.nodes}
    if "autocast" in ops:
        raise Unrecognised("it turns autocast on or off")
    # Under autocast, the projections have another dtype than the input. A last one hides that.
    is_cast_visible = "cast" in ops and not any(isinstance(step, str) for step in after)
    if not isinstance(node, Node) or node.dtype is not trace.case.input_dtype or is_cast_visible:
        raise Unrecognised("it changes the activation's dtype")
    projections = tuple(each.args[0] for each in trace.nodes if _is_projection(each))
    if len(projections) in (1, 2) and len(set(projections)) == len(projections):
        activation = evaluate.activations[0] if evaluate.activations else None
        whole = [variable("child", name) for name in projections]
        halves = [variable("half", whole[0], index) for index in (0, 1)]
        pairs = whole if len(whole) == 2 else halves
        for (function, apply), gate in itertools.product(ACTIVATIONS.items(), (0, 1)):
            is_gated = formula == apply(pairs[gate]) * pairs[1 - gate]
            is_plain = len(whole) == 1 and formula == apply(whole[0])
            if (is_gated or is_plain) and len(evaluate.activations) < 2:
                return Steps(projections, gate, is_gated, function, activation, tuple(after))
    raise Unrecognised("it computes more than an activation and its gate between its projections")


def _dropout(
    input: Node, p: Any = 0.5, training: Any = True, inplace: bool = False, **others: Any
) -> tuple[Node, float]:
    if others or inplace or not isinstance(p, (int, float)) or not isinstance(training, bool):
        raise Unrecognised("it gives dropout other arguments")
    return input, float(p) if training else 0.0


def _is_unary_child(node: Node) -> bool:
    is_unary = len(node.args) == 2 and not node.kwargs
    return node.op == "child" and is_unary and isinstance(node.args[1], Node)


def _is_projection(node: Node) -> bool:
    return _is_unary_child(node) and node.args[1].op == "input"


class _ChildEvaluator(Evaluator):
    def __init__(self, functions: Mapping[str, str]) -> None:
        super().__init__()
        self.functions = functions
        self.activations: list[str] = []

    def op_child(self, name: str, x: Node) -> Formula:
        if isinstance(x, Node) and x.op == "input":
            return variable("child", name)
        if name not in self.functions:
            raise Unrecognised(f"hotops has no fused kernel for its {name}")
        self.activations.append(name)
        return ACTIVATIONS[self.functions[name]](self(x))

    def op_getitem(self, parts: Node, index: Any) -> Formula:
        if parts.op != "chunk":
            raise Unrecognised("it also uses a slice")
        return variable("half", self._halved(*parts.args, **parts.kwargs), index)

    def _halved(self, x: Node, chunks: int, dim: int = 0) -> Formula:
        if (chunks, dim) != (2, -1):
            raise Unrecognised("it splits its projection into other parts than two halves")
        return self(x)
