"""Reads each token's predecessors from a 4-D attention mask.

A token's parent is the latest earlier position that it attends to. Following the parents gives its
history, which covers packed documents, padding anywhere, and answers that share a prompt.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hotops._private_api import assert_async

# An additive mask hides a position with any bias this low, as exp(-100) is 0 in a float32 softmax.
_HIDING_BIAS = -100.0
_NO_SINGLE_HISTORY = (
    "this model's Engram layers need attention_mask to give each token a single history. In every "
    "head, a token must attend to the same latest earlier token, and otherwise to what that one "
    "attends to, less what leaves a sliding window"
)


def is_visible(mask: Tensor) -> Tensor:
    """Where a boolean or additive mask lets attention through."""
    return mask > _HIDING_BIAS if mask.is_floating_point() else mask.bool()


def widest(mask: Any) -> Any:
    """Of a dict with a mask for each kind of layer, the one that reaches farthest back."""
    if not isinstance(mask, dict):
        return mask
    for kind in "full_attention", "sliding_attention":
        if kind in mask:
            return mask[kind]
    return next((each for each in mask.values() if each is not None), None)


def as_tensor(mask: Any) -> Tensor:
    """Also evaluates flex attention's BlockMask."""
    if isinstance(mask, Tensor):
        return mask
    from torch.nn.attention.flex_attention import BlockMask, create_mask

    if not isinstance(mask, BlockMask):
        raise TypeError(
            "this model's Engram layers need attention_mask to be a tensor or a BlockMask, "
            f"but got {type(mask).__name__}"
        )
    batch, heads, queries, keys = mask.shape
    return create_mask(mask.mask_mod, batch, heads, queries, keys, device=mask.kv_indices.device)


def sees_previous(mask: Any, length: int) -> Tensor:
    """Whether each position but the first attends to the one before it, [batch, length - 1]."""
    if isinstance(mask, Tensor):
        # A model that is causal by itself may give one row of padding for all queries.
        return is_visible(mask[:, 0].expand(-1, length, -1).diagonal(-1, -2, -1))
    device = mask.kv_indices.device
    rows = torch.arange(mask.shape[0], device=device).unsqueeze(1)
    queries = torch.arange(1, length, device=device).unsqueeze(0)
    visible: Tensor = mask.mask_mod(rows, torch.zeros_like(rows), queries, queries - 1)
    return visible


def previous_tokens(mask: Tensor) -> Tensor:
    """The parents under a 2-D padding mask: each position's latest earlier token, or -1."""
    positions = torch.arange(mask.shape[1], device=mask.device)
    latest = torch.where(mask, positions, -1).cummax(1).values
    return functional.pad(latest[:, :-1], (1, 0), value=-1)


def read_predecessors(
    mask: Tensor, length: int, past_parents: Tensor, past_mask: Tensor, reach: int
) -> tuple[Tensor, Tensor]:
    """Returns the parents of all positions, and the chains of the `length` new ones.

    A chain is a position and then its `reach` predecessors, with -1 where there are none, and
    throughout for padding. Refuses a mask under which those are not what the token attends to.

    Args:
        mask: [batch, heads, length, keys], or what broadcasts to that.
        past_parents, past_mask: [batch, past], of the cached positions.
    """
    batch, past = past_parents.shape
    # A sliding window's mask lacks the oldest positions, and a static cache's has unused keys.
    first = min(past, mask.shape[3] - length)
    offset = past - first
    visible = is_visible(mask[..., : first + length]).expand(batch, -1, length, -1)
    among_new = visible[..., first:]
    # Padding does not attend to itself, or else attends to everything in order to avoid NaNs.
    is_token = among_new.diagonal(0, 2, 3) & (among_new[:, :, -1] | ~visible.all(3))
    earlier = visible.tril(first - 1)
    own_parents = torch.where(is_token, _last_true(earlier, offset), -1)
    parents = torch.cat([past_parents, own_parents[:, 0]], 1)
    positions = torch.arange(past, past + length, device=mask.device)
    chains = _chains(torch.where(is_token[:, 0], positions, -1), parents, reach + 1)

    wrong = (own_parents != own_parents[:, :1]) | (is_token != is_token[:, :1])
    is_any_token = torch.cat([past_mask, is_token[:, 0]], 1)
    has_padding_as_parent = ~is_any_token.gather(1, own_parents[:, 0].clamp(min=0))
    wrong = wrong | (has_padding_as_parent.unsqueeze(1) & (own_parents >= 0))
    if length > 1:
        # A token may attend to a later one only if that one attends back, as within an image.
        wrong = wrong | (is_token & (among_new & ~among_new.mT).triu(1).any(3))
    if reach:
        wrong = wrong | (is_token & _differs_from_chain(earlier, chains, positions, offset))
    _refuse_if(wrong.any())
    return parents, chains


def _last_true(flags: Tensor, offset: int) -> Tensor:
    """The index of the last True along the last dim, plus `offset`; -1 where there is none."""
    found, from_end = flags.flip(-1).max(-1)
    return torch.where(found, flags.shape[-1] - 1 + offset - from_end, -1)


def _chains(starts: Tensor, parents: Tensor, size: int) -> Tensor:
    """Follows `parents` from `starts`, doubling the number of steps in each round."""
    # Shifted by one, so that "none" is index 0, and its own parent.
    chains, jumps = starts.unsqueeze(2) + 1, functional.pad(parents + 1, (1, 0))
    while chains.shape[2] < size:
        if chains.shape[2] > 1:
            jumps = jumps.gather(1, jumps)
        chains = torch.cat([chains, jumps.gather(1, chains.flatten(1)).view_as(chains)], 2)
    return chains[:, :, :size] - 1


def _differs_from_chain(earlier: Tensor, chains: Tensor, positions: Tensor, offset: int) -> Tensor:
    """Whether a token attends to others than its predecessors, as far back as those go."""
    predecessors = chains[:, None, :, 1:].expand(-1, earlier.shape[1], -1, -1)
    own = positions.unsqueeze(1)
    # The token's own column is False in `earlier`, so it stands in for those that the mask lacks.
    columns = torch.where(predecessors >= offset, predecessors, own) - offset
    sees_others = _last_true(earlier.scatter(3, columns, False), offset) > predecessors[..., -1]
    # Only a sliding window may hide a predecessor: then all that are hidden are farther back than
    # all that are seen.
    seen, distances = earlier.gather(3, columns), own - predecessors
    window = torch.where(seen, distances, 0).amax((2, 3), keepdim=True)
    return sees_others | (~seen & (predecessors >= 0) & (distances <= window)).any(3)


def _refuse_if(wrong: Tensor) -> None:
    """Raises. On a GPU in training or in a graph, asserts on the device to avoid a sync."""
    asserts = torch.compiler.is_compiling() or wrong.is_meta
    if not asserts and wrong.is_cuda:
        asserts = torch.is_grad_enabled() or torch.cuda.is_current_stream_capturing()
    if asserts:
        assert_async(~wrong, _NO_SINGLE_HISTORY)
    elif wrong:
        raise ValueError(_NO_SINGLE_HISTORY)
