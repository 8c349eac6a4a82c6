"""Attention on sequences through plain SDPA, a block of queries at a time.

It serves what flash attention can't: the CPU, float32, older GPUs, wide heads and stray padding.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.backends import cuda

from hotops._patch._transfers import upload
from hotops._patch._varlen._layout import Tokens

# Queries that share a mask. A GPU needs large blocks, as each costs several launches.
_BLOCK = {"cpu": 128, "cuda": 512}
_ALIGNMENT = 16  # SDPA copies a mask whose rows start elsewhere.


class _Block(NamedTuple):
    number: int
    keys: list[tuple[int, slice]]  # The blocks that hold its keys, and which of their tokens.
    mask: Tensor | None  # None for one whole causal sequence.


def visible_keys(ranges: Tensor, start: int, end: int) -> Tensor:
    """A row for each of the key ranges, with a column for each key from `start` to `end`."""
    keys = torch.arange(start, end, device=ranges.device)
    return (keys >= ranges[0, :, None]) & (keys < ranges[1, :, None])


class Blocks:
    """A plan for the queries from `start` on. Every layer uses it, and shares its masks."""

    def __init__(self, tokens: Tokens, window: int | None, start: int, like: Tensor) -> None:
        ranges, size = tokens.key_ranges(window), _BLOCK[like.device.type]
        first, last = ranges
        shortest = size if like.is_cuda else 1
        sequences = pairwise(tokens.bounds.tolist())
        whole = {(a, b) for a, b in sequences if b - a >= shortest and first[b - 1] == a}
        cuts = {0, start, len(first), *(edge for each in whole for edge in each)}
        for a, b in set(pairwise(sorted(cuts))) - whole:
            cuts.update(range(a, b, size))
        edges = sorted(cuts)
        self._sizes = np.diff(edges).tolist()
        self._blocks = []
        on_device = upload(ranges, like.device)
        for index, (a, b) in enumerate(pairwise(edges)):
            if a < start:
                continue
            if (a, b) in whole:
                self._blocks.append(_Block(index, [(index, slice(None))], None))
                continue
            high = int(last[a:b].max())
            low = min(int(first[a:b].min()), high - 1)
            held = range(np.searchsorted(edges, low, "right") - 1, np.searchsorted(edges, high))
            keys = [(at, slice(max(low - edges[at], 0), high - edges[at])) for at in held]
            visible = visible_keys(on_device[:, a:b], low, high + (low - high) % _ALIGNMENT)
            mask = like.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
            self._blocks.append(_Block(index, keys, mask[:, : high - low]))

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float | None
    ) -> Tensor:
        """The operands and the result are [tokens, heads, head size]."""
        groups = query.shape[1] // key.shape[1]
        if groups > 1:  # Few of SDPA's kernels take grouped heads.
            key, value = (
                x[:, :, None].expand(-1, -1, groups, -1).flatten(1, 2) for x in (key, value)
            )
        # A slice's gradient is as large as the whole tensor, so split first.
        queries, keys, values = (torch.split(x, self._sizes) for x in (query, key, value))
        outputs = []
        with _without_cudnn():
            for index, spans, mask in self._blocks:
                operands = queries[index], _joined(keys, spans), _joined(values, spans)
                q, k, v = (x.transpose(0, 1)[None] for x in operands)
                output = nn.functional.scaled_dot_product_attention(
                    q, k, v, mask, dropout, is_causal=mask is None, scale=scale
                )
                outputs.append(output.squeeze(0).transpose(0, 1))
        return torch.cat(outputs)


def _joined(blocks: tuple[Tensor, ...], spans: list[tuple[int, slice]]) -> Tensor:
    parts = [blocks[index][span] for index, span in spans]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN would build a plan for each new shape, which takes longer than a training step."""
    was_enabled = cuda.cudnn_sdp_enabled()  # type: ignore[no-untyped-call]
    has_other = cuda.mem_efficient_sdp_enabled() or cuda.math_sdp_enabled()  # type: ignore[no-untyped-call]
    cuda.enable_cudnn_sdp(was_enabled and not has_other)
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(was_enabled)
