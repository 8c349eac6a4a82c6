"""A family's stack of layers, which need not look for packed sequences in positions that it made.

transformers reads that answer from the GPU, and so lets the queue of kernels run dry in each step.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from hotops._patch._rebound import rebound_forward, watch_forward
from hotops._patch._recipe import ModuleClass, Recipe, bare_forward, is_stock

_MASK_MAKERS = ("create_causal_mask", "create_sliding_window_causal_mask")
_MASKS_HOME = "transformers.masking_utils"
_POSITION_ARGUMENTS = ("position_ids", "cache_position")


@dataclass(frozen=True)
class Decoder(Recipe):
    summary = "skips a needless check for packed sequences"

    def objection(self, module: nn.Module, original: ModuleClass) -> str | None:
        return _replaced_mask_maker(original)

    def members(self, original: ModuleClass) -> dict[str, Any]:
        makers = {name: _unpacked(maker) for name, maker in _mask_makers(original).items()}
        copy, is_unchanged = rebound_forward(original, makers), watch_forward(original)
        # Unpickling gets here without asking for an objection.
        is_usable = _replaced_mask_maker(original) is None

        def forward(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
            makes_positions = len(args) <= 1 and all(
                kwargs.get(name) is None for name in _POSITION_ARGUMENTS
            )
            if makes_positions and is_usable and is_unchanged():
                return copy(model, *args, **kwargs)
            return original.forward(model, *args, **kwargs)

        return {"forward": forward}


def _mask_makers(original: ModuleClass) -> dict[str, Any]:
    source, used = sys.modules[original.__module__], bare_forward(original).__code__.co_names
    return {name: getattr(source, name) for name in _MASK_MAKERS if name in used}


def _replaced_mask_maker(original: ModuleClass) -> str | None:
    for name, maker in _mask_makers(original).items():
        if not is_stock(maker, _MASKS_HOME):
            return f"other code has replaced {name}"
    return None


def _unpacked(make_mask: Callable[..., Any]) -> Callable[..., Any]:
    """A mask takes nothing from the positions but where packed sequences start."""

    def make_unpacked_mask(*args: Any, position_ids: object = None, **kwargs: Any) -> Any:
        return make_mask(*args, **kwargs)

    return make_unpacked_mask
