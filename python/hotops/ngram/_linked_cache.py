"""Keeps an EngramCache on a transformers cache, in step with its keys and values."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from hotops.ngram._cache import EngramCache


def find_cache(values: Iterable[Any]) -> Any:
    """The transformers cache among `values`, whose name differs between models and versions."""
    from transformers.cache_utils import Cache

    return next((value for value in values if isinstance(value, Cache)), None)


@_disable_dynamo
def linked_cache(attention_cache: Any) -> EngramCache:
    """Its EngramCache, cut to its length, which accounts for any crop or reset."""
    cache: EngramCache = getattr(attention_cache, "_engram_cache", None) or EngramCache()
    length = int(attention_cache.get_seq_length())
    if length > cache.length:
        raise ValueError(
            f"the cache holds {length} positions, but the Engram layers have seen only "
            f"{cache.length}. Start from an empty transformers cache, and let this model fill it"
        )
    if length < cache.length:
        cache.rewind(cache.length - length)
    return cache


@_disable_dynamo
def link(attention_cache: Any, cache: EngramCache) -> None:
    attention_cache._engram_cache = cache
    if not hasattr(attention_cache, "_unlinked_class"):
        attention_cache.__class__ = _following(attention_cache.__class__)


@functools.cache
def _following(original: Any) -> Any:
    """A subclass that tells the EngramCache when rows move."""

    class Linked(original):  # type: ignore[misc]
        _unlinked_class = original

        def reorder_cache(self, beam_idx: Tensor) -> None:
            super().reorder_cache(beam_idx)
            self._engram_cache.reorder(beam_idx)

        def batch_select_indices(self, indices: Tensor) -> None:
            super().batch_select_indices(indices)
            self._engram_cache._change(lambda rows: rows[torch.as_tensor(indices).to(rows.device)])

        def batch_repeat_interleave(self, repeats: int) -> None:
            super().batch_repeat_interleave(repeats)
            self._engram_cache._change(lambda rows: rows.repeat_interleave(repeats, 0))

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            return _blank, (original,), vars(self)

    Linked.__name__ = Linked.__qualname__ = original.__name__
    return Linked


def _blank(original: Any) -> Any:
    return object.__new__(_following(original))
