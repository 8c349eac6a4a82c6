"""What the n-gram ops return, for the compiler and the meta device."""

from typing import Any

from torch import Tensor

from hotops._fake import contiguous_like, register_fake

_GATE_SLOPES = 3


def _check_ids(input_ids: Tensor, primes: Tensor) -> None:
    if input_ids.dim() != 2:
        raise ValueError(
            f"ngram_hash: expected input_ids of shape [batch, seq], but got {list(input_ids.shape)}"
        )
    if primes.device != input_ids.device:
        raise RuntimeError(
            f"ngram_hash: expected primes on the input's device, {input_ids.device}, "
            f"but it is on {primes.device}"
        )


@register_fake("hotops::ngram_hash")
def _ngram_hash(
    input_ids: Tensor, multipliers: Tensor, primes: Tensor, *_: Any, **options: Any
) -> Tensor:
    _check_ids(input_ids, primes)
    return primes.new_empty((*input_ids.shape, *primes.shape))


@register_fake("hotops::_ngram_lookup")
def _ngram_lookup(
    table: Tensor,
    layer: int,
    keep_rows: bool,
    input_ids: Tensor,
    multipliers: Tensor,
    primes: Tensor,
    *_: Any,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    _check_ids(input_ids, primes)
    columns = primes.shape[1]
    output = primes.new_empty((*input_ids.shape, columns * table.shape[1]), dtype=table.dtype)
    return output, primes.new_empty(input_ids.numel() * columns) if keep_rows else None


@register_fake("hotops::_engram_gate_forward")
def _engram_gate_forward(
    hidden: Tensor, key: Tensor, gain: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    return gain.new_empty(key.shape[:-1]), gain.new_empty((*key.shape[:-1], _GATE_SLOPES))


@register_fake("hotops::_engram_gate_backward")
def _engram_gate_backward(
    grad_gates: Tensor, slopes: Tensor, *operands: Tensor
) -> tuple[Tensor | None, ...]:
    return tuple(map(contiguous_like, operands))


@register_fake("hotops::_engram_mix_forward")
def _engram_mix_forward(gates: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return value.new_empty((*gates.shape, value.shape[2])), gates.new_empty(gates.shape[:2])


@register_fake("hotops::_engram_mix_backward")
def _engram_mix_backward(
    grad_output: Tensor,
    mean_squares: Tensor,
    gates: Tensor,
    value: Tensor,
    taps: Tensor | None,
    *_: Any,
) -> tuple[Tensor | None, ...]:
    return tuple(map(contiguous_like, (gates, value, taps)))
