"""Small seeded inputs and models that the estimators' tests share."""

import numpy as np
import pq_oracle
import torch

from hotops.pq import PQEncoder, PQKMeans


def counts(rows=2000, width=12, seed=0):
    """Clustered int16 counts below 128, which every dtype holds exactly."""
    random = np.random.default_rng(seed)
    means = random.uniform(0, 20, (30, width))
    return random.poisson(means[random.integers(30, size=rows)]).astype(np.int16)


def small_encoder(m=4, k=16, piece_width=3):
    """Its codewords are small integers, so many distances tie."""
    return PQEncoder.from_codewords(np.random.default_rng(1).integers(20, size=(m, k, piece_width)))


def small_codes(rows=2000):
    return pq_oracle.encode(counts(rows), small_encoder().codewords)[0]


def small_kmeans(k=40, **settings):
    return PQKMeans(small_encoder(), k, **settings)


def with_centers(encoder, centers):
    kmeans = PQKMeans(encoder, len(centers))
    kmeans.cluster_centers_ = centers
    return kmeans


def squared_error(rows, codewords):
    return pq_oracle.encode(rows, codewords)[1].sum(dtype=np.float64) / len(rows)


def assert_same(actual, expected):
    actual, expected = (
        values.numpy(force=True) if isinstance(values, torch.Tensor) else values
        for values in (actual, expected)
    )
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert actual.tobytes() == expected.tobytes()


def assert_same_fit(actual, expected):
    assert_same(actual.cluster_centers_, expected.cluster_centers_)
    assert_same(actual.cluster_sizes_, expected.cluster_sizes_)
    for name in ("inertia_", "history_", "n_iter_", "stop_reason_"):
        assert getattr(actual, name) == getattr(expected, name), name
