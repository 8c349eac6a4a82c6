"""The constants of an n-gram hash: derived as the released models do, or given and checked."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from hotops._arguments import MAX_INT64, checked_int

MAX_TABLE_SIZE = 2**40
_LAYER_SEED_STEP = 10007
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15


def deepseek_multipliers(seed: int, layer_id: int, max_order: int, id_bound: int) -> list[int]:
    generator = np.random.default_rng(seed + _LAYER_SEED_STEP * layer_id)
    draws = generator.integers(0, _draw_bound(id_bound), max_order, np.int64)
    return [2 * int(draw) + 1 for draw in draws]


def qwen_multipliers(seed: int, layer_index: int, max_order: int, id_bound: int) -> list[int]:
    start = seed + _LAYER_SEED_STEP * layer_index
    draws = (_splitmix_finalize(start + _GOLDEN_GAMMA * (back + 2)) for back in range(max_order))
    return [2 * (draw % _draw_bound(id_bound)) + 1 for draw in draws]


def choose_primes(table_sizes: Sequence[int], heads: int, layers: int) -> list[list[int]]:
    """For each layer, order and head, the smallest unused prime at or above the order's size."""
    taken: set[int] = set()
    # An order's search resumes where it stopped: every prime that it has passed is taken.
    searches = [filter(_is_prime, itertools.count(size)) for size in table_sizes]

    def take(search: Iterator[int]) -> int:
        prime = next(prime for prime in search if prime not in taken)
        taken.add(prime)
        return prime

    return [[take(search) for search in searches for _ in range(heads)] for _ in range(layers)]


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
    """`values` as [layers, n]. One layer may be given as [n], and n as [orders, heads]."""
    array = torch.as_tensor(values, device="cpu")
    if array.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"expected {name} to be int32 or int64, but got {array.dtype}")
    layers, width = shape
    if array.numel() != layers * width or (layers > 1 and len(array) != layers):
        raise ValueError(f"expected {name} of shape {list(shape)}, but got {list(array.shape)}")
    for extreme in (array.min(), array.max()):
        checked_int(f"each of {name}", int(extreme), low, high)
    return array.numpy().astype(np.int64).reshape(shape)


def _draw_bound(id_bound: int) -> int:
    """With a draw below this, no id below `id_bound` overflows int64 when multiplied."""
    return max(1, (2**63 - 1) // id_bound // 2)


def _splitmix_finalize(state: int) -> int:
    state %= 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> shift) * factor % 2**64
    return state ^ state >> 31


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % factor for factor in range(2, math.isqrt(number) + 1))
