"""Shapes and dtypes of the helper ops' results, for torch.compile."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

import hotops._native  # noqa: F401  (defines the ops)

_NO_REDUCTION = 0
_ROW_TERMS = 3

_Kernel = TypeVar("_Kernel")
# torch's decorator has no annotations, and would erase those of the kernels.
register_fake: Callable[[str], Callable[[_Kernel], _Kernel]] = torch.library.register_fake


def _contiguous_like(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.new_empty(tensor.shape)


def _loss(logits: Tensor, reduction: int) -> Tensor:
    shape = logits.shape[:1] if reduction == _NO_REDUCTION else ()
    return logits.new_empty(shape, dtype=torch.float32)


@register_fake("hotops::_layer_norm_forward")
def _layer_norm_forward(
    input: Tensor,
    dims: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out_dtype: torch.dtype,
    keep_moments: bool,
) -> tuple[Tensor, Tensor | None]:
    moments = input.new_empty((*input.shape[:-dims], 2), dtype=torch.float32)
    return input.new_empty(input.shape, dtype=out_dtype), moments if keep_moments else None


@register_fake("hotops::_layer_norm_backward")
def _layer_norm_backward(
    grad_output: Tensor,
    input: Tensor,
    dims: int,
    weight: Tensor | None,
    bias: Tensor | None,
    moments: Tensor,
) -> tuple[Tensor | None, ...]:
    return _contiguous_like(input), _contiguous_like(weight), _contiguous_like(bias)


@register_fake("hotops::_softmax_forward")
def _softmax_forward(input: Tensor, dim: int, out_dtype: torch.dtype, *_: Any) -> Tensor:
    return input.new_empty(input.shape, dtype=out_dtype)


@register_fake("hotops::_softmax_backward")
def _softmax_backward(
    grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype, *_: Any
) -> Tensor:
    return output.new_empty(output.shape, dtype=input_dtype)


@register_fake("hotops::_dropout")
def _dropout(input: Tensor, p: float, seed: Tensor) -> Tensor:
    return input.new_empty(input.shape)


@register_fake("hotops::_gelu_forward")
def _gelu_forward(input: Tensor, approximate: str) -> Tensor:
    return torch.empty_like(input)


@register_fake("hotops::_gelu_backward")
def _gelu_backward(grad_output: Tensor, input: Tensor, approximate: str) -> Tensor:
    return torch.empty_like(input)


@register_fake("hotops::_cross_entropy_forward")
def _cross_entropy_forward(
    logits: Tensor, target: Tensor, weight: Tensor | None, reduction: int, *_: Any
) -> tuple[Tensor, Tensor]:
    row_terms = logits.new_empty((logits.shape[0], _ROW_TERMS), dtype=torch.float32)
    return _loss(logits, reduction), row_terms


@register_fake("hotops::_cross_entropy_forward_overwriting")
def _cross_entropy_forward_overwriting(
    logits: Tensor, target: Tensor, weight: Tensor | None, reduction: int, *_: Any
) -> tuple[Tensor, Tensor]:
    return _loss(logits, reduction), logits.new_empty(logits.shape[:1], dtype=torch.float32)


@register_fake("hotops::_cross_entropy_backward")
def _cross_entropy_backward(grad_loss: Tensor, logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


@register_fake("hotops::_cross_entropy_rescale")
def _cross_entropy_rescale(gradient: Tensor, pending: Tensor, grad_loss: Tensor) -> None:
    return None
