"""Gated feed-forward blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from hotops._patch._activations import ACTIVATIONS, GELU_APPROXIMATIONS
from hotops._patch._classes import active_recipe, qualified_name, recipe_of
from hotops._patch._linears import call_together
from hotops._patch._recipe import ModuleClass, Recipe, unknown_steps
from hotops._patch._stock import Function, torch_function
from hotops._private_api import has_saved_tensor_hooks, is_in_backward_pass
from hotops.nn import functional
from hotops.nn._fast_path import can_bypass, is_ordinary, is_plain_linear

_last_choice: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


@dataclass(frozen=True)
class GatedMLP(Recipe):
    """`down(activation(gate(x)) * up(x))`. Without `up`, `gate` gives both, the gate first."""

    gate: str = "gate_proj"
    up: str | None = "up_proj"
    activation: str = "act_fn"
    down: str = "down_proj"
    summary = "activation fused with its gate"

    def skip_reason(self, module: nn.Module, original: ModuleClass) -> str | None:
        activation = type(getattr(module, self.activation, None))
        if qualified_name(activation) not in ACTIVATIONS:
            return f"no fused kernel for {activation.__name__}"
        return unknown_steps(original, {self.gate, self.up or "chunk", self.activation, self.down})

    def inlined(self, original: ModuleClass) -> list[Function]:
        classes = (name.rpartition(".") for name in ACTIVATIONS)
        forwards = [Function(module, f"{cls}.forward") for module, _, cls in classes]
        return [*forwards, torch_function("silu")]

    def forward(self, original: ModuleClass) -> Callable[..., Any]:
        def forward(mlp: nn.Module, *args: Tensor, **kwargs: Tensor) -> Any:
            activation = getattr(mlp, self.activation)
            function = ACTIVATIONS.get(qualified_name(type(activation)))
            if function is None or len(args) != 1 or not _fuses_activation(mlp, activation):
                return original.forward(mlp, *args, **kwargs)
            layers = [getattr(mlp, name) for name in (self.gate, self.up) if name is not None]
            gate, *others = call_together(layers, *args) or [layer(*args) for layer in layers]
            up = others[0] if others else None
            down = getattr(mlp, self.down)
            if not is_ordinary(gate):
                gate, up = gate.chunk(2, -1) if up is None else (gate, up)
                return down(activation(gate) * up)
            # Fused, the gated values need not be kept for the backward pass. A checkpoint drops
            # them anyway, and must save the same tensors again even if `down` gains a hook.
            if is_plain_linear(down) and not _may_run_again():
                return torch.ops.hotops._gated_linear.default(
                    gate, up, down.weight, down.bias, function
                )
            if function == "silu":
                return down(functional.swiglu(gate, up))
            return down(functional.geglu(gate, up, approximate=GELU_APPROXIMATIONS[function]))

        return forward


def _may_run_again() -> bool:
    """Whether a non-reentrant checkpoint may be active. The compiler handles its own."""
    return not torch.compiler.is_compiling() and has_saved_tensor_hooks()


def _fuses_activation(mlp: nn.Module, activation: nn.Module) -> bool:
    """A checkpoint's second run repeats the first one's choice, so as to save the same tensors."""
    fuses = can_bypass(activation) and active_recipe(activation) is recipe_of(activation)
    if not _may_run_again():
        return fuses
    if is_in_backward_pass():
        return _last_choice.get(mlp, fuses)
    _last_choice[mlp] = fuses
    return fuses
