"""Brute force in NumPy: float32, rounded at each step in index order, ties to the lowest index."""

import numpy as np
from numpy.typing import NDArray

_STEP_ELEMENTS = 1 << 18


def squared_distances(
    points: NDArray[np.float32], codewords: NDArray[np.float32]
) -> NDArray[np.float32]:
    """[points, codewords]. NumPy's own `sum` adds pairwise, which rounds differently."""
    total = np.zeros((len(points), len(codewords)), np.float32)
    for column in range(points.shape[1]):
        difference = points[:, column, None] - codewords[None, :, column]
        total += difference * difference
    return total


def encode(
    rows: NDArray, codewords: NDArray[np.float32]
) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """The code and the squared error of each piece, both [rows, m]."""
    m, k, width = codewords.shape
    pieces = rows.astype(np.float32).reshape(len(rows), m, width)
    codes = np.empty((len(rows), m), np.uint8)
    errors = np.empty((len(rows), m), np.float32)
    step = _STEP_ELEMENTS // k
    for start in range(0, len(rows), step):
        for s in range(m):
            distances = squared_distances(pieces[start : start + step, s], codewords[s])
            codes[start : start + step, s] = distances.argmin(1)
            errors[start : start + step, s] = distances.min(1)
    return codes, errors


def tables(codewords: NDArray[np.float32]) -> NDArray[np.float32]:
    """The squared distance of every two codewords of a subspace: [m, k, k]."""
    return np.stack([squared_distances(subspace, subspace) for subspace in codewords])


def assign(
    codes: NDArray[np.uint8], codewords: NDArray[np.float32], centers: NDArray[np.uint8]
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """The nearest centre of each code, and its distance."""
    table = tables(codewords)
    columns = np.ascontiguousarray(centers.T, np.intp)
    labels = np.empty(len(codes), np.int32)
    nearest = np.empty(len(codes), np.float32)
    step = max(1, _STEP_ELEMENTS // len(centers))
    for start in range(0, len(codes), step):
        block = codes[start : start + step]
        distances = np.zeros((len(block), len(centers)), np.float32)
        for s, column in enumerate(columns):
            distances += table[s, block[:, s]].take(column, axis=1)
        labels[start : start + step] = distances.argmin(1)
        nearest[start : start + step] = distances.min(1)
    return labels, nearest


def decode(codes: NDArray[np.uint8], codewords: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.concatenate([own[codes[:, s]] for s, own in enumerate(codewords)], 1)


def residual_sums(
    rows: NDArray, codes: NDArray[np.uint8], codewords: NDArray[np.float32], scales: NDArray
) -> NDArray[np.int64]:
    """Each codeword's residuals in fixed point, and then its members: [m, k, width + 1]."""
    m, k, width = codewords.shape
    residuals = rows.astype(np.float32).astype(np.float64) - decode(codes, codewords)
    terms = np.ones((len(rows), m, width + 1), np.int64)
    terms[..., :width] = np.rint(residuals * scales).reshape(len(rows), m, width)
    sums = np.zeros((m, k, width + 1), np.int64)
    np.add.at(sums, (np.arange(m), codes), terms)
    return sums


def histogram(codes: NDArray[np.uint8], labels: NDArray, centers: int, k: int) -> NDArray[np.int64]:
    """How many members of each centre have each code: [centers, m, k]."""
    counts = np.zeros((centers, codes.shape[1], k), np.int64)
    np.add.at(counts, (labels[:, None], np.arange(codes.shape[1]), codes), 1)
    return counts


def updated_centers(
    counts: NDArray, table: NDArray[np.float32], centers: NDArray[np.uint8]
) -> NDArray[np.uint8]:
    """The codes nearest to the members, summed in float64. A centre without members stays."""
    costs = np.zeros(counts.shape)
    for member in range(counts.shape[2]):
        costs += counts[..., member, None].astype(np.float64) * table[:, member]
    return np.where(counts.any(-1), costs.argmin(-1), centers).astype(np.uint8)
