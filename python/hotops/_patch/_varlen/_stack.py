"""One call of a stack of layers, which gives it its masks and may take away its padding."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from hotops._patch._transfers import Array, HostCopy, is_capturing, is_recorded, may_read
from hotops._patch._varlen import _layout
from hotops._patch._varlen._ignored_packing import warn_if_packing_is_ignored
from hotops._patch._varlen._layers import Unpadded, layers_run_by
from hotops._patch._varlen._layout import Layout
from hotops._patch._varlen._makers import Asked, run_as
from hotops._patch._varlen._mask import LazyMask
from hotops._patch._varlen._memory import release_outgrown_memory
from hotops._patch._varlen._padding import (
    Survey,
    history,
    log_once,
    survey,
    verdict,
    why_padding_is_read,
)
from hotops._patch._varlen._rehearsal import Stack
from hotops._patch._varlen._request import requested
from hotops._patch._varlen._sequences import Sequences
from hotops._private_api import is_exporting, submodules
from hotops.nn._fast_path import is_ordinary

# In shorter rows, the tokens' dimension can't be told from that of multimodal positions.
_SHORTEST = 5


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
        self._left_to_inner: Array | None = None  # The padding, if this module has no layers.
        self._read: tuple[Tensor | None, Layout | None] | None = None  # A tensor, and what it says.

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._arguments = args, kwargs
        request = None if torch.compiler.is_compiling() else requested.request
        if request is None or not request.holds():
            return run_as(self, self._forward, self._stack, args, kwargs)
        self._may_unpad = True
        with ExitStack() as self._until_return:
            if (made := _made_by_outer_model(kwargs.get("attention_mask"))) is not None:
                self._take_away_padding(*made)
            return run_as(self, self._forward, self._stack, args, kwargs)

    def mask(self, asked: Asked | None, build: Callable[..., Any]) -> Any:
        if asked is None or not is_ordinary(asked.embeds):
            if self._may_unpad and self._arguments[1].get("attention_mask") is not None:
                log_once(self._stack, "its attention is not SDPA under a plain causal mask")
            self._may_unpad = False
            return build()
        if self._may_unpad and self._stack.training:
            warn_if_packing_is_ignored(self._stack, asked)
        rows, length = asked.shape
        given, bounded = self._arguments[1].get("cu_seq_lens_q"), None
        if _is_one_list(given) and asked.padding is None and not asked.has_cache:
            bounded, positions = _layout.bounded_rows(
                given.flatten().to(asked.embeds.device), rows, length
            )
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
        stays_padded = layout is None and self._unpadded is None and self._left_to_inner is None
        if stays_padded or self._survey().is_compiled:
            return build()
        sequences = None if layout is None else Sequences(layout, asked.window)
        mask = LazyMask(asked.shape, asked.embeds.device, asked.window, sequences, build)
        mask.padding = self._left_to_inner if layout is None and self._may_unpad else None
        return mask

    def _unread_mask(self, asked: Asked, layout: Layout | None, build: Callable[..., Any]) -> Any:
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

    def _layout(self, asked: Asked, marks: Tensor | None) -> Layout | None:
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
            self._take_away_padding(mask, asked.embeds.device)
        return None

    def _take_away_padding(self, mask: Array, device: torch.device) -> None:
        request, (args, kwargs) = requested.request, self._arguments
        assert request is not None
        layers = _layer_list(self._stack)
        if layers is None:
            self._left_to_inner = mask
            return
        shape = len(mask), mask.shape[1]
        scored = np.zeros_like(mask) if request.scored is None else request.scored()
        if scored.shape != shape or shape[1] < _SHORTEST:
            return
        if reason := why_padding_is_read(self._stack, kwargs, self._survey()):
            log_once(self._stack, reason)
            return
        run = partial(run_as, _Rehearsed(self.counts_positions), self._forward)
        stack = Stack(self._stack, layers, run)
        found = verdict(stack, args, kwargs, shape, request, self._survey())
        if not found.is_per_token:
            return
        layout, places = _layout.without_padding(mask, scored, device)
        if device.type == "cuda":
            release_outgrown_memory(layout.length, device)
        last = submodules(self._stack)[layers][-1]
        self._unpadded = Unpadded(shape, layout, places, last if found.is_chain else None)
        run_layer = partial(self._run_layer, last, ~(mask | scored))
        self._until_return.callback(self._unpadded.forget)
        self._until_return.enter_context(layers_run_by(self._stack, layers, run_layer))

    def _survey(self) -> Survey:
        if self._parts is None:
            request = requested.request
            owner = None if request is None else request.owner
            self._parts = survey(self._stack if owner is None else owner.model)
        return self._parts

    def _run_layer(
        self, last: nn.Module, dropped: Array, layer: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        if self._unpadded is None or not self._may_unpad:
            return layer(*args, **kwargs)
        output = self._unpadded.run(layer, args, kwargs)
        if layer is last:
            hidden = output if isinstance(output, Tensor) else output[0]
            history(self._stack).misreads.watch(hidden, dropped)
        return output


class _Rehearsed(NamedTuple):
    """A stack's call on the meta device."""

    counts_positions: bool

    def mask(self, asked: Asked | None, build: Callable[..., Any]) -> Any:
        if asked is None or asked.padding is None:
            raise ValueError("a mask is not made from the padding alone")
        return LazyMask(asked.shape, asked.embeds.device, asked.window, None, build)


def _is_one_list(bounds: Any) -> TypeGuard[Tensor]:
    """SDPA ignores `cu_seq_lens_q`, so a collator may have left it in any form."""
    return isinstance(bounds, Tensor) and bounds.dim() > 0 and bounds.numel() == bounds.shape[-1]


def _made_by_outer_model(masks: Any) -> tuple[Array, torch.device] | None:
    """A multimodal model may give its stack a mask for each type of layer."""
    if type(masks) is not dict or {type(each) for each in masks.values()} != {LazyMask}:
        return None
    first = next(iter(masks.values()))
    is_same = all(each.padding is first.padding and each.dense is None for each in masks.values())
    return (first.padding, first.device) if is_same and first.padding is not None else None


def _layer_list(stack: nn.Module) -> str | None:
    """The name of the stack's list of layers, if it has just one."""
    names = [name for name, each in submodules(stack).items() if type(each) is nn.ModuleList]
    return names[0] if len(names) == 1 else None
