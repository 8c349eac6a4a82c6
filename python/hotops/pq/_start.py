"""Greedy k-means++ for many centres.

Plain k-means++ passes over its sample once for each centre. This adds a batch of centres in each
round: it draws a few times as many candidates, in proportion to their squared distance from the
centres so far, and keeps those that lower the error most. The first and the last batches are small,
since those choices matter most.
"""

import math

import torch
from torch import Tensor
from tqdm import tqdm

from hotops.pq._run import Run

_CANDIDATES_FOR_A_CENTER = 3
_FEWEST_CANDIDATES = 8
# A candidate is dropped if a better one is among this many nearest, and closer than this share of
# its distance from the centres so far.
_NEIGHBOURS, _CLOSE = 8, 0.25
# The weights of the largest sample sum to less than 2^62.
_WEIGHT_BITS = 38
# All the indexes share the origin of one over this many rows, so the sample is prepared only once.
_ORIGIN_ROWS = 128


def sample_size(centers: int) -> int:
    return max(4096, min(16 * centers, 1 << 18), 4 * centers)


def choose_centers(
    run: Run, sample: Tensor, count: int, seed: int, draw: int, live: Tensor | None = None
) -> Tensor:
    """Up to `count` distinct rows of `sample`, none of which equals a `live` centre.

    `sample` is in random order. `draw` numbers the series of random numbers to use.
    """

    first = torch.classes.hotops._FlatIndex(sample[:_ORIGIN_ROWS], "auto", run.index_budget)
    index_of, prepared = first.with_vectors, first.prepare(sample)
    chosen = sample[: 1 if live is None else 0]
    _, distances = index_of(chosen if live is None else live).assign(prepared)
    drawn = 0
    with tqdm(desc="Choosing centres", total=count, leave=False, disable=not run.verbose) as bar:
        while len(chosen) < count and (largest := float(distances.amax())) > 0:
            placed = len(chosen) + (0 if live is None else len(live))
            batch = math.ceil(min(placed, count - len(chosen)) / 2)
            scale = math.ldexp(1, _WEIGHT_BITS - math.frexp(largest)[1])

            draws = max(_FEWEST_CANDIDATES, _CANDIDATES_FOR_A_CENTER * batch)
            ends = _weights(distances, scale).cumsum(0)
            targets = torch.ops.hotops._pq_row_keys(sample, drawn, draws, seed, draw) % ends[-1]
            picked = torch.unique(torch.searchsorted(ends, targets, right=True))
            candidates = sample[picked]
            drawn += draws

            # A row counts for its nearest candidate alone, so a repeated candidate gains nothing.
            index = index_of(candidates)
            labels, closer = index.assign(prepared)
            gains = ends.new_zeros(len(candidates))
            gains.index_add_(0, labels, _weights((distances - closer).clamp_(min=0), scale))
            best = gains.argsort(descending=True, stable=True)
            # Two candidates in one far group both gain much, but the second adds little.
            ranks = best.argsort()
            others, gaps = index.nearest(candidates, min(_NEIGHBOURS, len(candidates)))
            is_close = gaps < distances[picked, None] * _CLOSE
            is_useful = (gains > 0) & ~(is_close & (ranks[others] < ranks[:, None])).any(1)
            added = candidates[best[is_useful[best]][:batch]]

            (affected,) = torch.where(closer < distances)
            _, nearer = index_of(added).nearest(sample[affected], 1)
            distances[affected] = distances[affected].minimum(nearer[:, 0])
            chosen = torch.cat([chosen, added])
            bar.update(len(added))
    return chosen


def _weights(distances: Tensor, scale: float) -> Tensor:
    """Integers, whose sums don't depend on their order. Only a distance of 0 gets the weight 0."""
    return distances.double().mul_(scale).ceil_().long()
