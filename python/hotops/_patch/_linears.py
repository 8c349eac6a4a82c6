"""Linear layers in training, whose backward pass is then little but the matrix products."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hotops._patch._guards import is_ordinary, is_plain_linear
from hotops._patch._recipe import ModuleClass, Recipe


@dataclass(frozen=True)
class Conv1D(Recipe):
    """transformers' linear layer with a transposed weight."""

    summary = "gradients without casts, and hotops's kernel for the bias's"

    def members(self, original: ModuleClass) -> dict[str, Any]:
        def forward(layer: Any, x: Tensor) -> Any:
            if not _is_eager_training(x, [layer.weight, layer.bias]):
                return original.forward(layer, x)
            return torch.ops.hotops._linears.default(x, [layer.weight.t()], [layer.bias])[0]

        return {"forward": forward}


def call_together(layers: Sequence[Any], x: Tensor) -> list[Tensor] | None:
    """Each layer's result for `x`, or None if they have to be called one by one."""
    if not all(map(is_plain_linear, layers)):
        return None
    weights = [layer.weight for layer in layers]
    biases = [layer.bias for layer in layers if layer.bias is not None]
    if len(biases) not in (0, len(layers)) or not _is_eager_training(x, weights + biases):
        return None
    results: list[Tensor] = torch.ops.hotops._linears.default(x, weights, biases)
    return results


def _is_eager_training(x: Tensor, parameters: list[nn.Parameter]) -> bool:
    """The compiler fuses these steps by itself."""
    return (
        torch.is_grad_enabled()
        and not torch.compiler.is_compiling()
        and is_ordinary(x)
        and all(is_ordinary(parameter) and parameter.requires_grad for parameter in parameters)
    )
