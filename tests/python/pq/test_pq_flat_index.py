"""The flat index, and the other steps of k-means on vectors, against brute force."""

import numpy as np
import pq_oracle
import pytest
import torch
from pq_samples import assert_same

import hotops  # noqa: F401  (defines the index)

Index = torch.classes.hotops._FlatIndex
ops = torch.ops.hotops
AMPLE_BYTES = 1 << 30


def check_search(device, vectors, rows, counts=(1, 3), scratch_bytes=AMPLE_BYTES):
    vectors, rows = np.float32(vectors), np.float32(rows)
    distances = pq_oracle.squared_distances(rows, vectors)
    order = distances.argsort(1, kind="stable")
    # A radius that is itself a distance, so that pairs lie right on the border.
    radius = np.sort(distances, None)[min(2 * len(rows), distances.size - 1)]
    queries = torch.as_tensor(rows, device=device)
    for method in ("auto", "matmul"):
        index = Index(torch.as_tensor(vectors, device=device), method, scratch_bytes)
        for count in {min(count, len(vectors)) for count in counts}:
            labels, nearest = index.nearest(queries, count)
            assert_same(labels, np.int32(order[:, :count]))
            assert_same(nearest, np.take_along_axis(distances, order[:, :count], 1))
        assert_same(index.assign(index.prepare(queries))[0], np.int32(order[:, 0]))
        expected = np.nonzero(distances <= radius)
        found = index.within(queries, float(radius))
        for actual, wanted in zip(found, (*expected, distances[expected]), strict=True):
            assert_same(actual, wanted)


def problem(kind, vectors, rows, width, seed):
    random = np.random.default_rng(seed)
    shape = (vectors + rows, width)
    values = random.normal(size=shape)
    if kind == "ties":
        values = random.integers(3, size=shape)
    elif kind == "near ties":  # They differ by about one rounding of the exact distance.
        values = random.integers(2, size=shape) + 1e-7 * values
    elif kind == "far groups":
        values += 1e4 * random.normal(size=(3, width))[random.integers(3, size=len(values))]
    elif kind == "all scales":
        values *= 10.0 ** random.uniform(-25, 15, (len(values), 1))
    elif kind == "one large column":
        values[:, 0] *= 1e4
    elif kind == "tiny":
        values *= 1e-22
    elif kind == "huge":
        values = np.sign(values) * 0.999 * np.sqrt(np.finfo(np.float32).max / width) / 4
    return values[:vectors], values[vectors - min(vectors, 5) :]


KINDS = [
    *("normal", "ties", "near ties", "far groups", "all scales", "one large column"),
    *("tiny", "huge"),
]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(6))
def test_random_problems(device, code_path, kind, seed):
    random = np.random.default_rng([seed, KINDS.index(kind)])
    vectors, rows, width = np.exp(random.uniform(0, np.log([700, 450, 200]))).astype(int)
    check_search(device, *problem(kind, vectors, rows, width, seed))


@pytest.mark.parametrize(("vectors", "rows", "width"), [(9000, 30, 33), (70, 20, 5001)])
def test_more_vectors_than_the_cache_holds(device, vectors, rows, width):
    check_search(device, *problem("normal", vectors, rows, width, 0), counts=(1, 40))


@pytest.mark.parametrize("kind", sorted(set(KINDS) - {"tiny"}))  # The CPU is slow at subnormals.
def test_many_tiles_of_rows_and_vectors(cuda, kind):
    """The CPU's index is the oracle here, as brute force would take too long."""
    vectors, rows = (torch.tensor(x).float() for x in problem(kind, 8500, 1500, 136, 0))
    on_cpu = Index(vectors, "auto", AMPLE_BYTES)
    radius = float(on_cpu.nearest(rows, 2)[1][:, 1].quantile(0.1))
    for scratch_bytes in (AMPLE_BYTES, 1 << 20 if kind == "normal" else 1 << 25):
        index = Index(vectors.to(cuda), "auto", scratch_bytes)
        for method, argument in [("nearest", 1), ("nearest", 17), ("within", radius)]:
            found = getattr(index, method)(rows.to(cuda), argument)
            for actual, wanted in zip(found, getattr(on_cpu, method)(rows, argument), strict=True):
                assert_same(actual, wanted)


