"""Derives the hash's multipliers and primes, as the released models do."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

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
