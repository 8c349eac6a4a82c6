"""Shares out the memory budget, and compares two sets of rows in tiles that fit it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from hotops.pq._dedup.rows import Ids, Rows
from hotops.pq._run import Run

# Larger steps would be no faster, so the rest of a large budget holds rows.
_MOST_WORKING_BYTES = 8 << 30
# If all of a tile's pairs are near, each one is listed, masked and filtered.
_TILE_BYTES_FOR_A_PAIR = 64
# A vector, the index's copy of it, and the temporaries for a 16-bit copy.
_TILE_BYTES_FOR_A_VALUE = 24
# A listed pair takes 24 bytes, and is copied while the list is sorted.
_BYTES_FOR_A_LISTED_PAIR = 64
# A held row's number, with the copies that sorting makes.
_BYTES_FOR_A_VISIT = 48
# The matmul needs this many queries at once to run at full speed.
_FEW_QUERIES = 256


class Matches(NamedTuple):
    """Near pairs, each as a place among the indexed rows and a place among the queries."""

    indexed: Ids
    queries: Ids
    distances: NDArray[np.float32]


class Tiles:
    """`run` has the working memory. A quarter each is for a stream's chunks, the index's scratch,
    a tile's vectors and a tile's pairs."""

    def __init__(self, run: Run, width: int) -> None:
        self.run = replace(run, budget=min(run.budget // 2, _MOST_WORKING_BYTES))
        spare = run.budget - self.run.budget
        self.listed_pairs = spare // 8 // _BYTES_FOR_A_LISTED_PAIR
        self.held_rows = (spare - spare // 8) // (4 * width + _BYTES_FOR_A_VISIT)
        self._pairs = max(1, self.run.budget // 4 // _TILE_BYTES_FOR_A_PAIR)
        self._side = self.run.budget // 8 // (_TILE_BYTES_FOR_A_VALUE * width)
        if self._side == 0:
            raise ValueError(f"a memory_budget of {run.budget} bytes is too small for one row")
        self.indexed_rows = min(
            self._side, max(math.isqrt(self._pairs), self._pairs // _FEW_QUERIES)
        )

    def query_rows(self, results: int = 1) -> int:
        """How many queries to take at once, if each can have that many results."""
        return max(1, min(self._pairs // results, self._side, self.run.batch_size or self._side))

    def progress(self, description: str, total: int) -> "tqdm[Any]":
        return tqdm(
            desc=description,
            total=total,
            unit=" rows",
            unit_scale=True,
            leave=False,
            disable=not self.run.verbose,
        )

    def index(self, vectors: Tensor) -> Any:
        return torch.classes.hotops._FlatIndex(
            vectors.to(self.run.device), "auto", self.run.index_budget
        )

    def nearest(self, index: Any, vectors: Tensor, count: int) -> NDArray[np.int32]:
        """The labels [vectors, count], for vectors on any device."""
        parts = torch.split(vectors, self.query_rows(count))
        labels = [index.nearest(part.to(self.run.device), count)[0].cpu() for part in parts]
        return torch.cat(labels).numpy()

    def matches(self, rows: Rows, indexed: Ids, queries: Ids, radius: float) -> Iterator[Matches]:
        if len(queries) == 0:
            return
        for first in range(0, len(indexed), self.indexed_rows):
            part = indexed[first : first + self.indexed_rows]
            index = self.index(rows.take(part))
            for start, piece in rows.pieces(queries, self.query_rows(len(part))):
                found = within(index, piece, radius)
                yield Matches(found.indexed + first, found.queries + start, found.distances)


def within(index: Any, queries: Tensor, radius: float) -> Matches:
    """Sorted by query."""
    places, indexed, distances = (part.cpu().numpy() for part in index.within(queries, radius))
    return Matches(indexed, places, distances)