@pytest.mark.parametrize("scale", [1e-19, 1, 1e14])
@pytest.mark.parametrize(("k", "width"), [(300, 5), (1000, 128), (500, 1001), (17_000, 24)])
def test_close_vectors_in_groups_far_from_the_origin(cuda, k, width, scale):
    """Their rows are searched again in crowds. Exact distances to all vectors are the oracle."""
    groups = 30 * torch.randn(7, width, device=cuda)
    vectors, rows = (
        (groups[torch.randint(7, (count,))] + spread * torch.randn(count, width, device=cuda))
        * scale
        for count, spread in [(k, 0.05), (5000, 1)]
    )
    vectors[::9] = vectors[1]
    distances = ops._pq_all_distances(rows, vectors)
    labels, nearest = Index(vectors, "auto", AMPLE_BYTES).nearest(rows, 1)
    assert_same(labels[:, 0].long(), distances.argmin(1))
    assert_same(nearest[:, 0], distances.amin(1))


@pytest.mark.parametrize("copies", [9, 40, 300])
def test_crowds_of_few_rows(cuda, copies):
    """Each has a bunch of vectors that are nearly equal."""
    bunches = torch.randn(60, 70, device=cuda)
    vectors = bunches.repeat(copies, 1) * (1 + 1e-6 * torch.randn(60 * copies, 70, device=cuda))
    rows = bunches[(60 * torch.rand(200) ** 3).long()] + 0.1 * torch.randn(200, 70, device=cuda)
    labels, _ = Index(vectors, "auto", AMPLE_BYTES).nearest(rows, 1)
    assert_same(labels[:, 0].long(), ops._pq_all_distances(rows, vectors).argmin(1))


def test_prepared_rows_suit_any_index(device, code_path):
    vectors, rows = (
        torch.tensor(x, device=device).float() for x in problem("ties", 300, 200, 9, 0)
    )
    first = Index(vectors[:10] + 5, "auto", 1 << 14)
    prepared = first.prepare(rows)
    distances = pq_oracle.squared_distances(rows.cpu().numpy(), vectors.cpu().numpy())
    for index in first.with_vectors(vectors), Index(vectors, "auto", AMPLE_BYTES):
        labels, nearest = index.assign(prepared)
        assert_same(labels, np.int32(distances.argmin(1)))
        assert_same(nearest, distances.min(1))


def test_vectors_that_are_all_equal(device):
    check_search(device, np.ones((300, 7)), np.arange(200 * 7).reshape(200, 7) % 3)


@pytest.mark.parametrize("width", [64, 1024])
def test_roundings_that_all_point_the_same_way(device, width):
    """Equal values are all rounded alike, which is the worst case for the bounds."""
    random = np.random.default_rng(0)
    signs = np.where(random.random((200, width)) < 0.02, -1, 1)
    vectors = signs * random.uniform(0.999, 1.001, (200, 1))
    vectors[:, 0] = random.uniform(1, 2, 200)
    vectors = np.concatenate([vectors, -vectors, np.zeros((100, width))])
    check_search(device, vectors, vectors[:100] * random.uniform(0.9, 1.1, (100, 1)))


def test_a_small_scratch_changes_nothing(device):
    check_search(device, *problem("ties", 50, 40, 9, 0), scratch_bytes=1)


def test_autocast_and_deterministic_mode_change_nothing(device):
    torch.use_deterministic_algorithms(True)
    try:
        with torch.autocast(device):
            check_search(device, *problem("near ties", 100, 100, 20, 0))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("method", ["auto", "matmul"])
@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -1e19])
def test_an_unusable_row_is_infinitely_far(device, method, value):
    vectors = torch.randn(40, 5, device=device)
    rows = vectors[:3].clone()
    rows[1, 2] = value
    index = Index(vectors, method, AMPLE_BYTES)
    labels, distances = index.nearest(rows, 1)
    assert labels.tolist() == [[0], [0], [2]]
    assert distances.tolist() == [[0], [torch.inf], [0]]
    assert index.nearest(rows, 2)[1][1].tolist() == [torch.inf] * 2
    assert index.within(rows, torch.inf)[0].unique().tolist() == [0, 2]
    with pytest.raises(ValueError, match="expected vectors of numbers up to"):
        Index(rows, method, AMPLE_BYTES)


