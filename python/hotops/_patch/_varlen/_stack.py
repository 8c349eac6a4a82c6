"""One call of a stack of layers, which gives it its masks and may take away its padding."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hotops._patch._transfers import Array, HostCopy, is_capturing, is_recorded, may_read
from hotops._patch._varlen import _layout
from hotops._patch._varlen._layers import CACHE_NAMES, Unpadded, layers_run_by
from hotops._patch._varlen._layout import Layout
from hotops._patch._varlen._mask import LazyMask
from hotops._patch._varlen._padding import Survey, is_unobserved, survey, verdict
from hotops._patch._varlen._rehearsal import Stack
from hotops._patch._varlen._request import requested
from hotops._patch._varlen._sequences import Sequences
from hotops._private_api import attention_implementation, is_exporting, submodules
from hotops.nn._fast_path import is_ordinary

# With any other argument, such as an overlay, a mask is more than causal.
_PLAIN_ARGUMENTS = {"config", "inputs_embeds", "attention_mask", "position_ids", *CACHE_NAMES}
_PLAIN_ARGUMENTS |= {"cache_position", "layer_idx"}
# In shorter rows, the tokens' dimension can't be told from that of multimodal positions.
_SHORTEST = 5


class _Running(threading.local):
    def __init__(self) -> None:
        self.call: StackCall | _Rehearsed | None = None


_running = _Running()


class _Asked(NamedTuple):
    """What the stack wants a causal mask for."""

    shape: tuple[int, int]
    embeds: Tensor
    padding: Tensor | None
    positions: Tensor | None
    has_cache: bool
    window: int | None


def mask_maker(theirs: Callable[..., Any], is_sliding: bool) -> Callable[..., Any]:
    """Stands in for one of transformers' functions that make causal masks."""
    from transformers import DynamicCache, masking_utils

    makers, sdpa_mask = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, masking_utils.sdpa_mask

    def make_mask(*args: Any, **kwargs: Any) -> Any:
        call = _running.call
        if call is None or args:
            return theirs(*args, **kwargs)
        if call.counts_positions:  # A mask takes nothing from them but where sequences start.
            kwargs["position_ids"] = None
        asked = _asked(kwargs, is_sliding, DynamicCache) if makers["sdpa"] is sdpa_mask else None
        if asked is not None and asked.has_cache:  # It may fill before the mask is built.
            kwargs |= {name: None for name in (*CACHE_NAMES, "position_ids") if name in kwargs}
        return call.mask(asked, partial(theirs, **kwargs))

    return make_mask


def _asked(kwargs: dict[str, Any], is_sliding: bool, growing_cache: type) -> _Asked | None:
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
    if padding is not None or cache is not None:
        positions = None  # transformers then looks for no packed sequences.
    if positions is not None and positions.shape not in (shape, (1, shape[1])):
        return None
    window = getattr(config, "sliding_window", None) if is_sliding else None
    if is_sliding and not isinstance(window, int):
        return None
    if window is not None and shape[1] <= window:
        window = None
    return _Asked(shape, embeds, padding, positions, cache is not None, window)


