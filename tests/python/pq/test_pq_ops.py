"""The encoder's and the centre update's ops, against brute force."""

import numpy as np
import pq_oracle
import pytest
import torch

import hotops.pq  # noqa: F401  (registers the fake kernels)

ops = torch.ops.hotops

# m, k and the piece width. 130 is more than the GPU keeps in shared memory.
SHAPES = [(1, 1, 1), (6, 256, 7), (5, 19, 1), (3, 100, 24), (2, 33, 130), (37, 16, 2)]
DTYPES = [torch.uint8, torch.int16, torch.float16, torch.bfloat16, torch.float32, torch.float64]


def on(device, *tensors):
    return [tensor.to(device) for tensor in tensors]


def assert_same(tensor, array):
    np.testing.assert_array_equal(tensor.numpy(force=True), array, strict=True)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("tied", [False, True])
def test_encode_equals_brute_force(device, code_path, shape, tied):
    m, _, width = shape
    draw = (lambda size: torch.randint(3, size).float()) if tied else torch.randn
    rows, codewords = draw((989, m * width)), draw(shape)
    codes, errors = ops._pq_encode(*on(device, rows, codewords))
    expected_codes, expected_errors = pq_oracle.encode(rows.numpy(), codewords.numpy())
    assert_same(codes, expected_codes)
    assert_same(errors, expected_errors)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_encode_reads_any_dtype_and_strides(device, dtype):
    low = -900 if dtype.is_signed else 0
    rows = torch.empty(25, 223, dtype=torch.float64).uniform_(low, 255).to(dtype)
    codewords = torch.empty(4, 50, 3).uniform_(low, 255)
    strided_codewords = codewords.to(device).mT.contiguous().mT
    codes, errors = ops._pq_encode(rows.to(device).T[1::2, 1::2], strided_codewords)
    expected = pq_oracle.encode(rows.T[1::2, 1::2].float().numpy(), codewords.numpy())
    assert_same(codes, expected[0])
    assert_same(errors, expected[1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_is_read_exactly(device, dtype):
    rows = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    codewords = torch.full((1, 1, 1), 2.0**-26)
    _, errors = ops._pq_encode(*on(device, rows, codewords))
    expected = (rows.float() - codewords[0]).square().nan_to_num(torch.inf, torch.inf)
    assert_same(errors, expected.numpy())


def test_decode_gives_the_codewords(device):
    codewords = torch.randn(5, 19, 3)
    codes = torch.randint(19, (5, 111), dtype=torch.uint8).T
    expected = pq_oracle.decode(codes.numpy(), codewords.numpy())
    assert_same(ops.pq_decode(*on(device, codes, codewords)), expected)


def test_no_rows_give_no_results(device):
    codewords, centers = on(device, torch.randn(2, 4, 3), torch.zeros(1, 2, dtype=torch.uint8))
    codes = ops.pq_encode(torch.empty(0, 6, device=device), codewords)
    assert codes.shape == (0, 2)
    assert ops.pq_decode(codes, codewords).shape == (0, 6)
    assert [result.shape for result in ops.pq_assign(codes, codewords, centers)] == [(0,), (0,)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_tables_equal_brute_force(device, shape):
    codewords = torch.randn(shape)
    assert_same(ops._pq_tables(codewords.to(device)), pq_oracle.tables(codewords.numpy()))


def test_residuals_are_added_in_fixed_point(device):
    m, k, width, count = 3, 7, 5, 20_011
    rows, codewords = torch.randn(count, m * width), torch.randn(m, k, width)
    codes = torch.randint(k, (count, m), dtype=torch.uint8)
    scales = 2.0 ** torch.randint(15, 40, (m * width,), dtype=torch.float64)
    earlier = torch.randint(1000, (m, k, width + 1))
    sums = earlier.to(device, copy=True)
    ops._pq_add_residuals(*on(device, rows, codes, codewords, scales), sums)
    added = pq_oracle.residual_sums(*(x.numpy() for x in (rows, codes, codewords, scales)))
    assert_same(sums, earlier.numpy() + added)


def seed_all(pieces, k, seed=0):
    m, _, width = pieces.shape
    live = pieces.new_zeros((m, k), dtype=torch.bool)
    return ops._pq_seed(pieces, pieces.new_zeros(m, k, width), live, seed, 0)


@pytest.mark.parametrize("scale", [1e-18, 1.0, 1e15])
def test_seeding_finds_every_distinct_piece(device, code_path, scale):
    distinct = torch.randn(2, 20, 3) * scale
    pieces = distinct[:, torch.cat([torch.zeros(3000, dtype=torch.int64), torch.arange(20)])]
    codewords = seed_all(pieces.to(device), 25).cpu()
    for found, expected in zip(codewords, distinct, strict=True):
        assert torch.equal(found.unique(dim=0), expected.unique(dim=0))


def test_seeding_keeps_live_codewords_and_avoids_them(device):
    pieces = torch.arange(6.0).repeat(500).view(1, -1, 1)
    codewords = torch.tensor([9.0, 4, 0, 9, 1, 2]).view(1, 6, 1)
    seeded = ops._pq_seed(*on(device, pieces, codewords, codewords[..., 0] != 9), 0, 1).flatten()
    assert seeded.tolist() in ([3, 4, 0, 5, 1, 2], [5, 4, 0, 3, 1, 2])


def test_the_first_codeword_is_drawn_uniformly(device):
    pieces = torch.arange(4.0, device=device).repeat_interleave(700).expand(800, -1)[..., None]
    counts = seed_all(pieces, 1).flatten().long().bincount()
    assert counts.tolist() == pytest.approx([200] * 4, abs=50)


@pytest.mark.parametrize(("count", "width"), [(1, 2), (1000, 131), (5003, 7), (65536, 2)])
def test_seeding_has_the_same_bits_on_both_devices(cuda, count, width):
    pieces = torch.randn(3, count, width)
    assert torch.equal(seed_all(pieces.to(cuda), 40, seed=5).cpu(), seed_all(pieces, 40, seed=5))


def test_row_keys_depend_on_the_global_row_alone(device):
    whole = ops._pq_row_keys(torch.empty(0), 2**33, 1000, 3, 1)
    part = ops._pq_row_keys(torch.empty(0, device=device), 2**33 + 111, 500, 3, 1)
    assert torch.equal(part.cpu(), whole[111:611])
    others = [ops._pq_row_keys(whole, *key) for key in [(0, 1000, 3, 1), (2**33, 1000, 3, 2)]]
    keys = torch.cat([whole, *others])
    assert len(keys.unique()) == 3000
    assert keys.min() >= 0


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_codes_are_counted_for_a_block_of_centres(device, dtype):
    codes = torch.randint(19, (30_001, 3), dtype=torch.uint8)
    labels = torch.randint(10, (30_001,), dtype=torch.int32)
    histogram = torch.ones(4, 3, 19, dtype=dtype, device=device)
    ops._pq_count_codes(*on(device, codes, labels), 5, histogram)
    expected = 1 + pq_oracle.histogram(codes.numpy(), labels.numpy(), 10, 19)
    assert_same(histogram.long(), expected[5:9])


@pytest.mark.parametrize(("dtype", "most"), [(torch.int32, 3), (torch.int64, 2**40)])
@pytest.mark.parametrize("k", [1, 45, 256])
def test_centres_minimise_their_members_distances(device, code_path, dtype, most, k):
    tables = pq_oracle.tables(torch.randint(4, (3, k, 2)).float().numpy() / np.float32(3))
    histogram = torch.randint(most, (50, 3, k), dtype=dtype) * (torch.rand(50, 3, k) < 0.2)
    histogram[::7] = 0
    centers = torch.randint(k, (50, 3), dtype=torch.uint8)
    updated = ops._pq_update_centers(*on(device, histogram, torch.from_numpy(tables), centers))
    assert_same(updated, pq_oracle.updated_centers(histogram.numpy(), tables, centers.numpy()))


def test_public_ops_pass_opcheck(device):
    rows, codewords = on(device, torch.randn(19, 6), torch.randn(2, 5, 3))
    codes = ops.pq_encode(rows, codewords)
    for op, arguments in [
        (ops.pq_encode, (rows, codewords)),
        (ops.pq_decode, (codes, codewords)),
        (ops.pq_assign, (codes, codewords, codes[:4].clone())),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


CODEWORDS = torch.zeros(2, 5, 3)
CODES = torch.tensor([[0, 1], [4, 5]], dtype=torch.uint8)


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("pq_encode", (torch.zeros(3, 7), CODEWORDS), r"\[rows, 6\], but got \[3, 7\]"),
        ("pq_encode", (torch.zeros(3, 6).long(), CODEWORDS), "float64, but got Long"),
        ("pq_encode", (torch.zeros(3, 6), torch.zeros(2, 257, 3)), "k from 1 to 256"),
        ("pq_encode", (torch.tensor([[0.0] * 6, [torch.nan] * 6]), CODEWORDS), "row 1"),
        ("pq_decode", (CODES, CODEWORDS), "codes below k = 5, but row 1"),
        ("pq_decode", (CODES, CODEWORDS.double()), "float32, but got Double"),
        ("pq_assign", (CODES[:1], CODEWORDS, CODES), "centers below k = 5, but row 1"),
        ("pq_assign", (CODES[:1], CODEWORDS, CODES[:0]), "1 to 1000000 centers, but got 0"),
        ("pq_assign", (CODES[:1], CODEWORDS / 0, CODES[:1]), "finite codewords"),
    ],
)
def test_bad_arguments_are_named(op, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(ops, op)(*arguments)
