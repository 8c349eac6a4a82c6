"""The first passes over a source: they count and check its rows, and hold them if they fit."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotops.pq._dedup.euclidean import narrowing_for
from hotops.pq._dedup.rows import HeldRows, Rows, StreamedRows
from hotops.pq._dedup.tiles import Tiles
from hotops.pq._io.source import Source, UnusableRowError
from hotops.pq._io.stream import Stream


class Scan(NamedTuple):
    rows: Rows
    has_no_direction: NDArray[np.bool_]  # under the cosine, the rows that are all zero
    scale: float  # the vectors' distances over the rows' own


def scan(source: Source, metric: str, thresholds: Iterable[float], tiles: Tiles) -> Scan:
    stream = Stream(source, tiles.run, row_work=source.width, row_scratch=0, convert=lambda x: x)
    if metric == "cosine":
        return _scan_directions(stream, tiles)
    narrowing = narrowing_for(stream.chunks("Reading"))
    if narrowing is not None and (finest := min(filter(None, thresholds), default=0)):
        narrowing.check(stream, finest)
    rows = _rows(source, narrowing or Tensor.float, tiles)
    return Scan(rows, np.zeros(source.count or 0, bool), narrowing.scale if narrowing else 1)


def _scan_directions(stream: Stream, tiles: Tiles) -> Scan:
    source, normalize = stream.source, torch.ops.hotops._pq_normalize
    held = None
    if source.count is not None and source.count <= tiles.held_rows:
        held = torch.empty(
            (source.count, source.width), dtype=torch.float32, device=tiles.run.device
        )
    zero_rows = []
    for first_row, rows in stream.chunks("Reading"):
        vectors = normalize(rows)
        if held is not None:
            held[first_row : first_row + len(rows)] = vectors
        if len(failed := vectors.sum(1).isnan().nonzero()[:, 0]) > 0:
            if len(bad := failed[rows.bool().any(1)[failed]]) > 0:
                raise UnusableRowError(first_row + int(bad[0]), "NaN or infinity")
            zero_rows.append(first_row + failed.cpu().numpy())
    is_zero = np.zeros(source.count or 0, bool)
    for ids in zero_rows:
        is_zero[ids] = True
    return Scan(_rows(source, normalize, tiles) if held is None else HeldRows(held), is_zero, 1)


def _rows(source: Source, convert: Callable[[Tensor], Tensor], tiles: Tiles) -> Rows:
    rows, count = StreamedRows(source, tiles.run, convert), source.count or 0
    return HeldRows(rows.take(np.arange(count))) if 0 < count <= tiles.held_rows else rows