class StackCall:
    """`forward` is the stack's, with our mask makers."""

    def __init__(
        self, stack: nn.Module, forward: Callable[..., Any], counts_positions: bool
    ) -> None:
        self.counts_positions = counts_positions
        self._stack, self._forward = stack, forward
        self._arguments: tuple[Any, dict[str, Any]] = (), {}
        self._parts: Survey | None = None  # Made only if it is needed.
        self._may_unpad = False
        self._unpadded: Unpadded | None = None
        self._read: tuple[Tensor | None, Layout | None] | None = None  # A tensor, and what it says.

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._arguments = args, kwargs
        request = None if torch.compiler.is_compiling() else requested.request
        if request is None or not request.holds():
            return _run_as(self, self._forward, self._stack, args, kwargs)
        self._may_unpad = True
        with ExitStack() as self._until_return:
            return _run_as(self, self._forward, self._stack, args, kwargs)

    def mask(self, asked: _Asked | None, build: Callable[..., Any]) -> Any:
        """`build` makes transformers' own mask."""
        if asked is None or not is_ordinary(asked.embeds):
            self._may_unpad = False
            return build()
        rows, length = asked.shape
        given, bounded = self._arguments[1].get("cu_seq_lens_q"), None
        if given is not None and asked.padding is None and not asked.has_cache:
            bounded, positions = _layout.bounded_rows(given.to(asked.embeds.device), rows, length)
            asked = asked._replace(positions=positions)
            build = partial(build, position_ids=positions)
        marks = asked.positions if asked.padding is None else asked.padding
        if marks is None and asked.window is None:
            return build() if is_recorded() else None  # Without a mask, SDPA is causal.
        if not may_read(asked.embeds if marks is None else marks) or is_capturing(asked.embeds):
            layout = _layout.whole_rows(rows, length, on_host=False) if marks is None else bounded
            return self._unread_mask(asked, layout, build)

        source = marks if bounded is None else given
        if self._read is None or self._read[0] is not source:
            self._may_unpad &= self._read is None
            self._read = source, self._layout(asked, marks)
        layout = self._read[1]
        if layout is not None and layout.bounds is None and asked.window is None:
            return None
        if (layout is None and self._unpadded is None) or self._survey().is_compiled:
            return build()
        sequences = None if layout is None else Sequences(layout, asked.window)
        return LazyMask(asked.shape, asked.embeds.device, asked.window, sequences, build)

    def _unread_mask(self, asked: _Asked, layout: Layout | None, build: Callable[..., Any]) -> Any:
        """For torch.compile and CUDA graphs."""
        self._may_unpad = False
        if layout is None or is_exporting():
            return build()
        sequences = Sequences(layout, asked.window)
        if torch.compiler.is_compiling():
            mask = build()
            mask.hotops_sequences = sequences
            return mask
        if is_recorded() or self._survey().is_compiled:
            return build()
        return LazyMask(asked.shape, asked.embeds.device, asked.window, sequences, build)

    def _layout(self, asked: _Asked, marks: Tensor | None) -> Layout | None:
        """None for a batch with padding."""
        rows, length = asked.shape
        if marks is None:
            return _layout.whole_rows(rows, length, on_host=True)
        copy = HostCopy(marks.float() if marks.dtype == torch.bfloat16 else marks)
        if self._may_unpad or asked.padding is None:
            self._survey()  # While the GPU still has work.
        if asked.padding is None:
            return _layout.packed_rows(copy.read(), rows, asked.embeds.device)
        mask = copy.read() != 0
        if mask.all():
            return _layout.whole_rows(rows, length, on_host=True)
        if self._may_unpad and mask.any():
            self._take_away_padding(asked, mask)
        return None

    def _take_away_padding(self, asked: _Asked, mask: Array) -> None:
        request, (args, kwargs) = requested.request, self._arguments
        assert request is not None
        layers = _layer_list(self._stack)
        scored = np.zeros_like(mask) if request.scored is None else request.scored()
        if layers is None or scored.shape != mask.shape or asked.shape[1] < _SHORTEST:
            return
        if not is_unobserved(self._stack, kwargs, self._survey()):
            return
        run = partial(_run_as, _Rehearsed(self.counts_positions), self._forward)
        stack = Stack(self._stack, layers, run)
        found = verdict(stack, args, kwargs, asked.shape, request, self._survey())
        if not found.is_per_token:
            return
        layout, places = _layout.without_padding(mask, scored, asked.embeds.device)
        last = submodules(self._stack)[layers][-1] if found.is_chain else None
        self._unpadded = Unpadded(asked.shape, layout, places, last)
        self._until_return.callback(self._unpadded.forget)
        self._until_return.enter_context(layers_run_by(self._stack, layers, self._run_layer))

    def _survey(self) -> Survey:
        if self._parts is None:
            request = requested.request
            owner = None if request is None else request.owner
            self._parts = survey(self._stack if owner is None else owner.model)
        return self._parts

    def _run_layer(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._unpadded is None or not self._may_unpad:
            return layer(*args, **kwargs)
        return self._unpadded.run(layer, args, kwargs)


class _Rehearsed(NamedTuple):
    """A stack's call on the meta device."""

    counts_positions: bool

    def mask(self, asked: _Asked | None, build: Callable[..., Any]) -> Any:
        if asked is None or asked.padding is None:
            raise ValueError("a mask is not made from the padding alone")
        return LazyMask(asked.shape, asked.embeds.device, asked.window, None, build)


def _layer_list(stack: nn.Module) -> str | None:
    """The name of the stack's list of layers, if it has just one."""
    names = [name for name, each in submodules(stack).items() if type(each) is nn.ModuleList]
    return names[0] if len(names) == 1 else None


def _run_as(
    call: Any, forward: Callable[..., Any], stack: nn.Module, args: Any, kwargs: Any
) -> Any:
    outer, _running.call = _running.call, call
    try:
        return forward(stack, *args, **kwargs)
    finally:
        _running.call = outer
