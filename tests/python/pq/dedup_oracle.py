"""Near-duplicates by brute force in float64, and inputs that have many."""

import numpy as np


def near_pairs(rows, threshold, metric):
    """A symmetric [rows, rows] mask. No pair may be so near the threshold that rounding decides."""
    rows = np.asarray(rows, np.float64)
    if metric == "cosine":
        unit = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        margins = unit @ unit.T - threshold
        if threshold == 1:
            return margins > -1e-13
        assert np.abs(margins).min() > 1e-7
        return margins > 0
    assert (rows == rows.round()).all(), "integers keep both sides exact"
    norms = np.square(rows).sum(1)
    return norms[:, None] + norms - 2 * rows @ rows.T <= threshold**2


def representatives(rows, threshold, metric="cosine"):
    near = near_pairs(rows, threshold, metric)
    chosen, is_kept = np.arange(len(near)), np.zeros(len(near), bool)
    for row in range(len(near)):
        candidates = np.flatnonzero(near[row] & is_kept)
        if len(candidates) > 0:
            chosen[row] = candidates[0]
        else:
            is_kept[row] = True
    return chosen


def removed(chosen):
    return int((np.asarray(chosen) != np.arange(len(chosen))).sum())


def families(count=600, width=16, seed=0):
    """Integers from 0 to 127. Most rows are an earlier row with no, a little or more noise."""
    random = np.random.default_rng(seed)
    rows = random.integers(128, size=(count, width))
    for row in np.flatnonzero(random.random(count) < 0.7)[1:]:
        noise = random.choice([0, 2, 8, 20])
        rows[row] = rows[random.integers(row)] + random.integers(-noise, noise + 1, width)
    return rows.clip(0, 127)[random.permutation(count)].astype(np.float32)


def planted(count, width, similarity, seed=0):
    """Random unit rows. Each in the second half has that similarity to one in the first."""
    first, other = np.random.default_rng(seed).standard_normal((2, count // 2, width))
    first /= np.linalg.norm(first, axis=1, keepdims=True)
    other -= (other * first).sum(1, keepdims=True) * first
    other /= np.linalg.norm(other, axis=1, keepdims=True)
    second = similarity * first + np.sqrt(1 - similarity**2) * other
    return np.concatenate([first, second]).astype(np.float32)
