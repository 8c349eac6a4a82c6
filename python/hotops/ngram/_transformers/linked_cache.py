"""Keeps an EngramCache on a transformers cache, in step with its keys and values."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from hotops._private_api import disable_dynamo
from hotops.ngram._cache import EngramCache, Past

# The arguments under which transformers' models take what they remember of earlier positions.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")


def find_cache(values: Iterable[Any]) -> Any:
    """The transformers cache among `values`, whose name differs between models and versions."""
    from transformers.cache_utils import Cache

    return next((value for value in values if isinstance(value, Cache)), None)


def given_cache(arguments: Mapping[str, Any]) -> Any:
    """The transformers cache among a call's arguments. Any other kind can't be followed."""
    attention_cache = find_cache(arguments.values())
    if attention_cache is None:
        for name in _CACHE_NAMES:
            if arguments.get(name) is not None:
                raise TypeError(
                    f"this model's Engram layers need {name} to be a transformers Cache, but got "
                    f"{type(arguments[name]).__name__}. Use generate, if need be with "
                    "use_cache=False"
                )
    return attention_cache


class LayerCache(EngramCache):
    """One layer's part of a cache, filed by its number, which survives reloading the model."""

    def __init__(self, whole: EngramCache, layer_id: int) -> None:
        self._pasts: Any = _Slot(whole._pasts, layer_id)


class _Slot:
    def __init__(self, pasts: dict[int, Past], layer_id: int) -> None:
        self._pasts, self._layer_id = pasts, layer_id

    def get(self, _: int) -> Past | None:
        return self._pasts.get(self._layer_id)

    def __setitem__(self, _: int, past: Past) -> None:
        self._pasts[self._layer_id] = past


@disable_dynamo
def linked_cache(attention_cache: Any) -> EngramCache:
    """Its EngramCache, cut to its length, which accounts for any crop or reset."""
    cache: EngramCache = getattr(attention_cache, "_engram_cache", None) or EngramCache()
    if getattr(attention_cache, "_counts_nothing", False):
        return cache
    length = int(attention_cache.get_seq_length())
    if length > cache.length:
        raise ValueError(
            f"the cache holds {length} positions, but the Engram layers have seen only "
            f"{cache.length}. Start from an empty transformers cache, and let this model fill it"
        )
    if length < cache.length:
        cache.rewind(cache.length - length)
    return cache


@disable_dynamo
def link(attention_cache: Any, cache: EngramCache, was_given: bool) -> None:
    attention_cache._engram_cache = cache
    if not hasattr(attention_cache, "_unlinked_class"):
        # One whose first layer is recurrent may report no positions, however many it holds.
        attention_cache._counts_nothing = was_given and not attention_cache.get_seq_length()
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

        def reset(self) -> None:
            super().reset()
            self._engram_cache = EngramCache()

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            return _blank, (original,), vars(self)

    Linked.__name__ = Linked.__qualname__ = original.__name__
    return Linked


def _blank(original: Any) -> Any:
    return object.__new__(_following(original))
