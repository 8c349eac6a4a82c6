"""transformers' activation classes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from hotops._patch._recipe import ModuleClass, Recipe
from hotops.nn import functional
from hotops.nn._fast_path import is_ordinary

# The function that each class computes, as `_gated_linear` names it.
ACTIVATIONS = {
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.AccurateGELUActivation": "gelu_tanh",
    "transformers.activations.FastGELUActivation": "gelu_tanh",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
}
GELU_APPROXIMATIONS = {"gelu": "none", "gelu_tanh": "tanh"}


@dataclass(frozen=True)
class GELU(Recipe):
    approximate: str
    summary = "hotops's kernel"

    def forward(self, original: ModuleClass) -> Callable[..., Any]:
        def forward(module: nn.Module, input: Tensor) -> Any:
            if not is_ordinary(input):
                return original.forward(module, input)
            return functional.gelu(input, self.approximate)

        return forward
