"""Layouts: how tokens are lined up so that each one directly follows its predecessors.

The hash and the convolution both look a fixed number of places back in a sequence. A layout makes
such sequences from a batch whose padding or branches would otherwise get in between.

Shapes: a call brings `new` positions, which makes `total` with those in the cache. A layout turns
them into `sequences` of `width` slots.
"""

import copy
from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional


class Layout(ABC):
    # The arguments of the table lookup, which yields one result for each slot.
    input_ids: Tensor
    mask: Tensor | None
    history: Tensor | None = None
    # Which of the new positions are tokens, [batch, new].
    new_mask: Tensor | None
    # How many slots lie between two taps of the convolution.
    dilation: int

    @abstractmethod
    def to_slots(self, values: Tensor) -> Tensor:
        """From [batch, total, n] to [sequences, width, n]."""

    @abstractmethod
    def to_new_positions(self, values: Tensor) -> Tensor:
        """From [sequences, width, ...] to [batch, new, ...]."""

    def as_sequences(self, rows: Tensor) -> Tensor:
        """The lookup's result as [sequences, width, n]."""
        return rows

    def document_bounds(self, documents: Tensor) -> Tensor:
        """cu_seqlens over the slots, with a bound wherever `documents`, [batch, total], changes."""
        documents = self.to_slots(documents.unsqueeze(2)).squeeze(2)
        starts = functional.pad(documents[:, 1:] != documents[:, :-1], (1, 0), value=True)
        # Empty documents fill cu_seqlens up to a fixed size, so that nothing waits for the GPU.
        numbers = torch.arange(1, starts.numel() + 2, device=starts.device)
        return torch.searchsorted(starts.flatten().cumsum(0), numbers)

    def to(self, device: torch.device) -> "Layout":
        if self.input_ids.device == device:
            return self
        layout = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                setattr(layout, name, value.to(device))
        return layout


def reach(order: int, taps: int) -> int:
    """How many predecessors affect a token: the oldest tap, and that tap's own n-gram."""
    return taps * order - 1


class Contiguous(Layout):
    """Each row as it is, from the oldest position that a new one reaches.

    A masked position reads as pad, and ends the n-grams that would reach across it.
    """

    def __init__(
        self, input_ids: Tensor, mask: Tensor | None, past: int, order: int, taps: int
    ) -> None:
        self._start = max(past - reach(order, taps), 0)
        self._first_new = past - self._start
        self.input_ids = self.to_slots(input_ids)
        self.mask = None if mask is None else self.to_slots(mask)
        self.new_mask = None if self.mask is None else self.to_new_positions(self.mask)
        self.dilation = order

    def to_slots(self, values: Tensor) -> Tensor:
        return values[:, self._start :] if self._start else values

    def to_new_positions(self, values: Tensor) -> Tensor:
        return values[:, self._first_new :] if self._first_new else values


class Compacted(Layout):
    """Each row with its padding moved to the front, so that n-grams skip over it."""

    mask: Tensor
    new_mask: Tensor

    def __init__(self, input_ids: Tensor, mask: Tensor, past: int, order: int, taps: int) -> None:
        start = max(past - reach(order, taps), 0)
        positions = mask.to(torch.uint8).argsort(dim=1, stable=True)
        slots = positions.argsort(dim=1)[:, past:]
        self._resumes = past > 0
        self._positions = positions[:, start:]
        # Only padding can sort to before the first slot.
        self._slots = (slots - start).clamp(min=0) if start else slots
        self.input_ids = input_ids.gather(1, self._positions)
        self.mask = mask.gather(1, self._positions)
        self.new_mask = mask[:, past:]
        self.dilation = order

    def to_slots(self, values: Tensor) -> Tensor:
        values = _gather(values, self._positions)
        # This call's mask may hide a position that was a token when it was cached.
        return _zero_unless(self.mask, values) if self._resumes else values

    def to_new_positions(self, values: Tensor) -> Tensor:
        values = _gather(values, self._slots)
        return _zero_unless(self.new_mask, values) if self._resumes else values


class Tree(Layout):
    """One short sequence for each new token: the positions that its taps read, ending in itself.

    It takes any predecessors, at the price of one lookup for each tap.

    Args:
        input_ids: [batch, total].
        chains: [batch, new, taps * order], each new position and then its predecessors, newest
            first. -1 where there are no more, and throughout for padding.
    """

    new_mask: Tensor

    def __init__(self, input_ids: Tensor, chains: Tensor, order: int, pad_id: int) -> None:
        self.new_mask = chains[:, :, 0] >= 0
        ngrams = torch.unflatten(chains.flip(2), 2, (-1, order))  # [batch, new, taps, order]
        exists, positions = ngrams >= 0, ngrams.clamp(min=0)
        ids = input_ids.gather(1, positions.flatten(1)).view_as(positions)
        ids = torch.where(exists, ids, pad_id).flatten(0, 2)
        self._positions, self._exists = positions[..., -1], exists[..., -1]
        self.input_ids, self.history = ids[:, -1:], ids[:, :-1]
        self.mask = self._exists.flatten().unsqueeze(1)
        self.dilation = 1

    def to_slots(self, values: Tensor) -> Tensor:
        # Positions repeat here. The backward pass of indexing sums them in a fixed order, and
        # that of gather does not.
        rows = torch.arange(len(values), device=values.device).view(-1, 1, 1)
        return _zero_unless(self._exists, values[rows, self._positions]).flatten(0, 1)

    def to_new_positions(self, values: Tensor) -> Tensor:
        return torch.unflatten(values[:, -1], 0, self.new_mask.shape)

    def as_sequences(self, rows: Tensor) -> Tensor:
        return rows.view(-1, self._positions.shape[2], rows.shape[2])


def _gather(values: Tensor, index: Tensor) -> Tensor:
    """values[i, index[i, j]], for values with any further dims."""
    further = values.shape[2:]
    return values.gather(1, index.view(*index.shape, *[1] * len(further)).expand(-1, -1, *further))


def _zero_unless(mask: Tensor, values: Tensor) -> Tensor:
    return torch.where(mask.view(*mask.shape, *[1] * (values.dim() - mask.dim())), values, 0)
