"""Shapes and dtypes of the helper ops' results, for torch.compile."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotops._fake import contiguous_like, register_fake

_NO_REDUCTION = 0
_ROW_TERMS = 3
_ROW_STATISTICS = 4
_TOKEN_STATISTICS = 4
_CLASS_TILE = 128
_FP8_ALIGNMENT = 16


def _loss(logits: Tensor, reduction: int) -> Tensor:
    shape = logits.shape[:1] if reduction == _NO_REDUCTION else ()
    return logits.new_empty(shape, dtype=torch.float32)


def _row_terms(rows: Tensor) -> Tensor:
    return rows.new_empty((rows.shape[0], _ROW_TERMS), dtype=torch.float32)


@register_fake("hotops::_norm_forward")
def _norm_forward(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dims: int,
    subtract_mean: bool,
    eps: float,
    weight_offset: float,
    out_dtype: torch.dtype,
    keep_moments: bool,
) -> tuple[Tensor | None, ...]:
    moments = input.new_empty((*input.shape[:-dims], 2), dtype=torch.float32)
    return (
        input.new_empty(input.shape, dtype=out_dtype),
        None if residual is None else contiguous_like(input),
        moments if keep_moments else None,
    )


@register_fake("hotops::_norm_backward")
def _norm_backward(
    grad_output: Tensor,
    grad_sum: Tensor | None,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *others: Any,
) -> tuple[Tensor | None, ...]:
    residual_dtype = others[-1]
    return (
        contiguous_like(input),
        None
        if residual_dtype == input.dtype
        else input.new_empty(input.shape, dtype=residual_dtype),
        contiguous_like(weight),
        contiguous_like(bias),
    )


@register_fake("hotops::_rotary")
def _rotary(q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(q), torch.empty_like(k)


@register_fake("hotops::_norm_rotary_forward")
def _norm_rotary_forward(q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape)


@register_fake("hotops::_norm_rotary_backward")
def _norm_rotary_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    heads, weights = arguments[2:4], arguments[4:6] if arguments[-1] else (None, None)
    return tuple(map(contiguous_like, (*heads, *weights)))


@register_fake("hotops::_gated_forward")
def _gated_forward(gate: Tensor, up: Tensor | None, activation: str) -> Tensor:
    return gate.new_empty((*gate.shape[:-1], gate.shape[-1] // 2) if up is None else gate.shape)


@register_fake("hotops::_gated_backward")
def _gated_backward(
    grad_output: Tensor, gate: Tensor, up: Tensor | None, activation: str, recompute: bool
) -> tuple[Tensor | None, ...]:
    return tuple(map(contiguous_like, (gate, up, grad_output if recompute else None)))


@register_fake("hotops::_column_sums")
def _column_sums(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    return matrix.new_empty(matrix.shape[1:], dtype=dtype)


@register_fake("hotops::_softmax_forward")
def _softmax_forward(input: Tensor, dim: int, out_dtype: torch.dtype, *_: Any) -> Tensor:
    return input.new_empty(input.shape, dtype=out_dtype)


@register_fake("hotops::_softmax_backward")
def _softmax_backward(
    grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype, *_: Any
) -> Tensor:
    return output.new_empty(output.shape, dtype=input_dtype)


@register_fake("hotops::_dropout")
def _dropout(input: Tensor, *_: Any) -> Tensor:
    return input.new_empty(input.shape)


@register_fake("hotops::_activation_forward")
def _activation_forward(input: Tensor, activation: str) -> Tensor:
    return torch.empty_like(input)


@register_fake("hotops::_activation_backward")
def _activation_backward(grad_output: Tensor, input: Tensor, activation: str) -> Tensor:
    return torch.empty_like(input)


@register_fake("hotops::_cross_entropy_forward")
def _cross_entropy_forward(
    logits: Tensor, target: Tensor, weight: Tensor | None, reduction: int, *_: Any
) -> tuple[Tensor, Tensor]:
    return _loss(logits, reduction), _row_terms(logits)


@register_fake("hotops::_cross_entropy_forward_overwriting")
def _cross_entropy_forward_overwriting(
    logits: Tensor, target: Tensor, weight: Tensor | None, reduction: int, *_: Any
) -> tuple[Tensor, Tensor]:
    return _loss(logits, reduction), logits.new_empty(logits.shape[:1], dtype=torch.float32)


@register_fake("hotops::_cross_entropy_backward")
def _cross_entropy_backward(grad_loss: Tensor, logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


@register_fake("hotops::_cross_entropy_rescale")
def _cross_entropy_rescale(gradient: Tensor, row_scales: Tensor, grad_loss: Tensor) -> None:
    return None


def _gradients(operands: Sequence[Any], wanted: Sequence[bool]) -> tuple[Tensor | None, ...]:
    return tuple(contiguous_like(operands[i]) if wanted[i] else None for i in range(len(wanted)))


@register_fake("hotops::_linear_cross_entropy_forward")
def _linear_cross_entropy_forward(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    wanted: Sequence[bool],
    reduction: int,
    *_: Any,
) -> tuple[Tensor | None, ...]:
    gradients = _gradients((input, linear_weight, linear_bias), wanted)
    if input.dtype == torch.float16:
        gradients = tuple(None if each is None else each.float() for each in gradients)
    return _loss(input, reduction), None if any(wanted) else _row_terms(input), *gradients


@register_fake("hotops::_linear_cross_entropy_backward")
def _linear_cross_entropy_backward(
    grad_loss: Tensor,
    row_terms: Tensor,
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    wanted: Sequence[bool],
    *_: Any,
) -> tuple[Tensor | None, ...]:
    return _gradients((input, linear_weight, linear_bias), wanted)


@register_fake("hotops::_linear_log_probs_forward")
def _linear_log_probs_forward(
    input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, *others: Any
) -> tuple[Tensor | None, ...]:
    entropy, statistics, kept_tokens, _, wanted = others[-5:]
    tokens, tiles = input.shape[0], (linear_weight.shape[0] + _CLASS_TILE - 1) // _CLASS_TILE
    return (
        _sums_like(input, tokens),
        _sums_like(input, tokens) if entropy else None,
        _sums_like(input, tokens, _TOKEN_STATISTICS) if statistics else None,
        input.new_empty((kept_tokens, tiles * _CLASS_TILE)),
        *_gradients((input, linear_weight, linear_bias), wanted),
    )


@register_fake("hotops::_linear_log_probs_backward")
def _linear_log_probs_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    return _gradients(arguments, wanted=arguments[-1])


@register_fake("hotops::_linear_kl_div")
def _linear_kl_div(*arguments: Any) -> tuple[Tensor | None, ...]:
    input, wanted, entropy = arguments[0], arguments[9], arguments[-1]
    divergence = _sums_like(input, input.shape[0])
    entropies = contiguous_like(divergence) if entropy else None
    return divergence, entropies, *_gradients(arguments, wanted)


def _sums_like(input: Tensor, *shape: int) -> Tensor:
    return input.new_empty(shape, dtype=torch.promote_types(input.dtype, torch.float32))


@register_fake("hotops::_sharded_loss_statistics")
def _sharded_loss_statistics(input: Tensor, *_: Any) -> Tensor:
    return _sums_like(input, input.shape[0], _ROW_STATISTICS)


@register_fake("hotops::_sharded_loss_sums")
def _sharded_loss_sums(statistics: Tensor, max: Tensor) -> Tensor:
    return _sums_like(max, 2, max.shape[0])


@register_fake("hotops::_sharded_loss_finish")
def _sharded_loss_finish(max: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    rows = max.shape[0]
    return _sums_like(max, rows), _sums_like(max, rows, _ROW_TERMS), _sums_like(max, rows)


@register_fake("hotops::_sharded_loss_backward")
def _sharded_loss_backward(
    grad_losses: Tensor,
    row_terms: Tensor,
    input: Tensor,
    linear_weight: Tensor | None,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor,
    first_class: int,
    wanted: Sequence[bool],
    *_: Any,
) -> tuple[Tensor | None, ...]:
    if linear_weight is None:
        return contiguous_like(input), None, None
    return _gradients((_sums_like(input, *input.shape), linear_weight, linear_bias), wanted)


@register_fake("hotops::_fp8_quantize")
def _fp8_quantize(input: Tensor) -> tuple[Tensor, Tensor]:
    tokens, width = input.shape
    padded = (width + _FP8_ALIGNMENT - 1) // _FP8_ALIGNMENT * _FP8_ALIGNMENT
    values = input.new_empty((tokens, padded), dtype=torch.uint8)
    return values, input.new_empty(tokens, dtype=torch.float32)


@register_fake("hotops::_fp8_linear_forward")
def _fp8_linear_forward(
    values: Tensor,
    scales: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    transposed: bool,
) -> Tensor:
    return values.new_empty((values.shape[0], weight.shape[1 if transposed else 0]), dtype=dtype)


@register_fake("hotops::_fp8_linear_backward")
def _fp8_linear_backward(
    grad_output: Tensor,
    values: Tensor | None,
    scales: Tensor | None,
    weight: Tensor,
    trains_input: bool,
    transposed: bool,
) -> tuple[Tensor | None, Tensor | None]:
    weight = weight.t() if transposed else weight
    return (
        grad_output.new_empty((grad_output.shape[0], weight.shape[1])) if trains_input else None,
        None if values is None or scales is None else contiguous_like(weight),
    )


@register_fake("hotops::_gemm")
def _gemm(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[1]))


@register_fake("hotops::_moe_forward")
def _moe_forward(
    input: Tensor, gate_up_weight: Tensor, down_weight: Tensor, expert_ids: Tensor, *_: Any
) -> tuple[Tensor, Tensor]:
    return (
        input.new_empty((input.shape[0], down_weight.shape[1])),
        input.new_empty((expert_ids.numel(), gate_up_weight.shape[1])),
    )


def _in_layout_of(matrices: Tensor) -> Tensor:
    is_column_major = matrices.stride(-2) == 1 and matrices.stride(-1) != 1
    if is_column_major:
        return matrices.new_empty(matrices.mT.shape).mT
    return matrices.new_empty(matrices.shape)


@register_fake("hotops::_moe_backward")
def _moe_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    input, gate_up_weight, down_weight, _, expert_weights = arguments[2:7]
    gradients = (
        contiguous_like(input),
        _in_layout_of(gate_up_weight),
        _in_layout_of(down_weight),
        contiguous_like(expert_weights),
        input.new_empty(gate_up_weight.shape[:2]),
        input.new_empty(down_weight.shape[:2]),
    )
    return tuple(g if wanted else None for g, wanted in zip(gradients, arguments[-1], strict=True))
