"""What the n-gram ops return, for the compiler and the meta device."""

import torch
from torch import Tensor

import hotops._native  # noqa: F401  (defines the ops)


def _ngram_hash(
    input_ids: Tensor, multipliers: Tensor, primes: Tensor, *arguments: object, **options: object
) -> Tensor:
    if input_ids.dim() != 2:
        raise ValueError(
            f"ngram_hash: expected input_ids of shape [batch, seq], but got {list(input_ids.shape)}"
        )
    if primes.device != input_ids.device:
        raise RuntimeError(
            f"ngram_hash: expected primes on the input's device, {input_ids.device}, "
            f"but it is on {primes.device}"
        )
    return primes.new_empty((*input_ids.shape, *primes.shape))


torch.library.register_fake("hotops::ngram_hash", _ngram_hash)
