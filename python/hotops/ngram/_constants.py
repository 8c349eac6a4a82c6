"""Derives the hash's multipliers and primes, as DeepSeek's released models do."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

_LAYER_SEED_STEP = 10007


def draw_multipliers(seed: int, layer_id: int, max_order: int, id_bound: int) -> list[int]:
    """Odd numbers, small enough that no id below `id_bound` overflows int64 when multiplied."""
    half_bound = max(1, (2**63 - 1) // id_bound // 2)
    generator = np.random.default_rng(seed + _LAYER_SEED_STEP * layer_id)
    return [2 * int(draw) + 1 for draw in generator.integers(0, half_bound, max_order, np.int64)]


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


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % factor for factor in range(2, math.isqrt(number) + 1))
