"""Causal attention within each sequence of a layout, on the fastest kernel that takes it."""

import functools
import operator

import torch
from torch import Tensor, nn
from torch.backends import cuda

from hotops._patch._transfers import upload
from hotops._patch._varlen._blocks import Blocks, visible_keys
from hotops._patch._varlen._layout import Layout
from hotops._private_api import constant_under_compile, flash_attention
from hotops.nn._fast_path import autocast_dtype, is_ordinary

_FLASH_ALIGNMENT = 8  # Of its head sizes.


class Sequences:
    """What one attention mask says. A token sees `window` tokens at most, itself included."""

    def __init__(self, layout: Layout, window: int | None) -> None:
        tokens = layout.tokens
        self.layout = layout
        self.window = window
        self._blocks: dict[object, Blocks] = {}
        # Flash attention's window counts only the tokens that it is given.
        has_holes = tokens is not None and tokens.has_holes
        self._suits_flash = window is None or (window > 0 and not has_holes)
        self._flash_window = None if window is None or layout.longest <= window else window
        self._strays = 0 if tokens is None else len(tokens.places) - int(tokens.bounds[-1])

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float | None
    ) -> Tensor | None:
        """Takes [rows, heads, length, head size], and returns [rows, length, heads, head size].

        None if these operands need a dense mask.
        """
        layout = self.layout
        for x in (query, key, value):
            if not is_ordinary(x) or x.shape[::2] != (layout.rows, layout.length) or x.dim() != 4:
                return None
        if key.shape[1] != value.shape[1] or query.shape[1] % key.shape[1] != 0:
            return None
        if (dtype := autocast_dtype(query)) is not None:
            query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        has_flash = self._suits_flash and _has_flash(query, key, value, dropout)
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        if has_flash and layout.bounds is None:
            return self._flash(q, k, v, dropout, scale)
        if not has_flash and layout.tokens is None:
            return None
        if layout.bounds is None:  # The rows are alike, and so can share each call, as heads do.
            q, k, v = (x.transpose(0, 1).flatten(1, 2) for x in (q, k, v))
            output = self._plan(0, q).attention(q, k, v, dropout, scale)
            return torch.unflatten(output, 1, (layout.rows, -1)).transpose(0, 1).contiguous()

        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        if layout.blind is not None:
            v = v.masked_fill(layout.blind.to(v.device), 0)
        if not has_flash:
            output = self._plan(0, q).attention(q, k, v, dropout, scale)
        elif self._strays == 0:
            output = self._flash(q, k, v, dropout, scale)
        else:
            end = len(q) - self._strays
            output = self._flash(q[:end], k[:end], v[:end], dropout, scale)
            output = torch.cat([output, self._plan(end, q).attention(q, k, v, dropout, scale)])
        return output.view(layout.rows, layout.length, *output.shape[1:])

    def dense_mask(self, device: torch.device) -> Tensor:
        """For a layout of one row."""
        tokens = self.layout.tokens
        assert tokens is not None
        ranges = tokens.key_ranges(self.window)
        ranges[1, tokens.real : tokens.bounds[-1]] = 0
        return visible_keys(upload(ranges, device), 0, self.layout.length)[None, None]

    def _flash(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None
    ) -> Tensor:
        size, value_size = q.shape[-1], v.shape[-1]
        padded = _flash_size(q, v)
        if size != padded or value_size != padded:
            scale = size**-0.5 if scale is None else scale
            q, k, v = (nn.functional.pad(x, (0, padded - x.shape[-1])) for x in (q, k, v))
        # With a length of 1, it would take the batch for a step of decoding.
        bounds, longest = self.layout.bounds, max(self.layout.longest, 2)
        bounds = None if bounds is None else bounds.to(q.device)
        output = flash_attention(q, k, v, bounds, longest, self._flash_window, dropout, scale)
        return output if value_size == padded else output[..., :value_size].contiguous()

    def _plan(self, start: int, like: Tensor) -> Blocks:
        assert self.layout.tokens is not None
        key = start, like.dtype, like.device
        if key not in self._blocks:
            self._blocks[key] = Blocks(self.layout.tokens, self.window, start, like)
        return self._blocks[key]


def _flash_size(query: Tensor, value: Tensor) -> int:
    size = max(query.shape[-1], value.shape[-1])
    return size + -size % _FLASH_ALIGNMENT


def _has_flash(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> bool:
    if not (query.dtype == key.dtype == value.dtype) or query.shape[-1] != key.shape[-1]:
        return False
    if query.stride(-1) != 1 or key.stride(-1) != 1 or value.stride(-1) != 1:
        return False
    size = operator.index(_flash_size(query, value))  # The compiler needs constants.
    return _card_has_flash(query.device, query.dtype, size, 0.5 if dropout > 0 else 0.0)


@constant_under_compile
def _card_has_flash(device: torch.device, dtype: torch.dtype, size: int, dropout: float) -> bool:
    is_enabled = device.type == "cuda" and cuda.flash_sdp_enabled()  # type: ignore[no-untyped-call]
    return is_enabled and _ask_torch(device, dtype, size, dropout)


@functools.cache
def _ask_torch(device: torch.device, dtype: torch.dtype, size: int, dropout: float) -> bool:
    """It knows each card's limits, which are tighter in training."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.empty(1, 1, 2, size, device=device, dtype=dtype, requires_grad=True)
        return cuda.can_use_flash_attention(cuda.SDPAParams(x, x, x, None, dropout, True, False))
