"""Linear layers in training, whose backward pass is then little but the matmuls."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hotops._patch._recipe import ModuleClass, Recipe
from hotops._private_api import own_parameters, tensor_version
from hotops.nn._fast_path import are_trained, is_eager_training, is_plain_linear

NormSource = tuple[Tensor, Tensor, float, float]  # an RMS norm's input, weight, eps and offset
_SOURCE = "_hotops_source"


@dataclass(frozen=True)
class Conv1D(Recipe):
    """transformers' linear layer with a transposed weight."""

    summary = "a leaner backward pass"

    def forward(self, original: ModuleClass) -> Callable[..., Any]:
        def forward(layer: Any, x: Tensor) -> Any:
            # A parametrized weight is not here, and may be computed only once a call.
            weight, bias = own_parameters(layer).get("weight"), own_parameters(layer).get("bias")
            if not (is_eager_training(x) and are_trained([weight, bias])):
                return original.forward(layer, x)
            return torch.ops.hotops._linears.default(x, [weight], [bias], True)[0]

        return forward


def call_together(layers: Sequence[Any], x: Tensor) -> list[Tensor] | None:
    """Each layer's result for `x`, or None if they have to be called one by one."""
    if not (is_eager_training(x) and all(map(is_plain_linear, layers))):
        return None
    weights = [layer.weight for layer in layers]
    biases = [layer.bias for layer in layers if layer.bias is not None]
    if len(biases) not in (0, len(layers)) or not are_trained(weights + biases):
        return None
    source = vars(x).get(_SOURCE, ())
    if source and tensor_version(x) != 0:
        source = ()
    results: list[Tensor] = torch.ops.hotops._linears.default(x, weights, biases, False, *source)
    return results


@contextmanager
def known_source(normed: Tensor, source: NormSource) -> Iterator[None]:
    """Lets `call_together` run the norm again in the backward pass, and not keep `normed`."""
    vars(normed)[_SOURCE] = source
    try:
        yield
    finally:
        del vars(normed)[_SOURCE]
