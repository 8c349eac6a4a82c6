"""Stand-ins for transformers' mask functions, which hand the question to the running stack."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from hotops._patch._rebound import used_globals, with_globals
from hotops._patch._stock import Function, is_stock, is_unchanged, snapshot
from hotops._patch._varlen._layers import CACHE_NAMES
from hotops._patch._varlen._mask import stock_sdpa
from hotops._private_api import attention_implementation

_HOME = "transformers.masking_utils"
_CAUSAL, _SLIDING = "create_causal_mask", "create_sliding_window_causal_mask"
_BY_LAYER_TYPE = "create_masks_for_generate"  # Multimodal models train with it too.
# What a lazy mask stands for. While other code has replaced one, masks are transformers' own.
_INLINED = [
    Function(_HOME, name)
    for name in (
        "sdpa_mask",
        "causal_mask_function",
        "sliding_window_overlay",
        "sliding_window_causal_mask_function",
        "padding_mask_function",
        "packed_sequence_mask_function",
        "find_packed_sequence_indices",
    )
]
# With any other argument, such as an overlay, a mask is more than causal.
_PLAIN_ARGUMENTS = {"config", "inputs_embeds", "attention_mask", "position_ids", *CACHE_NAMES}
_PLAIN_ARGUMENTS |= {"cache_position", "layer_idx"}


class _Running(threading.local):
    def __init__(self) -> None:
        self.call: MaskSource | None = None


_running = _Running()


class Asked(NamedTuple):
    """What the stack wants a causal mask for."""

    shape: tuple[int, int]
    embeds: Tensor
    padding: Tensor | None
    positions: Tensor | None
    ignored_positions: Tensor | None  # With padding or a cache, transformers looks for no packing.
    has_cache: bool
    window: int | None


class MaskSource(Protocol):
    """The running call of a stack."""

    @property
    def counts_positions(self) -> bool: ...

    def mask(self, asked: Asked | None, build: Callable[..., Any]) -> Any:
        """`build` makes transformers' own mask."""


def is_mask_maker(function: Any) -> bool:
    return any(is_stock(function, name, _HOME) for name in (_CAUSAL, _SLIDING, _BY_LAYER_TYPE))


def instead_of(theirs: Any) -> Any:
    """Our function for a mask maker, and the same in a table of them. All else stays."""
    if type(theirs) is dict:
        return {name: instead_of(value) for name, value in theirs.items()}
    if not is_mask_maker(theirs):
        return theirs
    if not is_stock(theirs, _BY_LAYER_TYPE, _HOME):
        return _one_mask(theirs, is_stock(theirs, _SLIDING, _HOME))
    named = used_globals(theirs).items()
    ours = with_globals(theirs, {name: (value, instead_of(value)) for name, value in named})

    def make_masks(config: Any, *args: Any, **kwargs: Any) -> Any:
        return ours(config, *args, **kwargs)

    return make_masks


def _one_mask(theirs: Callable[..., Any], is_sliding: bool) -> Callable[..., Any]:
    from transformers import DynamicCache, masking_utils, modeling_utils

    makers, sdpa_mask = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, masking_utils.sdpa_mask
    functions = modeling_utils.ALL_ATTENTION_FUNCTIONS
    sdpa = stock_sdpa(functions)
    was_stock, bindings = all(each.is_stock() for each in _INLINED), snapshot(_INLINED)

    def make_mask(*args: Any, **kwargs: Any) -> Any:
        call = _running.call
        if call is None or args:
            return theirs(*args, **kwargs)
        if call.counts_positions:  # A mask takes nothing from them but where sequences start.
            kwargs["position_ids"] = None
        is_theirs = was_stock and is_unchanged(bindings)
        is_theirs = is_theirs and makers["sdpa"] is sdpa_mask and functions["sdpa"] is sdpa
        asked = _asked(kwargs, is_sliding, DynamicCache) if is_theirs else None
        if asked is not None and asked.has_cache:  # It may fill before the mask is built.
            kwargs |= {name: None for name in (*CACHE_NAMES, "position_ids") if name in kwargs}
        return call.mask(asked, partial(theirs, **kwargs))

    return make_mask


def _asked(kwargs: dict[str, Any], is_sliding: bool, growing_cache: Any) -> Asked | None:
    """None unless it is SDPA's causal mask for a whole batch, with no earlier tokens."""
    if any(value is not None and name not in _PLAIN_ARGUMENTS for name, value in kwargs.items()):
        return None
    config, embeds = kwargs["config"], kwargs.get("inputs_embeds")
    if attention_implementation(config) != "sdpa" or not getattr(config, "is_causal", True):
        return None
    if not isinstance(embeds, Tensor) or embeds.shape[0] == 0 or embeds.shape[1] < 2:
        return None
    cache: Any = kwargs.get("cache", kwargs.get("past_key_values"))
    if cache is not None and (type(cache) is not growing_cache or cache.get_seq_length() != 0):
        return None
    shape = embeds.shape[0], embeds.shape[1]
    padding, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
    if padding is not None and not (isinstance(padding, Tensor) and padding.shape == shape):
        return None
    ignored = None
    if padding is not None or cache is not None:
        positions, ignored = None, positions
    if positions is not None and positions.shape not in (shape, (1, shape[1])):
        return None
    window = getattr(config, "sliding_window", None) if is_sliding else None
    if is_sliding and not isinstance(window, int):
        return None
    if window is not None and shape[1] <= window:
        window = None
    return Asked(shape, embeds, padding, positions, ignored, cache is not None, window)


def run_as(
    call: MaskSource, forward: Callable[..., Any], stack: nn.Module, args: Any, kwargs: Any
) -> Any:
    """Runs a stack's forward, whose masks `call` gives."""
    outer, _running.call = _running.call, call
    try:
        return forward(stack, *args, **kwargs)
    finally:
        _running.call = outer
