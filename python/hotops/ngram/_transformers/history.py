"""History: the positions that a model's Engram layers have seen, and how a call extends them."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hotops.ngram._cache import Change, LayerState, Tokens
from hotops.ngram._engram import Engram
from hotops.ngram._layout import Compacted, Contiguous, Layout, Tree, reach
from hotops.ngram._transformers.masks import as_tensor, previous_tokens, read_predecessors, widest


@dataclass
class History:
    """A call makes a new one and leaves the old one as it is, so a failed call changes nothing."""

    tokens: Tokens
    # Each position's predecessor, up to the end of the last call that had a 4-D mask. Any later
    # position follows the token before it.
    parents: Tensor | None = None
    # By the decoder layer's number and by how often the call had run it, as some models loop.
    layers: dict[tuple[int, int], LayerState] = field(default_factory=dict)

    def mapped(self, change: Change) -> "History":
        parents = None if self.parents is None else change(self.parents)
        layers = {key: state.mapped(change) for key, state in self.layers.items()}
        return History(self.tokens.mapped(change), parents, layers)

    def has_branches(self) -> bool:
        """Whether any token's parent is not the latest token before it."""
        if self.parents is None:
            return False
        previous = previous_tokens(self.tokens.mask_or_ones())
        parents = self.all_parents()
        return bool(((parents != previous) & (parents >= 0)).any())

    def all_parents(self) -> Tensor:
        if self.parents is not None and self.parents.shape == self.tokens.input_ids.shape:
            return self.parents
        parents = previous_tokens(self.tokens.mask_or_ones())
        if self.parents is None:
            return parents
        return torch.cat([self.parents, parents[:, self.parents.shape[1] :]], 1)


class Window:
    """How far back a model's Engram layers look, which is the same for all of them."""

    def __init__(self, engram: Engram) -> None:
        self.order = engram.dilation
        self.taps = max(engram.conv_kernel, 1)
        self.pad_id = engram.embedding.hasher.pad_id


def extend(
    past: History | None, input_ids: Tensor, attention_mask: Any, window: Window
) -> tuple[History, Layout]:
    """The history with a call's positions added but no layers yet, and the layout for that call."""
    mask = _checked_mask(widest(attention_mask), input_ids)
    if mask is not None and mask.dim() == 4:
        return _extend_as_tree(past, input_ids, mask, window)
    start, length = 0 if past is None else past.tokens.length, input_ids.shape[1]
    # The mask normally covers all positions. A sliding or recurrent layer's has only the latest.
    covered = 0 if mask is None else min(start, mask.shape[1] - length)
    if mask is not None:
        mask = mask[:, : covered + length].bool().expand(len(input_ids), -1)
    tokens = Tokens(input_ids, None if mask is None else mask[:, covered:])
    if past is not None:
        tokens = past.tokens.followed_by(tokens)
    history = History(tokens, None if past is None else past.parents)
    if tokens.mask is None:
        return history, Contiguous(tokens.input_ids, None, start, window.order, window.taps)
    if mask is None:
        mask = tokens.mask
    elif covered < start:
        mask = torch.cat([tokens.mask[:, : start - covered], mask], 1)
    return history, Compacted(tokens.input_ids, mask, start, window.order, window.taps)


def _extend_as_tree(
    past: History | None, input_ids: Tensor, mask: Tensor, window: Window
) -> tuple[History, Layout]:
    if past is None:
        empty = input_ids[:, :0]
        past = History(Tokens(empty, None), empty.long())
    parents, chains = read_predecessors(
        mask,
        input_ids.shape[1],
        past.all_parents(),
        past.tokens.mask_or_ones(),
        reach(window.order, window.taps),
    )
    tokens = past.tokens.followed_by(Tokens(input_ids, chains[:, :, 0] >= 0))
    return History(tokens, parents), Tree(tokens.input_ids, chains, window.order, window.pad_id)


def _checked_mask(attention_mask: Any, input_ids: Tensor) -> Tensor | None:
    """The call's mask as a 2-D or 4-D tensor."""
    if attention_mask is None:
        return None
    mask = as_tensor(attention_mask).to(input_ids.device)
    if mask.dim() not in (2, 4) or mask.shape[-1] < input_ids.shape[1]:
        raise ValueError(
            "this model's Engram layers need a 2-D or 4-D attention_mask that covers all "
            f"{input_ids.shape[1]} positions, but got one of shape {list(mask.shape)}"
        )
    return mask
