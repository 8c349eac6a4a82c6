"""Lays a batch's packed ids out as a model's input, without a Python loop over tokens.

Every row has the same list of slots: padding, special tokens and texts. A table holds the number of
tokens in each slot of each row. Each output is one `np.repeat` of the slots' values by that table.
The table is always on the host, and the outputs may be on a GPU.
"""

from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from hotops.tokenizer._lengths import Padding, Truncation
from hotops.tokenizer._post_processor import Offsets, Slot, SpecialSlot, TextSlot

# A NumPy array or, on a GPU, a tensor.
Array: TypeAlias = Any


class Batch(dict[str, Any]):
    """A dict whose keys are also attributes, as transformers' `BatchEncoding`."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]

    def to(self, device: str | torch.device, *, non_blocking: bool = False) -> "Batch":
        """Moves the tensors to the device, in place."""
        for key, value in self.items():
            if isinstance(value, torch.Tensor):
                self[key] = value.to(device, non_blocking=non_blocking)
        return self


class Rows:
    def __init__(
        self,
        lengths: NDArray[np.int64],
        layout: Sequence[Slot],
        truncation: Truncation | None,
        padding: Padding | None,
        gpu: torch.device | None = None,
    ) -> None:
        """`lengths` has one row, or two for a batch of pairs."""
        special_count = sum(isinstance(slot, SpecialSlot) for slot in layout)
        self._gpu = gpu
        self._lengths = lengths
        self._kept = truncation.kept(lengths, special_count) if truncation else lengths
        cuts_left = truncation is not None and truncation.direction == "left"
        self._begins = lengths - self._kept if cuts_left else np.zeros_like(lengths)

        filler = padding or Padding()
        pad = SpecialSlot(filler.pad_id, filler.pad_token, filler.pad_type_id)
        self._slots: list[Slot] = [pad, *layout, pad]
        self._counts = np.zeros((lengths.shape[1], len(self._slots)), dtype=np.int64)
        for i, slot in enumerate(layout, 1):
            self._counts[:, i] = self._kept[slot.index] if isinstance(slot, TextSlot) else 1
        if padding:
            unpadded = self._counts.sum(axis=1)
            missing = padding.width(int(unpadded.max(initial=0))) - unpadded
            self._counts[:, 0 if padding.direction == "left" else -1] = np.maximum(missing, 0)
        self._widths = self._counts.sum(axis=1)

    def input_ids(self, columns: Sequence[Array]) -> Array:
        ids = self._spread([s.id if isinstance(s, SpecialSlot) else 0 for s in self._slots])
        return self._place_texts(ids, [self._truncated(*each) for each in enumerate(columns)])

    def attention_mask(self) -> Array:
        return self._spread([0, *[1] * (len(self._slots) - 2), 0])

    def token_type_ids(self) -> Array:
        return self._spread([slot.type_id for slot in self._slots])

    def special_tokens_mask(self) -> Array:
        return self._spread([isinstance(slot, SpecialSlot) for slot in self._slots])

    def offset_mapping(self, offsets_of: Callable[[int, int, slice], Offsets]) -> Array:
        """`offsets_of` takes a text's column and row, and the tokens to keep."""
        columns = []
        for column, (begins, counts) in enumerate(zip(self._begins, self._kept, strict=True)):
            parts = map(slice, begins.tolist(), (begins + counts).tolist())
            pairs = chain.from_iterable(offsets_of(column, *each) for each in enumerate(parts))
            columns.append(np.fromiter(chain.from_iterable(pairs), np.int64).reshape(-1, 2))
        zeros = np.zeros((self._widths.sum(), 2), dtype=np.int64)
        return self._place_texts(self._moved(zeros), [self._moved(each) for each in columns])

    def as_batch(self, flat: dict[str, Array], tensors: str | None, *, is_lone: bool) -> Batch:
        """Cuts the outputs into rows. A lone text keeps its batch dimension only in a tensor."""
        if tensors is None:
            lists = {key: self._as_lists(values) for key, values in flat.items()}
            return Batch({key: rows[0] if is_lone else rows for key, rows in lists.items()})
        arrays = {key: self._as_array(values) for key, values in flat.items()}
        if tensors == "np" or self._gpu:
            return Batch(arrays)
        return Batch({key: torch.from_numpy(array) for key, array in arrays.items()})

    def _as_lists(self, flat: NDArray[np.int64]) -> list[list[Any]]:
        rows = [flat[begin:end] for begin, end in pairwise([0, *self._widths.cumsum().tolist()])]
        if flat.ndim == 1:
            return [row.tolist() for row in rows]
        return [list(zip(*row.T.tolist(), strict=True)) for row in rows]

    def _as_array(self, flat: Array) -> Array:
        width = int(self._widths.max(initial=0))
        if (self._widths != width).any():
            raise ValueError(
                f"return_tensors: expected rows of one length, got {self._widths.min()} to {width} "
                "tokens; pass padding=True, and truncation=True with a fixed max_length"
            )
        return flat.reshape(len(self._widths), width, *flat.shape[1:])

    def _spread(self, values: Sequence[int], dtype: type = np.int64) -> Array:
        return self._repeated(np.array(values, dtype=dtype), self._counts)

    def _repeated(self, values: NDArray[Any], counts: NDArray[np.int64]) -> Array:
        """For each row of `counts`, each of the values as often as its column says."""
        tiled, flat = self._moved(np.tile(values, len(counts))), self._moved(counts.ravel())
        if self._gpu is None:
            return np.repeat(tiled, flat)
        return tiled.repeat_interleave(flat, output_size=int(counts.sum()))

    def _moved(self, array: NDArray[Any]) -> Array:
        return array if self._gpu is None else torch.from_numpy(array).to(self._gpu)

    def _truncated(self, column: int, packed: Array) -> Array:
        begins, kept = self._begins[column], self._kept[column]
        if kept.sum() == len(packed):
            return packed
        runs = np.stack([begins, kept, self._lengths[column] - begins - kept], axis=1)
        return packed[self._repeated(np.array([False, True, False]), runs)]

    def _place_texts(self, output: Array, columns: Sequence[Array]) -> Array:
        for slot in self._slots:
            if isinstance(slot, TextSlot):
                places = self._spread([other is slot for other in self._slots], bool)
                output[places] = columns[slot.index]
        return output
