"""transformers' expert modules, which hold all of a layer's experts in two stacked weights.

Their forward only calls the implementation that the config names. The default one is the same for
all models, and computes what the module's flags and its activation say. This rule stands in for it.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from hotops._patch._checkpoints import as_in_first_run
from hotops._patch._rule import ModuleClass, TracedRule
from hotops._patch._rules.activation import Activation, can_skip_activation
from hotops._patch._rules.expert_activation import Form, recognise_form
from hotops._patch._stock import home_of, is_stock
from hotops._patch._tracing.guards import MISSING, Guards, Path, follow
from hotops._patch._tracing.symbol import Unrecognised
from hotops._patch._tracing.trace import Tracer
from hotops._private_api import (
    EXPERTS_IMPLEMENTATION_PATH,
    GROUPED_EXPERTS_HELPERS,
    expert_activation,
    has_modes,
    submodules,
)
from hotops.nn._fast_path import autocast_dtype, is_ordinary

_HOME = "transformers.integrations.moe"
_ARGUMENTS = "hidden_states", "top_k_index", "top_k_weights"
_DTYPES = torch.float32, torch.float16, torch.bfloat16
# The decorator's arguments that this rule understands. The activation shows whether gate and up
# are concatenated.
_KNOWN = "experts_class experts_interface is_concatenated is_transposed has_bias has_gate"


@dataclass(frozen=True)
class Experts(TracedRule):
    form: Form
    is_transposed: bool
    has_bias: bool
    child: tuple[str, ModuleClass, Activation] | None  # The one that computes the activation.
    best_implementation: Callable[..., str] | None  # How the default chooses, if it does.
    summary = "hotops's experts"

    def forward(self, original: ModuleClass) -> Callable[..., Any]:
        def forward(experts: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
            is_usual = len(args) + len(kwargs) == 3 and all(name in given for name in _ARGUMENTS)
            output = None
            if is_usual and as_in_first_run(experts, self._may_fuse(experts)):
                output = self._fused(experts, *(given[name] for name in _ARGUMENTS))
            return original.forward(experts, *args, **kwargs) if output is None else output

        return forward

    def _may_fuse(self, experts: nn.Module) -> bool:
        # A mode, such as a selective checkpoint's, expects to see the module's own ops.
        if not is_compiling() and has_modes():
            return False
        if self.child is None:
            return True
        name, cls, rule = self.child
        return can_skip_activation(submodules(experts)[name], cls, rule)

    def _fused(self, experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor | None:
        first = "gate_up_proj" if self.form.gated else "up_proj"
        gate_up, down = getattr(experts, first), experts.down_proj
        biases = (
            [getattr(experts, f"{first}_bias"), experts.down_proj_bias] if self.has_bias else []
        )
        for tensor in (x, gate_up, down, weights, *biases):
            if not (is_ordinary(tensor) and tensor.dtype in _DTYPES):
                return None
        if not (is_ordinary(ids) and ids.dtype in (torch.int64, torch.int32)):
            return None
        if x.dim() != 2 or ids.shape != weights.shape or ids.shape[:-1] != x.shape[:-1]:
            return None
        if gate_up.dtype != down.dtype or down.shape[0] != experts.num_experts:
            return None
        # On a few tokens, as in decoding, transformers prefers copying each token's experts.
        if self.best_implementation and self.best_implementation(experts, x, ids) != "grouped_mm":
            return None
        dtype = autocast_dtype(x)
        # transformers never casts the weights. Casting 16-bit ones could overflow, and casting all
        # the experts for a few tokens costs more than the matmuls.
        if dtype not in (None, down.dtype) and (
            down.dtype != torch.float32 or ids.numel() < experts.num_experts
        ):
            return None
        if self.is_transposed:
            gate_up, down = gate_up.mT, down.mT
        rows = x if dtype else x.to(down.dtype)
        output: Tensor = torch.ops.hotops.moe.default(
            rows, gate_up, down, ids, weights, *(biases or (None, None)), *self.form
        )
        return output.to(x.dtype)


def is_experts(cls: ModuleClass) -> bool:
    """Whether its forward is the one that `use_experts_implementation` gives a class."""
    return home_of(cls.forward) == _HOME and hasattr(cls.forward, "__wrapped__")


def recognise_experts(
    tracer: Tracer, activations: Mapping[str, tuple[ModuleClass, Activation]]
) -> Experts:
    """`activations` are the children that compute one."""
    guards, home = tracer.guards, sys.modules[_HOME]

    def read(*path: Any) -> Any:
        return _read(guards, None, tracer.module, path)

    table = inspect.getclosurevars(tracer.function).nonlocals.get("experts_interface")
    if table is not home.ALL_EXPERTS_FUNCTIONS:
        raise Unrecognised("it has its own implementations, as quantised experts do")
    default = "auto" if "auto" in table else "grouped_mm"
    if (chosen := read(*EXPERTS_IMPLEMENTATION_PATH)) != default:
        raise Unrecognised(f"its experts implementation is {chosen!r}")
    _require_stock(guards, home, default)
    for name, parameter in inspect.signature(home.use_experts_implementation).parameters.items():
        if name not in _KNOWN.split() and read(name) not in (MISSING, parameter.default):
            raise Unrecognised(f"hotops has no experts with {name}")

    between = Tracer(expert_activation, tracer.module)
    between.guards = guards
    form, child = recognise_form(between, {n: r.function for n, (_, r) in activations.items()})
    if form.gated != read("has_gate"):
        raise Unrecognised("its gate is only an activation")
    return Experts(
        guards,
        form,
        bool(read("is_transposed")),
        bool(read("has_bias")),
        None if child is None else (child, *activations[child]),
        home.get_best_experts_implementation if default == "auto" else None,
    )


def _read(guards: Guards, root: Any, start: Any, path: Path) -> Any:
    value = follow(start, path)
    guards.read(root, path, value)
    return value


def _require_stock(guards: Guards, home: Any, default: str) -> None:
    """Other libraries register or assign their own functions under transformers' names."""
    table, name = home.ALL_EXPERTS_FUNCTIONS, f"{default}_experts_forward"
    functions = [(name, _read(guards, table, table, ((default,),)))]
    for name in ("grouped_mm_experts_forward", *GROUPED_EXPERTS_HELPERS):
        functions.append((name, _read(guards, home, home, (name,))))
    for name, function in functions:
        if not is_stock(function, name, _HOME):
            raise Unrecognised(f"other code has replaced {name}")
