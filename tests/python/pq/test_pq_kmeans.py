"""PQKMeans: whole fits against PQk-means in NumPy, and assignment."""

import math

import numpy as np
import pq_oracle
import pytest
import torch
from pq_samples import (
    assert_same,
    assert_same_fit,
    counts,
    small_codes,
    small_encoder,
    small_kmeans,
    with_centers,
)

from hotops.pq import PQEncoder, PQKMeans
from hotops.pq._train_kmeans import Trainer

METHODS = ["auto", "tree", "dense"]


def numpy_fit(codes, codewords, centers, iterations, tol):
    """The final centres, and each iteration's inertia, changed share and empty clusters."""
    tables = pq_oracle.tables(codewords).astype(np.float64)
    history = []
    while len(history) < iterations and (not history or history[-1][1] > tol):
        labels, distances = pq_oracle.assign(codes, codewords, centers)
        updated = centers.copy()
        for label in np.unique(labels):
            members = codes[labels == label]
            updated[label] = tables[np.arange(len(tables)), members].sum(0).argmin(1)
        empty = len(centers) - len(np.unique(labels))
        history.append((math.fsum(distances.tolist()), (updated != centers).mean(), empty))
        centers = updated
    return centers, history


def distinct(codes):
    return set(map(bytes, codes))


def crowded_line():
    """An encoder whose codewords come in equal pairs, so that distinct centres can be empty."""
    encoder = PQEncoder.from_codewords(np.arange(256).reshape(1, 256, 1) // 2)
    return encoder, np.random.default_rng(0).integers(256, size=(3000, 1), dtype=np.uint8)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("k", "tol"), [(1, 0), (40, 0), (300, 0.02)])
def test_a_fit_equals_pqkmeans_in_numpy(device, code_path, method, k, tol):
    codes, codewords = small_codes(), small_encoder().codewords
    start = small_kmeans(k, iteration=0).fit(codes, device=device).cluster_centers_
    centers, history = numpy_fit(codes, codewords, start, 20, tol)
    labels, distances = pq_oracle.assign(codes, codewords, centers)

    kmeans = small_kmeans(k, tol=tol)
    assert_same(kmeans.fit_predict(codes, device=device, method=method), labels)
    assert_same(kmeans.cluster_centers_, centers)
    assert_same(kmeans.cluster_sizes_, np.bincount(labels, minlength=k))
    assert kmeans.history_ == history
    assert kmeans.inertia_ == distances.sum(dtype=np.float64)
    assert (kmeans.n_iter_, kmeans.stop_reason_) == (len(history), "tolerance")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("m", "k", "piece_width", "clusters"),
    [(1, 1, 1, 3), (6, 256, 7, 1100), (9, 3, 1, 77), (96, 256, 8, 50), (700, 4, 1, 33)],
)
def test_fits_of_any_shape_end_with_the_brute_force_labels(
    device, method, m, k, piece_width, clusters
):
    encoder = small_encoder(m, k, piece_width)
    codes = np.random.default_rng(0).integers(k, size=(1500, m), dtype=np.uint8)
    kmeans = PQKMeans(encoder, clusters, 2).fit(codes, device=device, method=method)
    labels, distances = kmeans.predict(codes, device=device, method=method, return_distances=True)
    expected = pq_oracle.assign(codes, encoder.codewords, kmeans.cluster_centers_)
    assert_same(labels, expected[0])
    assert_same(distances, expected[1])


@pytest.mark.parametrize("outlier", [0, 1e8])
def test_inertia_is_the_sum_of_fractional_distances(device, outlier):
    unused = np.full((4, 1, 3), outlier)
    encoder = PQEncoder.from_codewords(np.hstack([small_encoder().codewords / 7, unused]))
    kmeans = PQKMeans(encoder, 40).fit(small_codes(), device=device)
    _, distances = pq_oracle.assign(small_codes(), encoder.codewords, kmeans.cluster_centers_)
    assert kmeans.inertia_ == pytest.approx(math.fsum(distances.tolist()), rel=1e-12)


def test_the_starting_centres_are_distinct_codes_of_repetitive_data(device):
    codes = np.concatenate([np.zeros((20_000, 4), np.uint8), small_codes(300)])
    first, again, other = (
        small_kmeans(200, iteration=0, seed=seed).fit(codes, device=device, batch_size=batch_size)
        for seed, batch_size in [(3, 0), (3, 999), (4, 0)]
    )
    assert len(distinct(first.cluster_centers_)) == 200
    assert distinct(first.cluster_centers_) <= distinct(codes)
    assert_same_fit(first, again)
    assert distinct(first.cluster_centers_) != distinct(other.cluster_centers_)


@pytest.mark.parametrize("empty_clusters", ["keep", "reseed"])
def test_fewer_distinct_codes_than_centres_each_become_one(device, empty_clusters):
    codes = np.tile(small_codes(7), (30, 1))
    kmeans = small_kmeans(empty_clusters=empty_clusters).fit(codes, device=device)
    assert distinct(kmeans.cluster_centers_) == distinct(codes)
    assert kmeans.cluster_sizes_.tolist() == [30] * 7 + [0] * 33
    assert kmeans.history_ == [(0, 0, 33)]


