"""Norms: on their own, and fused with the residual add before them and the cast after them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hotops._patch._classes import active_recipe
from hotops._patch._drop_ins import DropIn
from hotops._patch._linears import known_source
from hotops._patch._recipe import ModuleClass, Recipe
from hotops._private_api import own_parameters
from hotops.nn import functional
from hotops.nn._fast_path import can_bypass, is_eager_training, is_ordinary, is_tracing


@dataclass(frozen=True)
class LayerNorm(DropIn):
    """torch's layer norm."""

    def fork(self, norm: Any, x: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
        results: tuple[Tensor, Tensor] = torch.ops.hotops._forking_norm.default(
            x, norm.normalized_shape, norm.weight, norm.bias, True, norm.eps, 0.0, dtype
        )
        return results

    def add_and_normalize(
        self, norm: Any, x: Tensor, residual: Tensor, dtype: torch.dtype | None
    ) -> tuple[Tensor, Tensor]:
        return functional.add_layer_norm(
            x, residual, norm.normalized_shape, norm.weight, norm.bias, norm.eps, out_dtype=dtype
        )


@dataclass(frozen=True)
class RMSNorm(Recipe):
    """A family's RMS norm. `eps` names an attribute.

    The result has the input's dtype or, where the norm `promotes`, that of input times weight.
    """

    eps: str = "variance_epsilon"
    weight_offset: float = 0.0
    promotes: bool = True
    summary = "hotops's kernel"

    def forward(self, original: ModuleClass) -> Callable[..., Any]:
        def forward(norm: Any, *args: Tensor, **kwargs: Tensor) -> Any:
            if len(args) != 1 or not (is_ordinary(args[0]) and is_ordinary(norm.weight)):
                return original.forward(norm, *args, **kwargs)
            (x,) = args
            if x.dim() == 4 and not x.is_contiguous():
                # Heads come as a transposed view. In memory order they need no copy.
                return self._normalize(norm, x.transpose(1, 2)).transpose(1, 2)
            return self._normalize(norm, x)

        return forward

    def _normalize(self, norm: Any, x: Tensor) -> Tensor:
        weight = self._weight(norm)
        return functional.rms_norm(
            x,
            weight.shape,
            weight,
            getattr(norm, self.eps),
            weight_offset=self.weight_offset,
            out_dtype=self._result_dtype(x.dtype, weight),
        )

    def fork(self, norm: Any, x: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
        weight, eps = self._weight(norm), getattr(norm, self.eps)
        dtype = dtype or self._result_dtype(x.dtype, weight)
        results: tuple[Tensor, Tensor] = torch.ops.hotops._forking_norm.default(
            x,
            functional._constant(weight.shape),
            weight,
            None,
            False,
            eps,
            self.weight_offset,
            dtype,
        )
        return results

    def add_and_normalize(
        self, norm: Any, x: Tensor, residual: Tensor, dtype: torch.dtype | None
    ) -> tuple[Tensor, Tensor]:
        weight = self._weight(norm)
        if dtype is None:
            dtype = self._result_dtype(torch.promote_types(x.dtype, residual.dtype), weight)
        return functional.add_rms_norm(
            x,
            residual,
            weight.shape,
            weight,
            getattr(norm, self.eps),
            weight_offset=self.weight_offset,
            out_dtype=dtype,
        )

    def _weight(self, norm: Any) -> Tensor:
        """The original saves `weight + offset`, a copy, so the weight may change after the call."""
        weight: Tensor = norm.weight
        # A trace is checked by a second run without gradients, and must have the same ops.
        copies = self.weight_offset and torch.is_grad_enabled() and not is_tracing()
        return weight.clone() if copies else weight

    def _result_dtype(self, dtype: torch.dtype, weight: Tensor) -> torch.dtype:
        return torch.promote_types(dtype, weight.dtype) if self.promotes else dtype


def fork(norm: nn.Module, x: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    """`norm(x)`, as `dtype` where that costs nothing, and `x` for the residual connection.

    The norm's backward pass then adds the two gradients of `x`.
    """
    recipe = _fusable(norm, x)
    return (norm(x), x) if recipe is None else recipe.fork(norm, x, dtype)


def add_and_normalize(
    norm: nn.Module, x: Tensor, residual: Tensor, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    """As `fork`, for `x + residual`."""
    recipe = _fusable(norm, x)
    if recipe is not None:
        return recipe.add_and_normalize(norm, x, residual, dtype)
    total = residual + x
    return norm(total), total


def feed(
    reader: nn.Module, call: Callable[[Tensor], Any], normed: Tensor, norm: Any, x: Tensor
) -> Any:
    """`call(normed)`, which runs `reader`. Its projections may repeat `norm(x)` to save memory.

    A hook or a wrapper could change `normed` unseen, and a parametrized weight could differ the
    second time. Layer norms sit in narrower models, where it would take too much of a step's time.
    """
    if not (is_eager_training(normed) and normed.requires_grad):
        return call(normed)
    weight = own_parameters(norm).get("weight")
    recipe = None if weight is None else _fusable(norm, x)
    if not (
        isinstance(recipe, RMSNorm) and active_recipe(reader) is not None and can_bypass(reader)
    ):
        return call(normed)
    source = x, weight, getattr(norm, recipe.eps), recipe.weight_offset
    with known_source(normed, source):
        return call(normed)


def _fusable(norm: Any, x: Tensor) -> LayerNorm | RMSNorm | None:
    recipe = active_recipe(norm)
    if not (isinstance(recipe, (LayerNorm, RMSNorm)) and can_bypass(norm) and is_ordinary(x)):
        return None
    return recipe if norm.weight is None or is_ordinary(norm.weight) else None
