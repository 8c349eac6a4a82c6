"""The hash in plain Python, and the inputs that the n-gram tests share."""

import functools
import itertools
import operator
import os
import subprocess
import sys

import torch

from hotops.ngram import NGramHasher

VOCAB = 989
EOS = 19


def formula(hasher, ids, cu_seqlens=None, mask=None, history=None):
    """The hash in Python's unbounded integers, one sequence at a time."""
    batch, length = ids.shape
    span = max(hasher.orders)
    token_map = range(hasher.vocab_size) if hasher.token_map is None else hasher.token_map.tolist()
    pads = [hasher.pad_id] * span
    flat = ids.flatten().tolist()
    switched_on = [True] * len(flat) if mask is None else mask.flatten().tolist()
    bounds = (
        [length * row for row in range(batch + 1)] if cu_seqlens is None else cu_seqlens.tolist()
    )

    windows = [pads] * len(flat)
    for sequence, (start, end) in enumerate(itertools.pairwise(bounds)):
        seen = pads if history is None else history[sequence].tolist()
        for position in range(start, end):
            if hasher.scheme == "qwen" and hasher.eos_id in seen:
                last_end = len(seen) - seen[::-1].index(hasher.eos_id)
                seen = pads + seen[last_end:]
            windows[position] = seen = (
                [*seen, flat[position]][-span:] if switched_on[position] else pads
            )

    layers = [constant.tolist() for constant in (hasher.multipliers, hasher.primes, hasher.offsets)]
    orders = [order for order in hasher.orders for _ in range(hasher.heads)]
    rows = []
    for window in windows:
        for multipliers, primes, offsets in zip(*layers, strict=True):
            terms = [token_map[i] * m for i, m in zip(window[::-1], multipliers, strict=True)]
            rows += [
                functools.reduce(operator.xor, terms[:order]) % prime + offset
                for order, prime, offset in zip(orders, primes, offsets, strict=True)
            ]
    return torch.tensor(rows, dtype=torch.int64).view(batch, length, *hasher.primes.shape)


def make_hasher(device="cpu", **options):
    return NGramHasher(token_map=torch.randint(500, (VOCAB,)), pad_id=7, **options).to(device)


def make_qwen_hasher(device="cpu", **options):
    return NGramHasher(VOCAB, scheme="qwen", eos_id=EOS, **options).to(device)


def with_ends(ids):
    """The ids, with a quarter of them turned into end-of-text."""
    return ids.masked_fill_(torch.rand(ids.shape).to(ids.device) < 0.25, EOS)


def random_ids(*shape, device="cpu", dtype=torch.int64):
    return torch.randint(VOCAB, shape, dtype=dtype).to(device)


def op_arguments(hasher, ids):
    names = ("multipliers", "primes", "offsets", "token_map", "orders", "vocab_size", "pad_id")
    return {"input_ids": ids} | {name: getattr(hasher, name) for name in names}


def run_python(code, **environment):
    command = [sys.executable, "-c", f"import torch, hotops\n{code}"]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
