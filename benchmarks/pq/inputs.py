"""The PQ benchmark's large inputs, made by perturbing real rows."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotops.pq import PQEncoder

# In units of each column's standard deviation. It changes about 4 of an Enamine molecule's 42
# counts, and raises the mean distance to the published centres from 2.9 to 4.0.
NOISE = 0.25
CHUNK_VALUES = 1 << 27


def perturbed_chunks(real: Tensor, count: int) -> Iterator[Tensor]:
    """Random rows of `real` plus Gaussian noise, in its dtype and on its device."""
    values = real.float()
    spread = NOISE * values.std(0)
    step = CHUNK_VALUES // real.shape[1]
    for start in range(0, count, step):
        rows = values[torch.randint(len(real), (min(step, count - start),), device=real.device)]
        rows.addcmul_(torch.randn_like(rows), spread)
        if not real.is_floating_point():
            rows.round_().clamp_(0, torch.iinfo(real.dtype).max)
        yield rows.to(real.dtype)


def perturbed(real: Tensor, count: int) -> Tensor:
    return torch.cat(list(perturbed_chunks(real, count)))


def perturbed_codes(encoder: PQEncoder, real: Tensor, count: int) -> Tensor:
    return encoder.transform(perturbed_chunks(real, count), device=real.device, verbose=0)


def perturbed_on_host(real: Tensor, count: int) -> NDArray:
    """The rows in an ordinary, pageable NumPy array."""
    rows = np.empty((count, real.shape[1]), real[:0].numpy(force=True).dtype)
    size = min(rows.size, CHUNK_VALUES)
    staging = torch.empty(size, dtype=real.dtype, pin_memory=real.is_cuda)
    # torch copies with all threads, which also spreads the page faults over them.
    parts = torch.from_numpy(rows).split(CHUNK_VALUES // real.shape[1])
    for part, chunk in zip(parts, perturbed_chunks(real, count), strict=True):
        part.copy_(staging[: chunk.numel()].view_as(chunk).copy_(chunk))
    return rows


def distinct_count(codes: Tensor) -> int:
    return len(_keys(codes).unique())


def without_repeats(codes: Tensor) -> Tensor:
    """Each distinct code once, shuffled, so that neither repeats nor order help a cache."""
    keys, order = _keys(codes).sort()
    _, repeats = keys.unique_consecutive(return_counts=True)
    rows = order[repeats.cumsum(0) - 1]
    return codes[rows[torch.randperm(len(rows), device=codes.device)]]


def _keys(codes: Tensor) -> Tensor:
    """An int64 for each code: exact up to m = 7, and a hash beyond that."""
    keys = codes.new_zeros(len(codes), dtype=torch.int64)
    for column in codes.unbind(1):
        keys.mul_(257).add_(column)
    return keys
