"""Keeps the Engram layers' History on a transformers cache, in step with its keys and values."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from hotops._private_api import disable_dynamo
from hotops.ngram._cache import Change
from hotops.ngram._transformers.history import History

# The arguments under which transformers' models take what they remember of earlier positions.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")


def find_cache(values: Iterable[Any]) -> Any:
    """The transformers cache among `values`, whose name differs between models and versions."""
    from transformers.cache_utils import Cache

    return next((value for value in values if isinstance(value, Cache)), None)


def given_cache(arguments: Mapping[str, Any]) -> Any:
    """The transformers cache among a call's arguments. Refuses any other kind of cache."""
    cache = find_cache(arguments.values())
    if cache is None:
        for name in _CACHE_NAMES:
            if arguments.get(name) is not None:
                raise TypeError(
                    f"this model's Engram layers need {name} to be a transformers Cache, but got "
                    f"{type(arguments[name]).__name__}. Use generate, if need be with "
                    "use_cache=False"
                )
    return cache


def linked_history(cache: Any) -> History | None:
    """The cache's History, cut to the cache's length, which the caller may have shortened."""
    history: History | None = getattr(cache, "_engram_history", None)
    if getattr(cache, "_reports_no_length", False):
        return history
    length, seen = int(cache.get_seq_length()), 0 if history is None else history.tokens.length
    if length > seen:
        raise ValueError(
            f"the cache holds {length} positions, but the Engram layers have seen only {seen}. "
            "Let this model fill the cache from the start, and crop it after a failed step"
        )
    if history is None or length == 0:
        return None
    if length == seen:
        return history
    # Tree speculation gathers the accepted branch's keys, and leaves no trace of which those were.
    if history.has_branches():
        raise ValueError(
            "the cache was shortened by hand after a branching mask, so the Engram layers can't "
            "tell which positions it kept. Use its crop method, then run the accepted tokens again"
        )
    return history.mapped(lambda rows: rows[:, :length])


@disable_dynamo
def link(cache: Any, history: History, was_given: bool) -> None:
    cache._engram_history = history
    if not hasattr(cache, "_unlinked_class"):
        # A cache whose first layer is recurrent may report no positions, however many it holds.
        cache._reports_no_length = was_given and not cache.get_seq_length()
        cache.__class__ = _linked_class(cache.__class__)


@functools.cache
def _linked_class(original: Any) -> Any:
    """A subclass of a cache's class that moves the History's rows along with its own."""

    class Linked(original):  # type: ignore[misc]
        _unlinked_class = original
        _engram_history: History | None

        def reorder_cache(self, beam_idx: Tensor) -> None:
            super().reorder_cache(beam_idx)
            self._change_history(lambda rows: rows.index_select(0, beam_idx.to(rows.device)))

        def batch_select_indices(self, indices: Tensor) -> None:
            super().batch_select_indices(indices)
            self._change_history(lambda rows: rows[torch.as_tensor(indices).to(rows.device)])

        def batch_repeat_interleave(self, repeats: int) -> None:
            super().batch_repeat_interleave(repeats)
            self._change_history(lambda rows: rows.repeat_interleave(repeats, 0))

        def crop(self, *args: Any, **kwargs: Any) -> None:
            super().crop(*args, **kwargs)
            if not self._reports_no_length:
                length = int(self.get_seq_length())
                self._change_history(lambda rows: rows[:, :length])

        def reset(self) -> None:
            super().reset()
            self._engram_history = None

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            # pickle can't find this class by name, so it is given a way to make it again.
            return _new_linked_cache, (original,), vars(self)

        def _change_history(self, change: Change) -> None:
            if self._engram_history is not None:
                self._engram_history = self._engram_history.mapped(change)

    Linked.__name__ = Linked.__qualname__ = original.__name__
    return Linked


def _new_linked_cache(original: Any) -> Any:
    return object.__new__(_linked_class(original))
