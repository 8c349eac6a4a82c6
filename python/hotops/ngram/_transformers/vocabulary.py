"""Lets a hasher that was made for a tokenizer take every id of the model."""

import copy
from typing import Any

import torch
from torch import Tensor

from hotops.ngram._hasher import NGramHasher


class ModelHasher(NGramHasher):
    """Also hashes the ids from `vocab_size` up to `model_vocab_size`, each as a token of its own.

    Those come from a padded vocabulary or from `resize_token_embeddings`. They change neither the
    state dict nor the rows of the other ids. Their products with the multipliers wrap modulo 2^64,
    alike on the CPU and the GPU.
    """

    model_vocab_size = 0

    @classmethod
    def copy_of(cls, hasher: NGramHasher) -> "ModelHasher":
        result: Any = copy.deepcopy(hasher)
        result.__class__ = cls
        return result  # type: ignore[no-any-return]

    def _op_arguments(
        self,
        input_ids: Tensor,
        cu_seqlens: Tensor | None,
        mask: Tensor | None,
        history: Tensor | None,
    ) -> tuple[Any, ...]:
        arguments = super()._op_arguments(input_ids, cu_seqlens, mask, history)
        if self.model_vocab_size <= self.vocab_size:
            return arguments
        ids, multipliers, primes, offsets, token_map, orders, _, *rest = arguments
        if token_map is not None:
            # Id i maps to -i, which is no other token's compressed id.
            added = torch.arange(
                -self.vocab_size, -self.model_vocab_size, -1, device=token_map.device
            )
            token_map = torch.cat([token_map, added])
        return ids, multipliers, primes, offsets, token_map, orders, self.model_vocab_size, *rest


def id_count(model: Any, stack: Any) -> int:
    """A bound above the model's ids, some of which may be placeholders without an embedding."""
    counts = [child.num_embeddings for child in _token_embeddings(stack)]
    for name, value in vars(model.config).items():
        if name.endswith(("_token_id", "_token_index")) and isinstance(value, int):
            counts.append(value + 1)
    return max(counts, default=0)


def _token_embeddings(stack: Any) -> list[torch.nn.Embedding]:
    modules = stack.get_input_embeddings().modules()
    return [module for module in modules if isinstance(module, torch.nn.Embedding)]
