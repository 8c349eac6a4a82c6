"""Other libraries' PQ steps. Each is imported when used, so a missing one fails alone.

A training function returns the codewords and the seconds that it took. The others return seconds.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotops.pq import PQKMeans

CODEWORDS = 256
ITERATIONS = 20
WARMUP_ROWS = 1024


def chelombus_train(rows: NDArray, m: int, device: str) -> tuple[NDArray, float]:
    import chelombus

    def train(rows: NDArray, iterations: int = ITERATIONS) -> NDArray:
        encoder = chelombus.PQEncoder(CODEWORDS, m, iterations)
        encoder.fit(rows, verbose=0, device=device)
        return encoder.codewords

    train(rows[:WARMUP_ROWS], 1)
    return _timed(train, rows)


def chelombus_encode(codewords: NDArray, rows: NDArray, device: str) -> float:
    encoder = _chelombus_encoder(codewords)
    return _warm_seconds(lambda rows: encoder.transform(rows, verbose=0, device=device), rows)


def chelombus_assign(kmeans: PQKMeans, codes: NDArray, device: str) -> float:
    """On the CPU, this is a brute-force scan on one core."""
    import chelombus
    import numba

    if device == "cpu":
        numba.set_num_threads(1)
    theirs = chelombus.PQKMeans(_chelombus_encoder(kmeans.encoder.codewords), kmeans.k)
    theirs.cluster_centers_ = kmeans.cluster_centers_
    if not np.array_equal(theirs.cluster_centers_, kmeans.cluster_centers_):
        raise AssertionError("chelombus lost the centres, which it keeps in the pqkmeans package")
    return _warm_seconds(lambda codes: theirs.predict(codes, device=device), codes)


def faiss_train(rows: NDArray, m: int) -> tuple[NDArray, float]:
    import faiss

    quantizer = faiss.ProductQuantizer(rows.shape[1], m, 8)
    quantizer.cp.niter = ITERATIONS
    # Otherwise it trains on a sample, or warns of too few rows.
    quantizer.cp.max_points_per_centroid = len(rows)
    quantizer.cp.min_points_per_centroid = 1
    _, seconds = _timed(quantizer.train, rows.astype(np.float32))
    return faiss.vector_to_array(quantizer.centroids).reshape(m, CODEWORDS, -1), seconds


def faiss_encode(codewords: NDArray, rows: NDArray) -> float:
    import faiss

    quantizer = faiss.ProductQuantizer(rows.shape[1], len(codewords), 8)
    faiss.copy_array_to_vector(codewords.ravel(), quantizer.centroids)
    return _warm_seconds(quantizer.compute_codes, rows.astype(np.float32))


def scikit_learn_train(rows: NDArray, m: int) -> tuple[NDArray, float]:
    from sklearn.cluster import KMeans

    def train(rows: NDArray) -> NDArray:
        kmeans = KMeans(CODEWORDS, n_init=1, max_iter=ITERATIONS, random_state=0)
        return np.stack([kmeans.fit(part).cluster_centers_ for part in np.hsplit(rows, m)])

    return _timed(train, rows.astype(np.float32))


def _chelombus_encoder(codewords: NDArray) -> Any:
    import chelombus

    encoder = chelombus.PQEncoder(CODEWORDS, len(codewords))
    encoder.codewords = codewords
    encoder.encoder_is_trained = True
    return encoder


def _timed(call: Callable[[NDArray], Any], rows: NDArray) -> tuple[Any, float]:
    start = time.perf_counter()
    result = call(rows)
    return result, time.perf_counter() - start


def _warm_seconds(call: Callable[[NDArray], object], rows: NDArray) -> float:
    # Triton compiles again when the row count stops being a multiple of 16.
    call(rows[: WARMUP_ROWS + len(rows) % 16])
    return _timed(call, rows)[1]
