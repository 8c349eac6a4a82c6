"""RMS and layer norms over the last dim, in their variants."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hotops._patch._ahead import take_result
from hotops._patch._norm_call import NormCall, NormRule, is_better_compiled
from hotops._patch._rule import ModuleClass, TracedRule
from hotops._patch._tracing.algebra import (
    ACTIVATIONS,
    DEFAULT_EPS,
    Evaluator,
    Formula,
    in_groups,
    joined,
    normalized,
    variable,
)
from hotops._patch._tracing.symbol import Unrecognised
from hotops._patch._tracing.trace import AUTOCAST_CASES, CASES, TENSOR, Trace, Tracer, parameters
from hotops._private_api import own_parameters, stored_member
from hotops.nn import functional
from hotops.nn._fast_path import autocast_dtype, is_ordinary, is_tracing
from hotops.nn._sublayer import Norm as Operands

# Code that uses one of these is reported if it is left alone.
NORM_OPS = {"layer_norm", "norm", "rms_norm", "rsqrt", "sqrt", "std", "var"}


class Form(NamedTuple):
    """`normalized(x) * (weight + offset) + bias`, with the names of the module's tensors."""

    subtract_mean: bool
    eps: float | None
    weight: str | None
    offset: float
    bias: str | None
    gate: str | None  # A second argument multiplies: "silu first", "silu" or "sigmoid".
    group_size: int | None  # Each group of so many columns is normalised on its own.

    def formula(self, inputs: tuple[str, ...]) -> Formula:
        x, gate = variable("input", inputs[0]), variable("input", inputs[-1])
        x = x * ACTIVATIONS["silu"](gate) if self.gate == "silu first" else x
        x = x if self.group_size is None else in_groups(x, self.group_size)
        y = normalized(x, DEFAULT_EPS if self.eps is None else self.eps, self.subtract_mean)
        y = y if self.group_size is None else joined(y)
        y = y if self.weight is None else y * (variable("weight", self.weight) + self.offset)
        y = y if self.bias is None else y + variable("weight", self.bias)
        if self.gate == "silu":
            return y * ACTIVATIONS["silu"](gate)
        return y * variable("sigmoid", gate) if self.gate == "sigmoid" else y


@dataclass(frozen=True)
class Norm(TracedRule, NormRule):
    form: Form
    inputs: tuple[str, ...]
    width: int | None  # If the code insists on one.
    needs_flat_weight: bool
    keeps_layout: bool  # Elementwise code does. A later `view` may rely on either layout.
    # The result's, by the input's, the weight's, and whether CUDA's autocast is on.
    dtypes: dict[tuple[torch.dtype, torch.dtype, bool], torch.dtype] = field(compare=False)
    summary = "hotops's kernel"

    def forward(self, original: ModuleClass) -> Callable[..., Any]:
        return self.instead_of(original.forward)

    def instead_of(self, theirs: Callable[..., Any]) -> Callable[..., Any]:
        def forward(norm: Any, /, *args: Any, **kwargs: Any) -> Any:
            given: Any = (
                (*args, *[kwargs.get(name) for name in self.inputs[len(args) :]])
                if kwargs
                else args
            )
            if len(args) + len(kwargs) == len(self.inputs):
                result = take_result(norm, given[0])
                result = self._compute(norm, *given) if result is None else result
                if result is not None:
                    return result
            return theirs(norm, *args, **kwargs)

        return forward

    def call_for(self, norm: Any, x: Tensor, dtype: torch.dtype) -> NormCall | None:
        if self.form.gate or self.form.group_size:
            return None
        call = self._call(norm, x, dtype)
        return call if call is not None and call.is_flat else None

    def operands(self, norm: Any, x: Tensor, dtype: torch.dtype) -> Operands | None:
        """A shortcut for the usual RMS norm. `sublayer` checks its weight, and keeps its values."""
        subtract_mean, eps, name, offset, _, gate, group_size = self.form
        weight = None if name is None else own_parameters(norm).get(name)
        is_usual = not (subtract_mean or gate or group_size or self.width) and eps is not None
        if not (is_usual and type(weight) is nn.Parameter):
            return super().operands(norm, x, dtype)
        is_kept = self.dtypes.get((dtype, weight.dtype, False)) is dtype
        return (weight, None, False, eps, offset) if is_kept or autocast_dtype(x) else None  # type: ignore[return-value]

    def _call(self, norm: Any, x: Tensor, dtype: torch.dtype) -> NormCall | None:
        form = self.form
        weight = None if form.weight is None else stored_member(norm, form.weight)
        bias = None if form.bias is None else stored_member(norm, form.bias)
        shape = x.shape[-1:]
        if len(shape) == 0 or (self.width is not None and shape[0] != self.width):
            return None
        if weight is not None and not is_ordinary(weight):
            return None
        weight_dtype = dtype if weight is None else weight.dtype
        if bias is not None and not (is_ordinary(bias) and bias.dtype == weight_dtype):
            return None
        autocast = x.is_cuda and torch.is_autocast_enabled("cuda")
        out_dtype = self.dtypes.get((dtype, weight_dtype, autocast))
        if out_dtype is None:
            return None
        eps, offset = form.eps, form.offset
        if torch.compiler.is_compiling():
            # Norms share these floats. As symbols, the compiler loses them across a checkpoint.
            eps, offset = eps and _specialized(eps), _specialized(offset)
        if weight is not None and offset:
            # The original saves `weight + offset`, a copy, so the weight may change after the call.
            # torch.jit checks a trace by a second run without gradients, and wants the same ops.
            if form.subtract_mean:
                weight, offset = weight + offset, 0.0
            elif torch.is_grad_enabled() and not is_tracing():
                weight = weight.clone()
        is_flat = (weight is None or weight.shape == shape) and (
            bias is None or bias.shape == shape
        )
        if not is_flat and any(each is not None and each.dim() == 0 for each in (weight, bias)):
            return None  # A scalar doesn't promote the result's dtype, as `dtypes` assumes.
        return NormCall(shape, weight, bias, form.subtract_mean, eps, offset, out_dtype, is_flat)

    def _compute(self, norm: Any, x: Tensor, gate: Tensor | None = None) -> Tensor | None:
        if not is_ordinary(x) or (self.form.gate is not None and not is_ordinary(gate)):
            return None
        call = None if is_better_compiled(x) else self._call(norm, x, x.dtype)
        if call is None or (gate is not None and (gate.shape, gate.dtype) != (x.shape, x.dtype)):
            return None
        group_size = self.form.group_size or call.shape[0]
        is_whole = call.is_flat and group_size == call.shape[0]
        if not is_whole and self.needs_flat_weight:
            return None
        if gate is not None and self.form.gate == "silu first":
            x, gate = functional.swiglu(gate, x), None
        is_strided = self.keeps_layout and not x.is_contiguous()
        if is_strided and x.stride(-1) != 1:
            return None
        if not is_whole:
            y = call.in_groups(x, group_size)
        elif is_strided and x.dim() > 2 and x.stride(-3) < x.stride(-2):
            # Heads come as a transposed view. In memory order they need no copy.
            y = call.normalize(x.transpose(-3, -2)).transpose(-3, -2)
        else:
            y = call.normalize(x)
        if gate is None:
            return y
        return y * gate.sigmoid() if self.form.gate == "sigmoid" else functional.swiglu(gate, y)


