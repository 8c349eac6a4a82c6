"""EngramCache: what Engram layers remember from one decoding step to the next."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hotops._arguments import checked_int


@dataclass
class Past:
    """One layer's positions so far.

    Values are not kept: they follow from the ids, and a step needs only the last few. So any
    number of positions can be rewound, for a few bytes each.
    """

    input_ids: Tensor  # [batch, length]
    mask: Tensor | None  # bool [batch, length]
    gates: Tensor  # [batch, length, branches]
    # The layer's folded gains and taps, which would cost each step several launches.
    folded: tuple[Tensor, Tensor | None] | None = None

    def followed_by(self, input_ids: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The ids and the mask of all positions, old and new."""
        if input_ids.shape[0] != self.input_ids.shape[0]:
            raise ValueError(
                f"expected input_ids to have the cache's {self.input_ids.shape[0]} rows, "
                f"but got {input_ids.shape[0]}"
            )
        if mask is not None or self.mask is not None:
            mask = torch.cat([_or_ones(self.mask, self.input_ids), _or_ones(mask, input_ids)], 1)
        return torch.cat([self.input_ids, input_ids], 1), mask

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Past":
        mask = None if self.mask is None else change(self.mask)
        return Past(change(self.input_ids), mask, change(self.gates), self.folded)


class EngramCache:
    """Lets `Engram` layers take a batch of sequences piece by piece. One serves any number of them.

    Like a key-value cache, it belongs to the layers and the weights that filled it.
    """

    def __init__(self) -> None:
        # By id, so that a deep copy of the cache does not copy the layers.
        self._pasts: dict[int, Past] = {}

    @property
    def length(self) -> int:
        """How many positions, padding included, the layers have seen."""
        return min((past.input_ids.shape[1] for past in self._pasts.values()), default=0)

    def rewind(self, count: int) -> None:
        """Forgets the last `count` positions, as after a rejected draft."""
        kept = self.length - checked_int("count", count, 0, self.length)
        if kept == 0:
            self._pasts = {}
        else:
            self._change(lambda rows: rows[:, :kept])

    def reorder(self, indices: Tensor) -> None:
        """Makes row i the former row `indices[i]`. Rows may be repeated or dropped."""
        self._change(lambda rows: rows.index_select(0, indices.to(rows.device)))

    def _change(self, change: Callable[[Tensor], Tensor]) -> None:
        self._pasts = {layer: past.mapped(change) for layer, past in self._pasts.items()}


def _or_ones(mask: Tensor | None, input_ids: Tensor) -> Tensor:
    return torch.ones_like(input_ids, dtype=torch.bool) if mask is None else mask
