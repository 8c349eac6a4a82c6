"""KMeans, against brute force and Lloyd's algorithm in float64."""

import copy
import math
import pickle
from fractions import Fraction

import numpy as np
import pq_oracle
import pytest
import torch
from pq_samples import assert_same, assert_same_fit, counts, small_codes, small_encoder

from hotops.pq import KMeans, PQEncoder, PQKMeans, _train_float_kmeans
from hotops.pq._io.checkpoint import Checkpoint
from hotops.pq._sums import Tally

each_metric = pytest.mark.parametrize("metric", ["l2", "cosine"])


def blobs(groups=40, rows=3000, width=9, spread=0.02, seed=0):
    random = np.random.default_rng(seed)
    members = random.integers(groups, size=rows)
    values = random.normal(size=(groups, width))[members]
    return np.float32(values + spread * random.normal(size=values.shape)), members


def unit(rows):
    rows = np.float64(rows)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def true_distances(rows, centers, metric="l2"):
    if metric == "cosine":
        return 1 - unit(rows) @ unit(centers).T
    return np.square(np.float64(rows)[:, None] - centers).sum(2)


def same_partition(labels, members):
    return len(set(zip(labels, members, strict=True))) == len(set(labels)) == len(set(members))


@pytest.mark.parametrize("seed", range(12))
def test_labels_equal_brute_force_on_data_full_of_ties(device, seed):
    random = np.random.default_rng(seed)
    count, width = random.integers(50, 600), random.integers(1, 20)
    rows = random.integers(random.integers(2, 5), size=(count, width)).astype(np.float32)
    kmeans = KMeans(int(random.integers(1, 50)), int(seed % 4), seed=seed).fit(rows, device=device)
    distances = pq_oracle.squared_distances(rows, kmeans.cluster_centers_)
    labels, nearest = kmeans.predict(rows, return_distances=True, device=device)
    assert_same(labels, np.int32(distances.argmin(1)))
    assert_same(nearest, distances.min(1))
    assert_same(kmeans.labels_, labels)
    assert_same(kmeans.cluster_sizes_, np.bincount(labels, minlength=kmeans.k))
    assert kmeans.inertia_ == float(sum(map(Fraction, nearest.tolist())))
    assert_same(kmeans.transform(rows, device=device), np.sqrt(distances))
    assert kmeans.score(rows, device=device) == -kmeans.inertia_


@each_metric
def test_an_iteration_moves_each_centre_to_its_mean(device, metric):
    rows = blobs(spread=0.7)[0]
    before = KMeans(25, 2, metric=metric).fit(rows, device=device)
    after = KMeans(25, 3, metric=metric).fit(rows, device=device)
    points = unit(rows) if metric == "cosine" else np.float64(rows)
    means = np.stack([points[before.labels_ == label].mean(0) for label in range(25)])
    expected = unit(means) if metric == "cosine" else means
    np.testing.assert_allclose(after.cluster_centers_, expected, rtol=2e-7, atol=3e-8)
    assert after.cluster_centers_.dtype == np.float32
    assert after.history_[-1].inertia == pytest.approx(before.inertia_, rel=1e-6)
    distances = true_distances(rows, after.cluster_centers_, metric)
    assert after.inertia_ == pytest.approx(distances.min(1).sum(), rel=1e-6)
    assert after.inertia_ < before.inertia_


@each_metric
@pytest.mark.parametrize("groups", [2, 7, 150])
def test_the_start_finds_every_separate_group(device, metric, groups):
    rows, members = blobs(groups, spread=0.003)
    kmeans = KMeans(groups, metric=metric).fit(rows, device=device)
    assert same_partition(kmeans.labels_, members)
    assert (kmeans.stop_reason_, kmeans.n_iter_) == ("tolerance", 2)


@each_metric
def test_the_bits_depend_on_nothing_but_the_data_and_the_seed(device, code_path, metric):
    rows = counts(1500)
    expected = KMeans(30, 4, metric=metric).fit(rows, device="cpu")
    forms = [
        (rows.astype(np.float64), {}),
        (np.asfortranarray(rows.astype(np.float16)), {"batch_size": 211}),
        (torch.from_numpy(rows).to(device, torch.bfloat16), {"memory_budget": 1 << 20}),
        (lambda: iter(np.array_split(rows.astype(np.int64), 7)), {}),
    ]
    threads = torch.get_num_threads()
    try:
        for count, (data, options) in enumerate(forms, 1):
            torch.set_num_threads(count)
            actual = KMeans(30, 4, metric=metric).fit(data, device=device, **options)
            assert_same_fit(actual, expected)
            assert_same(actual.labels_, expected.labels_)
    finally:
        torch.set_num_threads(threads)
    other = KMeans(30, 4, metric=metric, seed=1).fit(rows, device=device)
    assert other.inertia_ != expected.inertia_


