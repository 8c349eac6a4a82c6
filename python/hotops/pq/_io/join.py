"""Joins consecutive small chunks, since each step has a fixed cost. Large ones pass uncopied."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotops._native import _C


class Joining(NamedTuple):
    small_bytes: int  # the largest chunk that is joined
    joined_bytes: int
    allocate: Callable[[int], Tensor]  # gives that many bytes of host memory


# For a larger chunk, the copy would cost the CPU more than the step that it saves.
HOST_JOINING = Joining(1 << 20, 16 << 20, lambda size: torch.from_numpy(np.empty(size, np.uint8)))


class Reading(NamedTuple):
    """A pass over chunks that has just begun."""

    ahead: list[Any]  # the first chunk, if there is one
    rest: Iterator[Any]
    # Any other source may reuse a chunk's memory for the next one.
    is_list: bool

    @classmethod
    def of(cls, chunks: Iterable[Any]) -> "Reading":
        rest = iter(chunks)
        return cls(list(itertools.islice(rest, 1)), rest, type(chunks) in (list, tuple))


def joined(
    reading: Reading,
    check: Callable[[Any, int], Any],
    most_rows: int,
    total_rows: int | None,
    joining: Joining,
) -> Iterator[Any]:
    """Arrays or tensors that hold all rows in order.

    `check` takes a chunk and the index of its first row, and returns an array or tensor. It is not
    called for a chunk whose kind, dtype and width are those of the one before.
    """
    buffer: Any = None
    ahead, first_row, filled = reading.ahead, 0, 0
    while ahead:
        chunk = check(ahead.pop(), first_row + filled)
        rows, row_bytes = len(chunk), chunk.shape[1] * chunk.itemsize
        small_rows = min(most_rows // 2, joining.small_bytes // row_bytes)
        is_small = rows <= small_rows
        if filled > 0 and not (
            is_small and _kind(chunk) == _kind(buffer) and filled + rows <= len(buffer)
        ):
            yield buffer[:filled]
            first_row, filled = first_row + filled, 0
        if rows == 0 or not is_small:
            yield chunk
            first_row += rows
            ahead = list(itertools.islice(reading.rest, 1))
            continue
        if filled == 0:
            left = most_rows if total_rows is None else max(rows, total_rows - first_row)
            capacity = min(most_rows, left, joining.joined_bytes // row_bytes)
            buffer = _empty_like(chunk, capacity, joining)
        filled, ahead = _C.join_chunks(
            buffer, filled, chunk, reading.rest, small_rows, reading.is_list
        )
    if filled > 0:
        yield buffer[:filled]


def _kind(chunk: Any) -> object:
    return chunk.device if isinstance(chunk, Tensor) else None, chunk.dtype


def _empty_like(chunk: Any, rows: int, joining: Joining) -> Any:
    shape = rows, chunk.shape[1]
    if isinstance(chunk, Tensor) and not chunk.is_cpu:
        return torch.empty(shape, dtype=chunk.dtype, device=chunk.device)
    memory = joining.allocate(rows * chunk.shape[1] * chunk.itemsize)
    return (
        (memory if isinstance(chunk, Tensor) else memory.numpy()).view(chunk.dtype).reshape(shape)
    )
