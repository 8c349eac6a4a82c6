"""The error of a clustering of codes, measured on the original vectors."""

import numpy as np
import pytest
import torch
from pq_samples import counts, small_codes, small_kmeans

from hotops.pq import PQEncoder, PQKMeans
from hotops.pq._real_error import real_error


def brute_force(kmeans, vectors):
    labels = kmeans.predict(kmeans.encoder.transform(vectors))
    centres = kmeans.encoder.inverse_transform(kmeans.cluster_centers_, round=False)
    return np.square(vectors.astype(np.float64) - centres[labels]).sum(1).mean()


@pytest.mark.parametrize("offset, scale", [(0, 1), (1e12, 1), (0, 1e-30)])
def test_it_equals_brute_force(device, offset, scale):
    vectors = np.random.default_rng(0).normal(size=(900, 14)) * scale + offset
    encoder = PQEncoder(16, 2, 2)
    kmeans = PQKMeans(encoder, 20, 2).fit(encoder.fit_transform(vectors))
    error = real_error(kmeans, vectors, device=device)
    assert error == pytest.approx(brute_force(kmeans, vectors), rel=1e-13, abs=0)
    assert error > 2 * kmeans.inertia_ / len(vectors)


@pytest.mark.parametrize("sample_rows, step", [(5000, 1), (280, 7), (1, 2000)])
def test_the_figure_is_the_same_for_any_chunks(device, sample_rows, step):
    vectors = counts() + np.random.default_rng(0).normal(size=(2000, 12)).astype(np.float32)
    kmeans = small_kmeans().fit(small_codes())
    expected = real_error(kmeans, vectors[::step], device="cpu")
    assert expected == pytest.approx(brute_force(kmeans, vectors[::step]), rel=1e-13)
    chunks = np.split(vectors, [0, 3, 4, 700, 700, 1999])
    for data in (vectors, torch.from_numpy(vectors).to(device), chunks, lambda: iter(chunks)):
        for limit in ({}, {"batch_size": 33}, {"memory_budget": 1 << 18}):
            options = {"sample_rows": sample_rows, "device": device, **limit}
            assert real_error(kmeans, data, **options) == expected


def test_bad_vectors_are_named(device):
    kmeans = small_kmeans().fit(small_codes())
    vectors = counts().astype(np.float32)
    vectors[1230, 5] = np.nan
    with pytest.raises(ValueError, match="row 1230 of vectors holds NaN"):
        real_error(kmeans, vectors, sample_rows=200, device=device)
    with pytest.raises(ValueError, match="at least one row"):
        real_error(kmeans, vectors[:0], device=device)
    with pytest.raises(ValueError, match="vectors with the 12 columns"):
        real_error(kmeans, small_codes(), device=device)
