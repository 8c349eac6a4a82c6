"""Warns of packed documents that transformers lets attend to each other."""

import warnings
from weakref import WeakKeyDictionary

from torch import nn

from hotops._patch._transfers import may_read
from hotops._patch._varlen._makers import Asked

_LOOKS = 4  # Each waits for the GPU, so only a model's first few calls get one.
_looks_left: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
_MESSAGE = (
    "position_ids restart within a row, but transformers ignores that if there is an "
    "attention_mask or a cache, so the row's documents attend to each other. "
    "To keep them apart, pass use_cache=False and no attention_mask."
)


def warn_if_packing_is_ignored(stack: nn.Module, asked: Asked) -> None:
    positions, left = asked.ignored_positions, _looks_left.get(stack, _LOOKS)
    if positions is None or left == 0 or not may_read(positions):
        return
    if positions.shape not in (asked.shape, (1, asked.shape[1])):
        return
    restarts = positions[:, 1:] == 0
    if asked.padding is not None:
        real = asked.padding.to(positions.device) != 0
        restarts = restarts & real[:, 1:] & real[:, :-1]
    _looks_left[stack] = left - 1
    if restarts.any():
        _looks_left[stack] = 0
        warnings.warn(_MESSAGE, stacklevel=2)
