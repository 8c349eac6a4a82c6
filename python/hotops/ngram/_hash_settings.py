"""Checks the settings that define an n-gram hash: orders, table sizes, token map, constants."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from hotops._arguments import MAX_INT64, checked_int

MAX_TABLE_SIZE = 2**40


def checked_distinct(
    name: str, values: Sequence[int], low: int, high: int = MAX_INT64
) -> tuple[int, ...]:
    if not isinstance(values, Iterable):
        raise TypeError(f"expected {name} to be a sequence of integers, but got {values!r}")
    checked = tuple(checked_int(f"each of {name}", value, low, high) for value in values)
    if not checked or len(set(checked)) < len(checked):
        raise ValueError(f"expected one or more distinct {name}, but got {checked}")
    return checked


def checked_table_sizes(table_size: int | Sequence[int], order_count: int) -> list[int]:
    sizes = list(table_size) if isinstance(table_size, Iterable) else [table_size] * order_count
    if len(sizes) != order_count:
        raise ValueError(
            f"expected one table_size, or one for each of {order_count} orders, but got {sizes}"
        )
    return [checked_int("table_size", size, 1, MAX_TABLE_SIZE) for size in sizes]


def checked_token_map(token_map: Tensor | Sequence[int], vocab_size: int | None) -> Tensor:
    ids = torch.as_tensor(token_map, device="cpu")
    if ids.dim() != 1 or len(ids) == 0 or ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            "expected token_map to be int32 or int64 of shape [vocab], "
            f"but got {ids.dtype} of shape {list(ids.shape)}"
        )
    if vocab_size not in (None, len(ids)):
        raise ValueError(f"vocab_size is {vocab_size}, but token_map has {len(ids)} entries")
    if ids.min() < 0:
        raise ValueError(f"expected no negative id in token_map, but got {int(ids.min())}")
    return ids


def checked_constant(
    name: str, values: Tensor | ArrayLike, shape: tuple[int, int], low: int, high: int
) -> NDArray[np.int64]:
    """`values` as [layers, n]. A single layer needs no dim of its own, and n may be nested."""
    array = torch.as_tensor(values, device="cpu")
    if array.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"expected {name} to be int32 or int64, but got {array.dtype}")
    layers, width = shape
    if array.numel() != layers * width or (layers > 1 and len(array) != layers):
        raise ValueError(f"expected {name} of shape {list(shape)}, but got {list(array.shape)}")
    for extreme in (array.min(), array.max()):
        checked_int(f"each of {name}", int(extreme), low, high)
    return array.numpy().astype(np.int64).reshape(shape)
