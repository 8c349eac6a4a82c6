"""A family's stack of layers, which need not look for packed sequences in positions that it made.

transformers reads that answer from the GPU, and so lets the queue of kernels run dry in each step.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from hotops._patch._rebound import rebound_forward, used_globals
from hotops._patch._recipe import ModuleClass, Recipe, bare_forward
from hotops._patch._stock import Function, is_unchanged

_MASK_MAKERS = ("create_causal_mask", "create_sliding_window_causal_mask")
_MASKS_HOME = "transformers.masking_utils"


@dataclass(frozen=True)
class Decoder(Recipe):
    summary = "skips a needless check for packed sequences"

    def inlined(self, original: ModuleClass) -> list[Function]:
        return [Function(original.__module__, name, _MASKS_HOME) for name in _mask_makers(original)]

    def forward(self, original: ModuleClass) -> Callable[..., Any]:
        makers = {name: _unpacked(maker) for name, maker in _mask_makers(original).items()}
        copy, copied_globals = rebound_forward(original, makers), used_globals(original)

        def forward(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
            makes_positions = len(args) <= 1 and kwargs.get("position_ids") is None
            if makes_positions and is_unchanged(copied_globals):
                return copy(model, *args, **kwargs)
            return original.forward(model, *args, **kwargs)

        return forward


def _mask_makers(original: ModuleClass) -> dict[str, Any]:
    source, used = sys.modules[original.__module__], bare_forward(original).__code__.co_names
    return {name: getattr(source, name) for name in _MASK_MAKERS if name in used}


def _unpacked(make_mask: Callable[..., Any]) -> Callable[..., Any]:
    """A mask takes nothing from the positions but where packed sequences start."""

    def make_unpacked_mask(*args: Any, position_ids: object = None, **kwargs: Any) -> Any:
        return make_mask(*args, **kwargs)

    return make_unpacked_mask