def test_held_rows_give_the_bits_of_streamed_ones(device):
    """Held rows move between the sums, of which a placeholder makes two for each value."""
    rows = blobs(spread=0.7)[0]
    rows[::7, 2] = 1e14
    chunks = torch.from_numpy(rows).to(device).split(999)
    held = KMeans(25, 6).fit(rows, device=device, batch_size=700)
    assert_same_fit(KMeans(25, 6).fit(chunks, device=device), held)
    assert held.n_iter_ == 6


def test_float32_rows_are_held_without_a_copy(monkeypatch):
    holds, assigner = [], _train_float_kmeans.Assigner

    def watched(stream):
        holds.append(assigner(stream).holds_rows)
        return assigner(stream)

    monkeypatch.setattr(_train_float_kmeans, "Assigner", watched)
    rows = np.tile(blobs(width=64)[0], (20, 1))
    for data, metric in (rows, "l2"), (rows, "cosine"), (np.asfortranarray(rows), "l2"):
        KMeans(3, 0, metric=metric).fit(data, device="cpu", memory_budget=9 * rows.size)
    assert holds == [True, False, False]


def test_fit_transform_fills_out_and_refuses_a_bad_one_before_the_fit(device):
    rows, kmeans = blobs(rows=100)[0], KMeans(3)
    with pytest.raises(ValueError, match=r"out of shape \[rows, 3\]"):
        kmeans.fit_transform(rows, out=np.empty((100, 4), np.float32))
    assert not kmeans.is_trained
    out = np.empty((100, 3), np.float32)
    assert kmeans.fit_transform(rows, out=out, device=device) is out
    assert_same(out, kmeans.transform(rows, device=device))


def test_cosine_ignores_the_rows_lengths(device):
    rows = blobs(spread=0.5)[0]
    scaled = rows * 2.0 ** np.random.default_rng(0).integers(-700, 700, (len(rows), 1))
    fits = [KMeans(20, 3, metric="cosine").fit(x, device=device) for x in (rows, scaled)]
    assert_same_fit(*fits)


def test_rows_that_cancel_keep_their_centre(device):
    kmeans = KMeans(1, metric="cosine").fit(np.array([[1, 0], [-1, 0]]), device=device)
    assert np.abs(kmeans.cluster_centers_).tolist() == [[1, 0]]
    assert kmeans.inertia_ == 2


@pytest.mark.parametrize("k", [12, 20])
def test_rare_rows_that_the_sample_misses_get_the_empty_clusters(device, monkeypatch, k):
    monkeypatch.setattr(_train_float_kmeans, "sample_size", lambda count: 16)
    rows = np.full((3000, 3), 0.1, np.float32)
    rows[::280] = np.random.default_rng(0).normal(size=(11, 3)) * [1, 1e-9, 1]
    kmeans = KMeans(k, tol=0).fit(rows, device=device)
    assert kmeans.history_[0].empty_clusters >= k - 3
    assert kmeans.inertia_ == 0
    assert np.count_nonzero(kmeans.cluster_sizes_) == 12
    assert kmeans.stop_reason_ == "tolerance"
    assert_same_fit(KMeans(k, tol=0).fit(rows, device="cpu", batch_size=77), kmeans)


def test_a_huge_placeholder_leaves_the_other_means_exact(device):
    rows, members = blobs(5)
    rows[members == 0, 2] = 1e14
    kmeans = KMeans(5).fit(rows, device=device)
    assert same_partition(kmeans.labels_, members)
    means = [np.float64(rows[kmeans.labels_ == label]).mean(0) for label in range(5)]
    np.testing.assert_allclose(kmeans.cluster_centers_, means, rtol=2e-7, atol=1e-9)


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x + 1e9,
        lambda x: x * 1e-30,
        lambda x: np.float32(x * 1e-30),
        lambda x: x * 1e60,
        lambda x: np.float32(x * 1e16),
        lambda x: np.int64(x * 50) + 1_700_000_000_000,
    ],
)
def test_data_that_float32_cannot_hold_is_rescaled(device, tmp_path, move):
    rows, members = blobs(10, 1000)
    rows = move(np.float64(rows))
    kmeans = KMeans(10).fit(rows, device=device)
    assert same_partition(kmeans.labels_, members)
    kmeans.save(tmp_path / "model")
    labels, distances = KMeans.load(tmp_path / "model").predict(rows, return_distances=True)
    assert_same(labels, kmeans.labels_)
    assert distances.dtype == kmeans.cluster_centers_.dtype == np.float64
    expected = true_distances(rows, kmeans.cluster_centers_).min(1)
    np.testing.assert_allclose(distances, expected, rtol=1e-4)
    assert kmeans.inertia_ == pytest.approx(expected.sum(), rel=1e-5, abs=0)
    np.testing.assert_allclose(kmeans.transform(rows).min(1) ** 2, distances, rtol=1e-6)
    assert kmeans.history_[-1].inertia == pytest.approx(kmeans.inertia_, rel=1e-4, abs=0)


