"""What an expert computes between its two matmuls, as options of `hotops.nn.functional.moe`."""

import itertools
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

from hotops._patch._tracing.algebra import ACTIVATIONS, Evaluator, Formula, variable
from hotops._patch._tracing.symbol import Node, Unrecognised
from hotops._patch._tracing.trace import TENSOR, Trace, Tracer

_INPUT = "hidden"


class Form(NamedTuple):
    activation: str
    gated: bool = True
    interleaved: bool = False
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0

    def formula(self) -> Formula:
        function = ACTIVATIONS[self.activation]
        if not self.gated:
            return function(variable("input", _INPUT))
        gate, up = (_part(self.interleaved, index) for index in (0, 1))
        if self.limit is not None:
            gate, up = _clamped(gate, None, self.limit), _clamped(up, -self.limit, self.limit)
        return function(gate * self.alpha) * (1 / self.alpha) * (up + self.up_offset)


def recognise_form(tracer: Tracer, functions: Mapping[str, str]) -> tuple[Form, str | None]:
    """The form, and the child that it calls, if any. `functions` are what the children compute."""
    found = set()
    for trace in tracer.exact({_INPUT: TENSOR}):
        evaluate = _GateEvaluator(functions)
        formula = evaluate(trace.result)
        form = next((each for each in _candidates(trace) if each.formula() == formula), None)
        if form is None or len(evaluate.children) > 1:
            raise Unrecognised("hotops has no kernel for its activation")
        if trace.result.dtype is not trace.case.input_dtype:
            raise Unrecognised("it changes the activation's dtype")
        found.add((form, next(iter(evaluate.children), None)))
    if len(found) > 1:
        raise Unrecognised("its activation depends on the input's shape or dtype, or on a mode")
    return found.pop()


def _candidates(trace: Trace) -> Iterator[Form]:
    """The forms that can be built from the numbers in the code, the simplest first."""

    def numbers(*ops: str) -> list[float]:
        nodes = (node for node in trace.nodes if node.op in ops)
        arguments = (each for node in nodes for each in (*node.args, *node.kwargs.values()))
        return sorted({float(each) for each in arguments if isinstance(each, Real)})

    limits = [None, *(each for each in numbers("clamp", "clip", "clamp_max") if each > 0)]
    offsets, alphas = [0.0, *numbers("add")], [each for each in numbers("mul") if each > 0]
    yield from (Form(name, gated=False) for name in ACTIVATIONS)
    for interleaved, limit, offset in itertools.product((False, True), limits, offsets):
        yield from (Form(name, True, interleaved, limit, 1.0, offset) for name in ACTIVATIONS)
        yield from (Form("silu", True, interleaved, limit, alpha, offset) for alpha in alphas)


def _part(interleaved: bool, index: int) -> Formula:
    return variable("part", interleaved, index)


def _clamped(x: Formula, low: float | None, high: float | None) -> Formula:
    return variable("clamp", x, low, high)


class _GateEvaluator(Evaluator):
    def __init__(self, functions: Mapping[str, str]) -> None:
        super().__init__()
        self.functions = functions
        self.children: set[str] = set()

    def op_child(self, name: str, x: Node) -> Formula:
        if name not in self.functions:
            raise Unrecognised(f"hotops has no fused kernel for its {name}")
        self.children.add(name)
        return ACTIVATIONS[self.functions[name]](self(x))

    def op_getitem(self, source: Node, index: Any) -> Formula:
        if source.op == "chunk" and self._halves_input(*source.args, **source.kwargs):
            return _part(False, index)
        if self._is_input(source) and isinstance(index, tuple) and len(index) == 2:
            rows, columns = index
            if rows in (..., slice(None)) and isinstance(columns, slice):
                start = columns.start or 0
                if (columns.stop, columns.step) == (None, 2) and start in (0, 1):
                    return _part(True, start)
        raise Unrecognised("its gate and up are neither halves nor interleaved")

    def op_clamp(self, x: Node, min: Any = None, max: Any = None) -> Formula:
        return _clamped(self(x), min, max)

    op_clip = op_clamp

    def op_clamp_max(self, x: Node, max: Any) -> Formula:
        return _clamped(self(x), None, max)

    def _halves_input(self, x: Node, chunks: int, dim: int = 0) -> bool:
        return self._is_input(x) and (chunks, dim) == (2, -1)

    def _is_input(self, x: Node) -> bool:
        return x.op != "chunk" and self(x) == variable("input", _INPUT)
