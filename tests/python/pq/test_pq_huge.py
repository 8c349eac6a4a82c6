"""Each PQ kernel on more than 2^31 elements."""

import pq_oracle
import pytest
import torch

import hotops  # noqa: F401  (defines the ops)
from huge_tensors import assert_repeats, repeated, repeats_past

ops = torch.ops.hotops
PERIOD = 1021
AMPLE_BYTES = 1 << 34


def random_codes(count, m, k):
    return torch.randint(k, (count, m), dtype=torch.uint8)


def search(device, codewords, centers, method, codes):
    tensors = codewords.to(device), centers.to(device)
    return torch.classes.hotops._PqIndex(*tensors, method, AMPLE_BYTES).search(codes)


def test_encode(device, limit):
    rows, codewords = random_codes(PERIOD, 3, 256), 255 * torch.rand(3, 19, 1)
    repeats = repeats_past(limit, rows)
    results = ops._pq_encode(repeated(rows, repeats, device), codewords.to(device))
    expected = pq_oracle.encode(rows.numpy(), codewords.numpy())
    for result, block in zip(results, expected, strict=True):
        assert_repeats(result, block, repeats)


def test_decode(device, limit):
    codes, codewords = random_codes(PERIOD, 3, 19), torch.randn(3, 19, 1)
    repeats = repeats_past(limit, codes)
    vectors = ops.pq_decode(repeated(codes, repeats, device), codewords.to(device))
    assert_repeats(vectors, pq_oracle.decode(codes.numpy(), codewords.numpy()), repeats)


def test_residuals(device, limit):
    rows, codes = random_codes(PERIOD, 3, 256), random_codes(PERIOD, 3, 256)
    codewords, scales = 255 * torch.rand(3, 256, 1), torch.full((3,), 1024.0).double()
    repeats = repeats_past(limit, rows)
    sums = torch.zeros(3, 256, 2, dtype=torch.int64, device=device)
    huge = repeated(rows, repeats, device), repeated(codes, repeats, device)
    ops._pq_add_residuals(*huge, codewords.to(device), scales.to(device), sums)
    expected = pq_oracle.residual_sums(*(x.numpy() for x in (rows, codes, codewords, scales)))
    assert sums.tolist() == (expected * repeats).tolist()


def test_counting_many_codes(device, limit):
    codes, labels = random_codes(PERIOD, 3, 256), torch.randint(50, (PERIOD,), dtype=torch.int32)
    repeats = repeats_past(limit, codes)
    histogram = torch.zeros(50, 3, 256, dtype=torch.int64, device=device)
    huge = repeated(codes, repeats, device), repeated(labels, repeats, device)
    ops._pq_count_codes(*huge, 0, histogram)
    expected = pq_oracle.histogram(codes.numpy(), labels.numpy(), 50, 256)
    assert histogram.tolist() == (expected * repeats).tolist()


def test_counting_into_a_huge_histogram_and_updating_its_centres(device, limit):
    centers, m, k = 7, 3, 256
    codes, labels = random_codes(19, m, k), torch.randint(centers, (19,), dtype=torch.int32)
    counts = torch.from_numpy(pq_oracle.histogram(codes.numpy(), labels.numpy(), centers, k)).int()
    repeats = repeats_past(limit, counts)
    firsts = centers * torch.arange(repeats, dtype=torch.int32, device=device)
    all_labels = (firsts[:, None] + labels.to(device)).flatten()
    histogram = torch.zeros(centers * repeats, m, k, dtype=torch.int32, device=device)
    ops._pq_count_codes(repeated(codes, repeats, device), all_labels, 0, histogram)
    assert_repeats(histogram, counts, repeats)

    tables, old = pq_oracle.tables(torch.randn(m, k, 2).numpy()), random_codes(centers, m, k)
    updated = ops._pq_update_centers(
        histogram, torch.from_numpy(tables).to(device), repeated(old, repeats, device)
    )
    assert_repeats(updated, pq_oracle.updated_centers(counts.numpy(), tables, old.numpy()), repeats)


def test_the_largest_tables(device, limit):
    """The most subspaces that an op takes make exactly 2^31 entries."""
    codewords = torch.randn(limit // 256**2, 256, 1)
    tables = ops._pq_tables(codewords.to(device))
    assert tables[[0, -1]].tolist() == pq_oracle.tables(codewords[[0, -1]].numpy()).tolist()


def test_row_keys(device, limit):
    keys = ops._pq_row_keys(torch.empty(0, device=device), 5, limit + PERIOD, 3, 1)
    expected = ops._pq_row_keys(torch.empty(0), 5 + limit - PERIOD, 2 * PERIOD, 3, 1)
    assert torch.equal(keys[-2 * PERIOD :].cpu(), expected)


def test_seeding(device, limit):
    count, width, k = 5003, 19, 3
    m = limit // (count * width) + 3
    pieces = torch.randn(m, count, width, device=device)
    arguments = pieces, pieces.new_zeros(m, k, width), pieces.new_zeros(m, k, dtype=torch.bool)
    codewords = ops._pq_seed(*arguments, 5, 0)
    expected = ops._pq_seed(*(x[-2:].cpu() for x in arguments), 5, 0, m - 2)
    assert torch.equal(codewords[-2:].cpu(), expected)


# On a GPU, "dense" scans 100 centres and scores 300 on the tensor cores.
@pytest.mark.parametrize(
    ("method", "count", "m"),
    [("tree", 100, 1), ("tree", 100, 17), ("dense", 100, 1), ("dense", 300, 3)],
)
def test_searching_for_many_codes(device, limit, method, count, m):
    codewords = torch.randn(m, 256, 2)
    centers, codes = random_codes(count, m, 256), random_codes(PERIOD, m, 256)
    repeats = repeats_past(limit, codes)
    results = search(device, codewords, centers, method, repeated(codes, repeats, device))
    expected = pq_oracle.assign(codes.numpy(), codewords.numpy(), centers.numpy())
    for result, block in zip(results, expected, strict=True):
        assert_repeats(result, block, repeats)


@pytest.mark.parametrize("method", ["tree", "dense"])
def test_searching_a_huge_index(device, limit, method):
    """On a GPU, the tree's bounds and the decoded centres each have more than 2^31 values."""
    count, m = (300, 20) if device == "cpu" else (1_000_000, 520)
    codewords, centers = torch.randn(m, 256, 5), random_codes(count, m, 256)
    # Random centres lie far apart, so one other code doesn't change which is nearest.
    nearest = torch.randint(count, (PERIOD,), dtype=torch.int32)
    codes = centers[nearest]
    codes[:, -1] = random_codes(PERIOD, 1, 256)[:, 0]
    labels, distances = search(device, codewords, centers, method, codes.to(device))
    table = torch.from_numpy(pq_oracle.tables(codewords[-1:].numpy())[0])
    assert torch.equal(labels.cpu(), nearest)
    assert torch.equal(distances.cpu(), table[codes[:, -1].long(), centers[nearest, -1].long()])
