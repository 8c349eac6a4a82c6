"""Tensors past 2^31 elements that repeat a small block, so that all of a result can be checked."""

import torch


def repeats_past(limit, block):
    """How many copies of `block` it takes for a whole one to lie past `limit` elements."""
    return limit // block.numel() + 2


def repeated(block, repeats, device):
    """Give the block a length that is no power of two, or a wrapped index would read the same."""
    return block.to(device).expand(repeats, *block.shape).contiguous().flatten(0, 1)


def assert_repeats(result, block, repeats):
    block = torch.as_tensor(block, device=result.device)
    assert result.dtype == block.dtype
    for part in result.view(repeats, *block.shape).chunk(16):
        assert (part == block).all()