@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_a_dead_column_leaves_embeddings_in_float32(device, tmp_path, metric):
    rows, members = blobs(10, 1000)
    rows[:, 3] *= 1e-33
    kmeans = KMeans(10, metric=metric).fit(rows, device=device)
    assert same_partition(kmeans.labels_, members)
    kmeans.save(tmp_path / "model")
    imported = KMeans(10, metric=metric)
    imported.cluster_centers_ = kmeans.cluster_centers_
    for model in kmeans, KMeans.load(tmp_path / "model"), imported:
        labels, distances = model.predict(rows, return_distances=True, device=device)
        assert_same(labels, kmeans.labels_)
        assert distances.dtype == model.cluster_centers_.dtype == np.float32


def test_centres_that_differ_only_in_a_tiny_column_stay_apart(device):
    rows = np.float32([[1, 1e-30 * (row % 4)] for row in range(40)])
    kmeans = KMeans(4).fit(rows, device=device)
    assert same_partition(kmeans.labels_, np.arange(40) % 4)
    kmeans.cluster_centers_ = rows[:4]
    assert kmeans.predict(rows, device=device).tolist() == [0, 1, 2, 3] * 10


def test_rows_that_no_rescaling_keeps_apart_are_refused(device):
    rows = np.random.default_rng(0).normal(size=(600, 2))
    rows[::2] += 1e12
    with pytest.raises(ValueError, match="float32 would merge distinct rows"):
        KMeans(20).fit(rows, device=device)


@each_metric
@pytest.mark.parametrize(("m", "offset"), [(4, 0), (5, 0), (4, 1e10)])
def test_codes_stand_for_their_decoded_vectors(device, tmp_path, metric, m, offset):
    rows = counts(800) + offset
    encoder = PQEncoder(16, m, 2).fit(rows, verbose=0, device=device)
    codes = encoder.transform(rows, verbose=0, device=device)
    decoded = encoder.inverse_transform(codes, round=False, device=device)
    kmeans = KMeans(20, 4, metric=metric, encoder=encoder).fit(codes, device=device)
    plain = KMeans(20, 4, metric=metric).fit(decoded, device=device)
    assert_same(kmeans.labels_, plain.labels_)
    np.testing.assert_allclose(
        kmeans.cluster_centers_ - offset, plain.cluster_centers_ - offset, atol=1e-5
    )
    kmeans.save(tmp_path / "model")
    assert_same(KMeans.load(tmp_path / "model").predict(codes, device=device), plain.labels_)


def test_float_centres_fit_codes_better_than_coded_centres():
    floats = KMeans(40, encoder=small_encoder()).fit(small_codes(), device="cpu")
    coded = PQKMeans(small_encoder(), 40).fit(small_codes(), device="cpu")
    assert floats.inertia_ < 0.9 * coded.inertia_


@each_metric
def test_a_model_survives_saving_and_copying(tmp_path, metric):
    rows = counts(500)
    kmeans = KMeans(9, 3, metric=metric, seed=5).fit(rows, device="cpu")
    kmeans.save(tmp_path / "model")
    loaded = KMeans.load(tmp_path / "model")
    for twin in (loaded, pickle.loads(pickle.dumps(kmeans)), copy.deepcopy(kmeans)):
        assert twin.get_params() == kmeans.get_params()
        assert_same_fit(twin, kmeans)
        assert_same(twin.predict(rows, device="cpu"), kmeans.labels_)
    other = "l2" if metric == "cosine" else "cosine"
    assert_same(kmeans.set_params(metric=other).predict(rows, device="cpu"), kmeans.labels_)


@each_metric
def test_a_stopped_fit_resumes(device, tmp_path, monkeypatch, metric):
    rows, path = blobs(spread=0.7)[0], tmp_path / "checkpoint"
    expected = KMeans(30, 6, metric=metric).fit(rows, device="cpu")
    save = Checkpoint.save

    def save_and_stop(self, state, arrays):
        save(self, state, arrays)
        if len(state["history"]) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save", save_and_stop)
    kmeans = KMeans(30, 6, metric=metric)
    with pytest.raises(KeyboardInterrupt):
        kmeans.fit(rows, device="cpu", checkpoint=path)
    assert not kmeans.is_trained
    assert_same_fit(kmeans.fit(rows, device=device, checkpoint=path), expected)
    with pytest.raises(ValueError, match="the checkpoint has seed = 0"):
        KMeans(30, 6, metric=metric, seed=1).fit(rows, device=device, checkpoint=path)
    rows[1234, 5] *= 0.99
    with pytest.raises(ValueError, match="other data"):
        kmeans.fit(rows, device=device, checkpoint=path)


