"""How full a corpus makes the tables, and how often its n-grams share a row."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotops.ngram._hasher import NGramHasher

_Ngrams = NDArray[np.int64]


@dataclasses.dataclass(frozen=True)
class OrderLoad:
    """One order's heads in one layer."""

    layer_id: int
    order: int
    ngrams: int  # Distinct, after compression.
    rows: int  # Of all these heads.
    load: float  # The share of those rows that are used.
    collisions: float  # The share of n-grams whose row is also another's, averaged over the heads.
    ambiguous: int  # The n-grams that share all their rows with one other.


@dataclasses.dataclass(frozen=True)
class TableReport:
    positions: int
    orders: tuple[OrderLoad, ...]

    def __str__(self) -> str:
        lines = [
            f"{self.positions:,} positions",
            f"layer order {'n-grams':>13} {'rows':>13}   load collisions ambiguous",
        ]
        lines += [
            f"{o.layer_id:5} {o.order:5} {o.ngrams:13,} {o.rows:13,} {o.load:6.1%} "
            f"{o.collisions:10.1%} {o.ambiguous:9,}"
            for o in self.orders
        ]
        return "\n".join(lines)


def table_report(
    hasher: NGramHasher, batches: Tensor | Iterable[Tensor | Mapping[str, Any]]
) -> TableReport:
    """Counts, exactly, the load and collisions that a corpus gives each layer and order.

    Args:
        hasher: The hash to judge.
        batches: One batch or an iterable of them. A batch is ids, [seq] or [batch, seq], or a
            mapping with `input_ids` and any of `cu_seqlens`, `history`, and `mask` or
            `attention_mask`. Positions that are switched off are not counted.
    """
    constants = [hasher._readable(name).cpu() for name in ("multipliers", "primes")]
    positions, seen = _distinct_windows(hasher, batches)
    loads = []
    for layer_id, multipliers, primes in zip(hasher.layer_ids, *constants, strict=True):
        for order, heads in zip(hasher.orders, primes.view(-1, hasher.heads).numpy(), strict=True):
            ngrams = _distinct(seen[:, :order])
            mixes = np.bitwise_xor.reduce(ngrams * multipliers[:order].numpy(), axis=1)
            loads.append(_order_load(layer_id, order, mixes, heads))
    return TableReport(positions, tuple(loads))


def _distinct_windows(hasher: NGramHasher, batches: Any) -> tuple[int, _Ngrams]:
    """The number of positions, and the distinct n-grams of the highest order, newest id first."""
    positions, pending = 0, 0
    parts = [np.empty((0, max(hasher.orders)), np.int64)]
    for batch in [batches] if isinstance(batches, Tensor | np.ndarray | Mapping) else batches:
        parts.append(_windows(hasher, batch))
        positions += len(parts[-1])
        pending += len(parts[-1])
        # Merging when the backlog doubles the total keeps both time and memory in proportion.
        if pending > len(parts[0]):
            parts, pending = [_distinct(np.concatenate(parts))], 0
    if not positions:
        raise ValueError("expected batches to hold at least one token, but they hold none")
    return positions, _distinct(np.concatenate(parts))


def _windows(hasher: NGramHasher, batch: Any) -> _Ngrams:
    given = batch if isinstance(batch, Mapping) else {"input_ids": batch}

    def on_cpu(value: Any) -> Tensor | None:
        return None if value is None else torch.as_tensor(value, device="cpu")

    ids = torch.as_tensor(given["input_ids"], device="cpu")
    if ids.dim() not in (1, 2):
        raise ValueError(
            f"expected a batch of [seq] or [batch, seq] ids, but got {list(ids.shape)}"
        )
    span = max(hasher.orders)
    if not ids.numel():
        return np.empty((0, span), np.int64)
    mask = on_cpu(given.get("mask", given.get("attention_mask")))
    if ids.dim() == 1:
        ids, mask = ids[None], None if mask is None else mask[None]
    cu_seqlens = on_cpu(given.get("cu_seqlens"))
    # With one multiplier of 1 and the others 0, "layer" k of the hash is the id k places back.
    modulus = torch.full((span, 1), 2**63 - 1, device="cpu")
    windows: Tensor = torch.ops.hotops.ngram_hash(
        ids if ids.is_floating_point() else ids.long(),
        torch.eye(span, dtype=torch.int64, device="cpu"),
        modulus,
        torch.zeros_like(modulus),
        None if hasher.token_map is None else hasher._readable("token_map").cpu(),
        [span],
        hasher.vocab_size,
        hasher.pad_id,
        cu_seqlens,
        mask,
        on_cpu(given.get("history")),
        hasher.eos_id is not None,
    ).view(-1, span)
    end = len(windows) if cu_seqlens is None else int(cu_seqlens[-1])
    return (windows[:end] if mask is None else windows[:end][mask.flatten()[:end] != 0]).numpy()


def _distinct(ngrams: _Ngrams) -> _Ngrams:
    ordered = ngrams[np.lexsort(ngrams.T)]
    return ordered[np.r_[True, (ordered[1:] != ordered[:-1]).any(1)]]


def _order_load(layer_id: int, order: int, mixes: _Ngrams, primes: _Ngrams) -> OrderLoad:
    used = shared = 0
    # The n-grams that no head has told apart yet, and which others each is confused with.
    suspects, groups = np.arange(len(mixes)), np.zeros(len(mixes), np.int64)
    for prime in primes:
        _, rows, counts = np.unique(mixes % prime, return_inverse=True, return_counts=True)
        used += len(counts)
        shared += int(counts[counts > 1].sum())
        pairs = groups * len(counts) + rows[suspects]
        _, groups, sizes = np.unique(pairs, return_inverse=True, return_counts=True)
        confused = sizes[groups] > 1
        suspects, groups = suspects[confused], groups[confused]
    total, lookups = int(primes.sum()), len(mixes) * len(primes)
    return OrderLoad(
        layer_id, order, len(mixes), total, used / total, shared / lookups, len(suspects)
    )
