"""The n-gram hash and lookup, written in torch ops and in NumPy."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotops.ngram import NGramHasher


class PlainHasher(NamedTuple):
    """A hasher's constants as plain tensors. Its own guard against writes would slow the peers."""

    orders: tuple[int, ...]
    heads: int
    pad_id: int
    token_map: Tensor
    multipliers: Tensor
    primes: Tensor
    offsets: Tensor

    @classmethod
    def of(cls, hasher: NGramHasher) -> "PlainHasher":
        tensors = hasher.token_map, hasher.multipliers, hasher.primes, hasher.offsets
        return cls(hasher.orders, hasher.heads, hasher.pad_id, *(x.clone() for x in tensors))


def hash_in_torch(
    hasher: NGramHasher | PlainHasher, input_ids: Tensor, history: Tensor | None = None
) -> Tensor:
    span, length = max(hasher.orders), input_ids.shape[1]
    if history is None:
        padded = torch.nn.functional.pad(input_ids, (span - 1, 0), value=hasher.pad_id)
    else:
        padded = torch.cat([history, input_ids], 1)
    ids = hasher.token_map[padded]
    mixes = []
    for back in range(span):
        term = ids.narrow(1, span - 1 - back, length)[..., None] * hasher.multipliers[:, back]
        mixes.append(mixes[-1] ^ term if mixes else term)
    mixed = torch.stack([mixes[order - 1] for order in hasher.orders], -1)
    primes = hasher.primes.unflatten(1, (-1, hasher.heads))
    return (mixed[..., None] % primes).flatten(-2) + hasher.offsets


def hash_in_numpy(hasher: PlainHasher, input_ids: Tensor, *, by_division: bool) -> Tensor:
    """The first layer's rows. NumPy has SIMD code for dividing by one number, but none for %."""
    span, (batch, length) = max(hasher.orders), input_ids.shape
    padded = np.full((batch, span - 1 + length), hasher.pad_id)
    padded[:, span - 1 :] = input_ids.numpy()
    ids = hasher.token_map.numpy().take(padded)
    mixes = []
    for back, multiplier in enumerate(hasher.multipliers[0].tolist()):
        term = ids[:, span - 1 - back :][:, :length] * multiplier
        mixes.append(mixes[-1] ^ term if mixes else term)
    columns = np.empty((hasher.primes.shape[1], batch, length), np.int64)
    for index, prime in enumerate(hasher.primes[0].tolist()):
        mix, column = mixes[hasher.orders[index // hasher.heads] - 1], columns[index]
        if by_division:
            np.floor_divide(mix.view(np.uint64), np.uint64(prime), out=column.view(np.uint64))
            column *= -prime
            column += mix
        else:
            np.remainder(mix, prime, out=column)
    rows = np.add(columns.transpose(1, 2, 0), hasher.offsets[0].numpy(), order="C")
    return torch.from_numpy(rows[:, :, None])


def look_up_in_torch(
    hasher: PlainHasher, table: Tensor, input_ids: Tensor, history: Tensor
) -> Tensor:
    rows = hash_in_torch(hasher, input_ids, history)
    return torch.nn.functional.embedding(rows, table).flatten(2)