def _specialized(number: float) -> float:
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # Slow to import.

    return guard_scalar(number)


def recognise_norm(tracer: Tracer) -> Norm:
    named = parameters(tracer.function, is_method=tracer.module is not None)
    needed = tuple(each.name for each in named if each.default is each.empty)
    if len(needed) == 1 and len(named) > 1 and named[1].default is None:
        try:  # An optional gate is there to be used.
            return _recognise(tracer, (*needed, named[1].name))
        except Unrecognised:
            pass
    if len(needed) not in (1, 2):
        raise Unrecognised("it takes other arguments than an input and a gate")
    return _recognise(tracer, needed)


def _recognise(tracer: Tracer, inputs: tuple[str, ...]) -> Norm:
    evaluate = Evaluator()
    form, formula = None, None
    dtypes: dict[tuple[torch.dtype, torch.dtype, bool], torch.dtype] = {}
    for trace in tracer.exact(dict.fromkeys(inputs, TENSOR), CASES + AUTOCAST_CASES):
        if formula is None:
            formula = evaluate(trace.result)
            forms = _forms(trace, inputs, next(iter(evaluate.group_sizes), None))
            form = next((f for f in forms if f.formula(inputs) == formula), None)
        if form is None:
            raise Unrecognised("its formula is not that of a norm")
        case, dtype = trace.case, trace.result.dtype
        key = case.input_dtype, case.weight_dtype, case.cuda_autocast
        if evaluate(trace.result) != formula or dtypes.setdefault(key, dtype) is not dtype:
            raise Unrecognised("its formula depends on the input's shape or dtype, or on a mode")
    if form is None or len(evaluate.widths) > (0 if form.group_size else 1):
        raise Unrecognised("it normalises over several widths")
    if form.group_size and evaluate.has_sum:
        raise Unrecognised("it sums over groups")
    if "autocast" in tracer.ops:  # The code may turn it off, so keep what is true either way.
        dtypes = {key: each for key, each in dtypes.items() if each is dtypes[(*key[:2], False)]}
    width = next(iter(evaluate.widths), None)
    keeps_layout = not tracer.ops & {"contiguous", "layer_norm", "rms_norm"}
    flat = evaluate.needs_flat_weight
    return Norm(tracer.guards, form, inputs, width, flat, keeps_layout, dtypes)


def _forms(trace: Trace, inputs: tuple[str, ...], group_size: int | None) -> Iterator[Form]:
    """Each norm that could be made of the trace's numbers and tensors."""
    values = [value for node in trace.nodes for value in (*node.args, *node.kwargs.values())]
    numbers = {abs(float(value)) for value in values if isinstance(value, Real)}
    tensors = [None, *{node.args[0] for node in trace.nodes if node.op == "weight"}]
    offsets = {0.0, 1.0, *numbers}
    gates = [None] if len(inputs) == 1 else ["silu", "silu first", "sigmoid"]
    all_eps = [*sorted(number for number in {1e-5, *numbers} if 0 < number < 1), 0.0, None]
    if len(tensors) > 3:
        return
    for subtract_mean, eps, gate in itertools.product((False, True), all_eps, gates):
        for weight, bias in [(None, None)] if len(tensors) == 1 else _orders(tensors[1:]):
            if bias is None or subtract_mean:
                for offset in sorted(offsets) if weight else [0.0]:
                    yield Form(subtract_mean, eps, weight, offset, bias, gate, group_size)


def _orders(names: list[Any]) -> list[tuple[Any, Any]]:
    return [(names[0], None)] if len(names) == 1 else [(names[0], names[1]), (names[1], names[0])]


@dataclass(frozen=True)
class NormFunction:
    """A norm without a weight, written as a function of its input."""

    norm: Norm
    summary = "hotops's norm"

    def instead_of(self, theirs: Callable[..., Any]) -> Callable[..., Any]:
        ours = self.norm.instead_of(lambda _, /, *args, **kwargs: theirs(*args, **kwargs))

        def normalize(*args: Any, **kwargs: Any) -> Any:
            if not self.norm.guards.hold(None):
                return theirs(*args, **kwargs)
            return ours(None, *args, **kwargs)

        return normalize
