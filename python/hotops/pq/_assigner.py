"""Passes that find the nearest centre of each of a stream's rows."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.pq._io.source import UnusableRowError
from hotops.pq._vector_space import VectorStream

# Besides its values, a held row has the index's figures and its last label.
_HELD_BYTES_FOR_A_ROW = 40


class Assigned(NamedTuple):
    """One chunk, in the space's units."""

    first_row: int
    vectors: Tensor
    labels: Tensor
    distances: Tensor


def nearest_centers(stream: VectorStream, centers: Tensor, description: str) -> Iterator[Assigned]:
    index = _new_index(stream, centers)
    return _checked(stream, description, index, lambda _, vectors: index.prepare(vectors))


class Assigner:
    """For a stream that has been read once. If the budget allows, it `holds_rows` on the device in
    the form that the index searches, so that only its first pass converts them."""

    def __init__(self, stream: VectorStream) -> None:
        self._stream = stream
        source = stream.source
        # The index's 16-bit copy, and the float32 vectors unless they are there already.
        value_bytes = 2 if stream.yields_stored_float32 else 6
        row_bytes = value_bytes * stream.width + _HELD_BYTES_FOR_A_ROW
        # Any other source may reuse a chunk's memory for the next one.
        chunks_last = stream.uploads or source.is_one_table
        self.holds_rows = chunks_last and (source.count or 0) * row_bytes <= stream.spare_bytes
        self._index: Any = None
        self._expected: Tensor | None = None  # the centres that `expect` gave the index
        self._vectors: dict[int, Tensor] = {}
        self._prepared: dict[int, Any] = {}

    def expect(self, centers: Tensor) -> None:
        """Starts on the index for the next pass. `centers` must not change before it."""
        if self._index is not None and centers is not self._expected:
            self._index, self._expected = self._index.with_vectors(centers), centers

    def __call__(self, centers: Tensor, description: str) -> Iterator[Assigned]:
        if not self.holds_rows:
            yield from nearest_centers(self._stream, centers, description)
        elif self._index is None:
            index = _new_index(self._stream, centers)

            def hold(first_row: int, vectors: Tensor) -> Any:
                self._vectors[first_row] = vectors
                self._prepared[first_row] = index.prepare(vectors)
                return self._prepared[first_row]

            yield from _checked(self._stream, description, index, hold)
            self._index = index
        else:
            self.expect(centers)
            for first_row, vectors in self._stream.paced(self._vectors.items(), description):
                yield Assigned(first_row, vectors, *self._index.assign(self._prepared[first_row]))


def _new_index(stream: VectorStream, centers: Tensor) -> Any:
    return torch.classes.hotops._FlatIndex(centers, "auto", stream.run.index_budget)


def _checked(
    stream: VectorStream, description: str, index: Any, prepare: Callable[[int, Tensor], Any]
) -> Iterator[Assigned]:
    """A chunk is checked only after the next is read, so that the GPU works during the reading."""
    unchecked = None
    for first_row, rows in stream.chunks(description):
        if unchecked is not None:
            refuse_infinite(stream, *unchecked)
        vectors = rows.to(torch.float32).contiguous()
        labels, distances = index.assign(prepare(first_row, vectors))
        unchecked = first_row, distances
        yield Assigned(first_row, vectors, labels, distances)
    if unchecked is not None:
        refuse_infinite(stream, *unchecked)


def refuse_infinite(stream: VectorStream, first_row: int, distances: Tensor) -> None:
    if not math.isfinite(distances.amax()):
        raise UnusableRowError(
            first_row + int((~distances.isfinite()).nonzero()[0, 0]),
            "NaN, infinity or a value whose squared distance to the centres overflows",
            stream.source.name,
        )