@pytest.mark.parametrize("method", ["auto", "matmul"])
def test_any_layout_and_no_rows(device, method):
    vectors = torch.randint(9, (6, 50), device=device).T[::2]
    index = Index(vectors, method, AMPLE_BYTES)
    assert index.nearest(vectors.half(), 1)[1].count_nonzero() == 0
    for count in (1, 2):
        assert [x.shape for x in index.nearest(vectors[:0], count)] == [(0, count)] * 2
    assert [len(x) for x in index.within(vectors[:0], 1.0)] == [0] * 3


def test_rows_at_any_address(device):
    vectors = torch.randn(50, 8, device=device)
    rows = torch.cat([vectors[0, :1], vectors.flatten()])[1:].view(50, 8)
    labels, distances = Index(rows, "auto", AMPLE_BYTES).nearest(rows, 1)
    assert (labels[:, 0].tolist(), distances.count_nonzero()) == (list(range(50)), 0)


def test_the_index_keeps_its_own_vectors(device):
    vectors = torch.eye(4, device=device)
    index = Index(vectors, "auto", AMPLE_BYTES)
    rows = vectors.clone()
    vectors.zero_()
    assert index.nearest(rows, 1)[1].count_nonzero() == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: Index(x[:0], "auto", 1), "the number of vectors from 1"),
        (lambda x: Index(x[0], "auto", 1), "of shape"),
        (lambda x: Index(x, "tree", 1), "'auto' or 'matmul'"),
        (lambda x: Index(x, "auto", 1).nearest(x, 5), "count from 1 to 4"),
        (lambda x: Index(x, "auto", 1).nearest(x[:, 1:], 1), "rows of 3 columns"),
        (lambda x: Index(x, "auto", 1).with_vectors(x[:, 1:]), "vectors of 3 columns"),
        (lambda x: Index(x, "auto", 1).assign(Index(x.T, "auto", 1).prepare(x.T)), "of 3 columns"),
        (lambda x: Index(x, "auto", 1).within(x, torch.nan), "a radius of 0 or more"),
    ],
)
def test_bad_arguments_are_named(device, call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(4, 3, device=device))


@pytest.mark.parametrize("width", [1, 7, 8, 111])
def test_normalising(device, code_path, width):
    rows = torch.randn(50, width) * 10.0 ** torch.linspace(-36, 36, 50)[:, None]
    unit = ops._pq_normalize(rows.to(device)).cpu()
    expected = rows.double() / rows.double().norm(dim=1, keepdim=True)
    torch.testing.assert_close(unit.double(), expected, rtol=2**-23, atol=0)
    assert_same(unit, ops._pq_normalize(rows))
    for scale in (1.0, 2.0**-850, 2.0**850):
        assert_same(ops._pq_normalize(rows.to(device).double() * scale), unit)


def test_a_row_without_a_direction_gets_a_nan(device):
    rows = torch.tensor([[0, 0], [1, torch.inf], [torch.nan, 1], [0, 2]], device=device)
    assert ops._pq_normalize(rows).isnan().any(1).tolist() == [True, True, True, False]


@pytest.mark.parametrize(
    ("rows", "width", "k"), [(0, 3, 11), (19, 1, 11), (3001, 137, 11), (999, 2, 17_000)]
)
def test_the_clusters_sums(device, code_path, rows, width, k):
    values, labels = torch.randn(rows, width), torch.randint(k, (rows,), dtype=torch.int32)
    scales = 2.0 ** torch.randint(48, (width,)).double()
    sums = torch.ones(k, width, dtype=torch.int64)
    expected = sums.index_add(0, labels, (values * scales).round().long())
    old_labels = torch.where(torch.rand(rows) < 0.3, labels.flip(0), labels)
    values, labels, old_labels, scales, sums = (
        x.to(device) for x in (values, labels, old_labels, scales, sums)
    )
    moved = sums.clone()
    ops._pq_add_to_clusters(values, labels, None, scales, sums)
    assert_same(sums, expected)
    ops._pq_add_to_clusters(values, old_labels, None, scales, moved)
    ops._pq_add_to_clusters(values, labels, old_labels, scales, moved)
    assert_same(moved, expected)
