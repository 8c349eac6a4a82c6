"""Gives any ascending choice of rows as float32 vectors on the computing device."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotops.pq._io.source import Source
from hotops.pq._io.stream import Stream
from hotops.pq._run import Run

Ids: TypeAlias = NDArray[np.int64]

# torch can't index every dtype, so rows are picked as integers of the same size.
_SAME_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Rows(Protocol):
    def pieces(self, ids: Ids, most_rows: int) -> Iterator[tuple[int, Tensor]]:
        """The vectors of `ids`, in pieces that each come after their place in `ids`."""

    def take(self, ids: Ids) -> Tensor:
        """The vectors of `ids`, which must not be empty."""


class HeldRows:
    """Vectors that are on the device: those of `ids`, or of all rows."""

    def __init__(self, vectors: Tensor, ids: Ids | None = None) -> None:
        self._vectors = vectors
        self._ids = ids

    def pieces(self, ids: Ids, most_rows: int) -> Iterator[tuple[int, Tensor]]:
        for start in range(0, len(ids), most_rows):
            yield start, self.take(ids[start : start + most_rows])

    def take(self, ids: Ids) -> Tensor:
        return _picked(self._vectors, ids if self._ids is None else self._ids.searchsorted(ids))


class StreamedRows:
    """Each call is a pass over the source. Only the chosen rows are copied and converted."""

    def __init__(self, source: Source, run: Run, convert: Callable[[Tensor], Tensor]) -> None:
        self._source = source
        self._run = replace(run, verbose=False)
        self._convert = convert

    def pieces(self, ids: Ids, most_rows: int) -> Iterator[tuple[int, Tensor]]:
        if len(ids) == 0:
            return
        chosen = Source(self._source.name, self._chosen(ids), rereads=False)
        chosen.count = len(ids)
        run = replace(self._run, batch_size=min(most_rows, self._run.batch_size or most_rows))
        stream = Stream(chosen, run, row_work=chosen.width, row_scratch=0, convert=self._convert)
        yield from stream.chunks("Reading")

    def take(self, ids: Ids) -> Tensor:
        return gathered(self, ids, len(ids), self._run.device)

    def _chosen(self, ids: Ids) -> Iterator[Tensor]:
        slice_rows = max(1, self._run.chunk_budget // (16 * self._source.width))
        for first_row, rows in self._source.slices(slice_rows):
            start, stop = ids.searchsorted([first_row, first_row + len(rows)])
            if start < stop:
                yield _picked(rows, ids[start:stop] - first_row)


def gathered(rows: Rows, ids: Ids, most_rows: int, device: torch.device) -> Tensor:
    """The vectors of `ids`, which must not be empty, on any device."""
    for start, piece in rows.pieces(ids, most_rows):
        if start == 0:
            vectors = piece.new_empty((len(ids), piece.shape[1]), device=device)
        vectors[start : start + len(piece)] = piece
    return vectors


def random_places(count: int, size: int, seed: int, draw: int) -> Ids:
    """Up to `size` different numbers below `count`, in random order."""
    keys = torch.ops.hotops._pq_row_keys(torch.empty(0, device="cpu"), 0, count, seed, draw)
    places: Ids = keys.topk(min(size, count), largest=False).indices.numpy()
    return places


def _picked(table: Tensor, places: Ids) -> Tensor:
    if places[-1] - places[0] == len(places) - 1:
        return table[places[0] : places[-1] + 1]
    bits = table.resolve_neg().view(_SAME_SIZE[table.itemsize])
    return bits.index_select(0, torch.from_numpy(places).to(table.device)).view(table.dtype)