def test_an_empty_cluster_keeps_its_centre_or_moves_to_a_new_code(device):
    encoder, codes = crowded_line()
    start = PQKMeans(encoder, 100, 0).fit(codes, device=device)
    empty = start.cluster_sizes_ == 0
    kept, reseeded, in_batches = (
        PQKMeans(encoder, 100, 1, empty_clusters=choice).fit(codes, device=device, batch_size=size)
        for choice, size in [("keep", 0), ("reseed", 0), ("reseed", 170)]
    )
    assert kept.history_[0].empty_clusters == empty.sum() > 0
    assert_same(kept.cluster_centers_[empty], start.cluster_centers_[empty])
    assert_same(reseeded.cluster_centers_[~empty], kept.cluster_centers_[~empty])
    fresh = distinct(reseeded.cluster_centers_[empty]) - distinct(kept.cluster_centers_[~empty])
    assert len(fresh) == empty.sum()
    assert reseeded.inertia_ < kept.inertia_
    assert_same_fit(in_batches, reseeded)


def test_the_iteration_limit_stops_a_fit():
    kmeans = small_kmeans(iteration=2).fit(small_codes())
    assert (kmeans.n_iter_, kmeans.stop_reason_) == (2, "iteration_limit")


def test_centres_that_come_back_stop_a_fit(monkeypatch):
    # An exact update never raises the cost, so only rounding makes real data oscillate.
    def swap(self, centers, description):
        return centers.flip(0), centers.new_zeros(len(centers), dtype=torch.bool), 1.0

    monkeypatch.setattr(Trainer, "_update", swap)
    kmeans = small_kmeans().fit(small_codes())
    assert (kmeans.n_iter_, kmeans.stop_reason_) == (2, "oscillation")


def test_new_or_changed_centres_leave_no_stale_index(device):
    codes, kmeans = small_codes(), small_kmeans(100).fit(small_codes(), device=device)

    def assert_current():
        expected, _ = pq_oracle.assign(codes, kmeans.encoder.codewords, kmeans.cluster_centers_)
        assert_same(kmeans.predict(codes, device=device, method="tree"), expected)

    for start in (0, 100, 200):
        kmeans.cluster_centers_ = torch.tensor(codes[start : start + 100], device=device)
        assert_current()
    assert (kmeans.inertia_, kmeans.cluster_sizes_, kmeans.history_) == (None, None, [])
    kmeans.cluster_centers_[:] = codes[300:400]
    assert_current()
    kmeans.encoder.codewords[0] *= 3
    assert_current()


@pytest.mark.parametrize("empty_clusters", ["keep", "reseed"])
def test_the_gpu_gives_the_bits_of_the_cpu(cuda, code_path, empty_clusters):
    rows = counts(80_000, 42).astype(np.float32) / 3
    results = []
    for device in ("cpu", cuda):
        encoder = PQEncoder(m=6, iterations=3).fit(rows, device=device)
        codes = encoder.transform(rows, device=device)
        kmeans = PQKMeans(encoder, 2000, 3, empty_clusters=empty_clusters)
        labels = kmeans.fit_predict(codes, device=device)
        results.append((kmeans, encoder.codewords, codes, labels))
    (on_cpu, *expected), (on_gpu, *actual) = results
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same(ours, theirs)
    assert_same_fit(on_gpu, on_cpu)


@pytest.mark.parametrize(("dtype", "value"), [("uint8", 16), ("int64", 256), ("int8", -1)])
def test_a_code_out_of_range_is_named_by_its_row(device, dtype, value):
    codes = small_codes().astype(dtype)
    codes[1234, 2] = value
    trained = with_centers(small_encoder(), small_codes(5))
    for call in (small_kmeans().fit, trained.predict, small_encoder().inverse_transform):
        for given in (codes, torch.from_numpy(codes).to(device)):
            with pytest.raises(ValueError, match=f"0 to 15, but row 1234 holds {value}"):
                call(given, device=device, batch_size=500)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: small_kmeans(0), ValueError, "k to be from 1 to 1,000,000, but got 0"),
        (lambda: small_kmeans(1_000_001), ValueError, "but got 1000001"),
        (lambda: small_kmeans(tol=math.nan), ValueError, "tol to be from 0 to 1"),
        (lambda: small_kmeans(empty_clusters="drop"), ValueError, "empty_clusters .* 'drop'"),
        (lambda: PQKMeans(object(), 3), TypeError, "from_codewords"),
        (lambda: PQKMeans(PQEncoder(m=4), 3).fit(small_codes()), ValueError, "must be trained"),
        (lambda: small_kmeans().predict(small_codes()), ValueError, "must be trained"),
        (lambda: small_kmeans().cluster_centers_, AttributeError, "until it is fitted"),
        (lambda: small_kmeans().fit(small_codes(39)), ValueError, "k = 40 rows .* got 39"),
        (lambda: small_kmeans().fit(counts()), ValueError, "m = 4 columns, but got 12"),
        (lambda: small_kmeans().fit(small_codes() / 1), TypeError, "to hold integers"),
        (lambda: small_kmeans().fit(small_codes(), method="fast"), ValueError, "method .* 'fast'"),
        (lambda: with_centers(small_encoder(), [[0] * 3]), ValueError, r"\[1, 4\], .* \[1, 3\]"),
        (lambda: with_centers(small_encoder(), [[0, 0, 16, 0]]), ValueError, "row 0 .* holds 16"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
