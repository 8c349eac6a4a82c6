"""Gives a peer the attention that transformers runs when flash-attn is installed.

It uses torch's copy of that kernel. As in transformers, padding is dropped inside attention only.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from training.batches import Batch


def use_varlen_attention(model: nn.Module, batch: Batch, lengths: Sequence[int]) -> None:
    """The model can then run only this batch, whose offsets are computed here, once."""
    from transformers import AttentionInterface

    device, longest = batch["input_ids"].device, max(lengths)
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    mask = batch.get("attention_mask")
    real = None if mask is None else mask.flatten().nonzero()[:, 0]

    def attention(
        _module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        _mask: None,
        *,
        scaling: float,
        sliding_window: int | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        rows, _heads, length, _size = query.shape
        inputs = [x.transpose(1, 2).flatten(0, 1) for x in (query, key, value)]
        if real is not None:
            inputs = [x.index_select(0, real) for x in inputs]
        window = {}
        if sliding_window is not None:
            window = {"window_size_left": sliding_window - 1, "window_size_right": 0}
        # torch.nn.attention.varlen calls this too, but its arguments differ between versions.
        output, *_unused = torch.ops.aten._flash_attention_forward(
            *inputs,
            offsets,
            offsets,
            longest,
            longest,
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
            scale=scaling,
            **window,
        )
        if real is not None:
            output = output.new_zeros(rows * length, *output.shape[1:]).index_copy_(0, real, output)
        return output.unflatten(0, (rows, length)), None

    # transformers builds no mask for an implementation that it doesn't know.
    AttentionInterface.register("varlen", attention)
    model.set_attn_implementation("varlen")
