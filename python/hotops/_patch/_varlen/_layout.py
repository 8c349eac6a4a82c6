"""Which tokens form a sequence, worked out on the host from a batch's mask or positions."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hotops._patch._transfers import Array, rounded_count, upload

_FILLER_LENGTH = 128  # Attention among fillers is wasted, so they form short sequences.


@dataclass(eq=False)
class Tokens:
    """What the host knows of a layout. Tokens are counted through all rows.

    The first `real` tokens are the batch's own. Padding that has to be computed follows: up to
    `bounds[-1]` what has no real token before it, then the *strays*, which see the real tokens
    before them in their row and are seen by none.
    """

    bounds: Array  # Where each sequence starts, and where the last one ends.
    places: Array  # Each token's index in the padded batch.
    real: int
    row_length: int  # That of the padded batch.
    has_holes: bool = False  # Whether there is padding inside a sequence.

    @staticmethod
    def unpadded(bounds: Array, row_length: int) -> "Tokens":
        return Tokens(bounds, np.arange(bounds[-1]), int(bounds[-1]), row_length)

    def key_ranges(self, window: int | None) -> Array:
        """For each token, the first key that it sees and the one after its last."""
        end, real = self.bounds[-1], self.places[: self.real]
        strays = self.places[end:]
        row_starts = real.searchsorted(strays - strays % self.row_length)
        first = np.concatenate([self.bounds[:-1].repeat(np.diff(self.bounds)), row_starts])
        last = np.concatenate([np.arange(1, end + 1), real.searchsorted(strays)])
        if window is not None:  # It counts the padding too.
            nearest = real.searchsorted(self.places - window + 1)
            first = np.maximum(first, nearest)
        return np.stack([first, last])


@dataclass(eq=False)
class Layout:
    """The sequences in hidden states of shape [rows, length, features]."""

    rows: int
    length: int
    bounds: Tensor | None  # int32, as `Tokens.bounds`. None if each row is one sequence.
    longest: int
    # Without `bounds`, those of any one row. None where nothing may be sent to the device.
    tokens: Tokens | None
    blind: Tensor | None = None  # [tokens, 1, 1]: those whose attention must give zeros.


def whole_rows(rows: int, length: int, on_host: bool) -> Layout:
    tokens = Tokens.unpadded(np.array([0, length]), length) if on_host else None
    return Layout(rows, length, None, length, tokens)


def packed_rows(positions: Array, rows: int, device: torch.device) -> Layout:
    """As in transformers, a sequence starts wherever a position is not the last one plus 1."""
    length = positions.shape[1]
    starts = np.ones((rows, length), bool)
    starts[:, 1:] = np.diff(positions) != 1
    bounds = np.append(np.flatnonzero(starts), starts.size)
    if len(bounds) == rows + 1:
        return whole_rows(rows, length, on_host=True)
    on_device = upload(bounds.astype(np.int32), device)
    longest = int(np.diff(bounds).max())
    return Layout(rows, length, on_device, longest, Tokens.unpadded(bounds, length))


def bounded_rows(cu_seq_lens: Tensor, rows: int, length: int) -> tuple[Layout, Tensor]:
    """The layout and each token's position in its sequence, without a read from the device."""
    places = torch.arange(rows * length + 1, dtype=torch.int32, device=cu_seq_lens.device)
    given = cu_seq_lens.to(torch.int32).clamp(0, rows * length)
    bounds = torch.cat([given, places[::length]]).sort().values
    starts = bounds[torch.searchsorted(bounds, places[:-1], right=True) - 1]
    return Layout(rows, length, bounds, length, None), (places[:-1] - starts).view(rows, length)


def without_padding(mask: Array, scored: Array, device: torch.device) -> tuple[Layout, Tensor]:
    """One row of the real and the scored tokens, and their indices in the flattened batch."""
    seen = mask.cumsum(1)
    real, lengths = np.flatnonzero(mask), seen[:, -1]
    padding = scored & ~mask
    blind, strays = np.flatnonzero(padding & (seen == 0)), np.flatnonzero(padding & (seen > 0))
    count = len(real) + len(blind) + len(strays)
    fillers = np.flatnonzero(~(mask | scored))[: rounded_count(count) - count]
    places = np.concatenate([real, blind, fillers, strays])

    end = len(places) - len(strays)
    extra = np.arange(len(real), end, _FILLER_LENGTH)
    bounds = np.unique(np.concatenate([[0], lengths.cumsum(), extra, [end]]))
    runs = mask[:, 0].sum() + (mask[:, 1:] & ~mask[:, :-1]).sum()
    tokens = Tokens(bounds, places, len(real), mask.shape[1], runs > np.count_nonzero(lengths))
    on_device = upload(bounds.astype(np.int32), device)
    layout = Layout(1, len(places), on_device, int(np.diff(bounds).max()), tokens)
    if len(blind) > 0:
        layout.blind = upload((np.arange(len(places)) >= len(real))[:, None, None], device)
    return layout, upload(places, device)
