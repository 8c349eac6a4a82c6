"""EngramCache: what Engram layers remember from one decoding step to the next."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hotops._arguments import checked_int

Change = Callable[[Tensor], Tensor]


@dataclass
class LayerState:
    """What one layer computed for the positions so far.

    Values are not kept: they follow from the ids, and a step needs only the last few. So any
    number of positions can be rewound, for a few bytes each.
    """

    gates: Tensor  # [batch, length, branches]
    # The layer's gains and taps, multiplied out once to save each step several launches.
    folded: tuple[Tensor, Tensor | None] | None

    def mapped(self, change: Change) -> "LayerState":
        return LayerState(change(self.gates), self.folded)


@dataclass
class Tokens:
    """The positions so far."""

    input_ids: Tensor  # [batch, length]
    mask: Tensor | None  # bool [batch, length]; None if there is no padding

    @property
    def length(self) -> int:
        return self.input_ids.shape[1]

    def mask_or_ones(self) -> Tensor:
        return torch.ones_like(self.input_ids, dtype=torch.bool) if self.mask is None else self.mask

    def followed_by(self, new: "Tokens") -> "Tokens":
        if new.input_ids.shape[0] != self.input_ids.shape[0]:
            raise ValueError(
                f"expected input_ids to have the cache's {self.input_ids.shape[0]} rows, "
                f"but got {new.input_ids.shape[0]}"
            )
        mask = None
        if self.mask is not None or new.mask is not None:
            mask = torch.cat([self.mask_or_ones(), new.mask_or_ones()], 1)
        return Tokens(torch.cat([self.input_ids, new.input_ids], 1), mask)

    def mapped(self, change: Change) -> "Tokens":
        return Tokens(change(self.input_ids), None if self.mask is None else change(self.mask))


class EngramCache:
    """Lets `Engram` layers take a batch of sequences piece by piece. One serves any number of them.

    Like a key-value cache, it belongs to the layers and the weights that filled it, and every
    layer takes each piece before any takes the next.
    """

    def __init__(self) -> None:
        # By the layer's key, so that a deep copy of the cache does not copy the layers.
        self._entries: dict[str, tuple[Tokens, LayerState]] = {}
        # In a copy of a cache, the keys whose entries a copy of their layer may take over.
        self._copied: set[str] = set()

    @property
    def length(self) -> int:
        """How many positions, padding included, the layers have seen."""
        lengths = [tokens.length for tokens, _ in self._entries.values()]
        return min(lengths) if lengths else 0

    def rewind(self, count: int) -> None:
        """Forgets the last `count` positions, as after a rejected draft.

        It also forgets a piece that only some layers took, so `rewind(0)` undoes a failed step.
        """
        kept = self.length - checked_int("count", count, 0, self.length)
        if kept == 0:
            self._entries, self._copied = {}, set()
        else:
            self._change(lambda rows: rows[:, :kept])

    def reorder(self, indices: Tensor) -> None:
        """Makes row i the former row `indices[i]`. Rows may be repeated or dropped."""
        self._change(lambda rows: rows.index_select(0, indices.to(rows.device)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._entries = dict(state["_entries"])
        self._copied = set(self._entries)

    def _change(self, change: Change) -> None:
        self._entries = {
            key: (tokens.mapped(change), state.mapped(change))
            for key, (tokens, state) in self._entries.items()
        }

    def _read(self, keys: tuple[str, ...], input_ids: Tensor) -> tuple[Tokens, LayerState] | None:
        """A layer's entry, or None if `input_ids` is the first piece.

        `keys` holds the layer's own key, then those of the layers that it was copied from.
        """
        own = keys[0]
        if own not in self._entries:
            source = next((key for key in keys if key in self._entries), None)
            if source is None or source not in self._copied:
                self._check_first_piece(input_ids, source)
                return None
            self._copied.discard(source)
            self._entries[own] = self._entries.pop(source)
        entry = self._entries[own]
        if entry[0].length > self.length:
            raise ValueError(
                f"this Engram layer has seen {entry[0].length} positions, but another in its cache "
                f"only {self.length}. After a failed step, call the cache's rewind(0)"
            )
        return entry

    def _write(self, keys: tuple[str, ...], tokens: Tokens, state: LayerState) -> None:
        self._entries[keys[0]] = tokens, state
        self._copied.discard(keys[0])

    def _check_first_piece(self, input_ids: Tensor, source: str | None) -> None:
        """A layer without an entry may only catch up on the piece that the others just took."""
        fits = not self._entries or (input_ids.shape[1] == self.length and not self._copied)
        if fits and source is not None and not torch.compiler.is_compiling():
            # A copied layer with the same ids is another layer of the model. With other ids, it
            # is trying to continue its source's sequence.
            fits = torch.equal(self._entries[source][0].input_ids.to(input_ids), input_ids)
        if not fits:
            raise ValueError(
                f"the cache holds {self.length} positions that this Engram layer has not seen. "
                "Start with an empty cache, or copy the cache along with the layer"
            )