@each_metric
def test_centres_from_elsewhere(device, metric):
    rows, centers = blobs()[0], np.random.default_rng(1).normal(size=(7, 9))
    kmeans = KMeans(7, metric=metric)
    kmeans.cluster_centers_ = centers
    out = np.empty(len(rows), np.int32), np.empty(len(rows), np.float32)
    kmeans.predict(rows, return_distances=True, out=out, device=device)
    expected = true_distances(rows, centers, metric)
    assert_same(out[0], np.int32(expected.argmin(1)))
    np.testing.assert_allclose(out[1], expected.min(1), rtol=1e-5)
    all_distances = kmeans.transform(rows, device=device, batch_size=999)
    np.testing.assert_allclose(all_distances ** (2 if metric == "l2" else 1), expected, rtol=1e-5)
    kmeans.cluster_centers_[0] = rows[5]
    assert kmeans.predict(rows[5:6], device=device) == [0]
    assert kmeans.predict(rows[:0], device=device).shape == (0,)


@pytest.mark.parametrize(
    ("metric", "value", "message"),
    [
        ("l2", np.nan, "row 70 of X holds (nan|NaN)"),
        ("l2", np.inf, "row 70 of X holds (inf|NaN)"),
        ("cosine", np.nan, "row 70 of X holds NaN or infinity"),
        ("cosine", 0, "row 70 of X holds only zeros"),
    ],
)
def test_a_bad_row_is_named(device, metric, value, message):
    rows = blobs(rows=100)[0]
    kmeans = KMeans(3, metric=metric).fit(rows, device=device)
    rows[70] = value
    for call in (kmeans.fit, kmeans.predict, kmeans.score, kmeans.transform):
        with pytest.raises(ValueError, match=message):
            call(rows, device=device, batch_size=32)


def _set_centers(centers, metric="l2"):
    kmeans = KMeans(2, metric=metric)
    kmeans.cluster_centers_ = centers
    return kmeans


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: KMeans(0), "expected k"),
        (lambda: KMeans(2, metric="dot"), "expected metric"),
        (lambda: KMeans(5).fit(np.ones((4, 2))), "at least k = 5 rows to fit on, but got 4"),
        (lambda: KMeans(2).predict(np.ones((4, 2))), "must be trained first"),
        (lambda: KMeans(2, encoder=PQEncoder()).fit(np.ones((4, 8), int)), "must be trained"),
        (lambda: KMeans(2).fit_predict(np.eye(4), out=np.empty(3, np.int32)), "out has 3 rows"),
        (lambda: _set_centers(np.eye(2)).predict(np.eye(3)), "2 columns, but got 3"),
        (lambda: _set_centers(np.eye(3)), r"with k = 2, but got \[3, 3\]"),
        (lambda: _set_centers([[1], [np.nan]]), "row 1 of cluster_centers_ holds NaN"),
        (lambda: _set_centers([[1], [0]], "cosine").predict([[1]]), "centre 1 holds only zeros"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("k", [7, 9000])
def test_the_sum_of_distances_is_exact(device, k):
    values = (torch.rand(20_000) * 2.0 ** torch.randint(-160, 120, (20_000,)).double()).float()
    labels = torch.randint(k, values.shape, dtype=torch.int32)
    tally = Tally(k, torch.device(device))
    for part in zip(labels.to(device).split(17_000), values.to(device).split(17_000), strict=True):
        tally.add(*part)
    assert tally.inertia() == math.fsum(values.tolist())
    assert tally.sizes.tolist() == labels.bincount(minlength=k).tolist()
    assert tally.exact_matches.tolist() == labels[values == 0].bincount(minlength=k).tolist()


@pytest.mark.parametrize(("name", "array"), [("sift10k", "vectors"), ("mqn", "fingerprints")])
def test_the_error_on_real_data_is_within_1_percent_of_scikit_learns(device, data_dir, name, array):
    cluster = pytest.importorskip("sklearn.cluster")
    rows = np.load(data_dir / "pq" / f"{name}.npz")[array][:6000]
    # Either side's error varies by 0.3% from seed to seed, so this compares their sums.
    peers = (cluster.KMeans(64, n_init=1, max_iter=10, random_state=seed) for seed in range(8))
    theirs = sum(peer.fit(np.float32(rows)).inertia_ for peer in peers)
    ours = sum(KMeans(64, 10, seed=seed).fit(rows, device=device).inertia_ for seed in range(8))
    assert ours < 1.01 * theirs
