"""PQEncoder: training, encoding and decoding."""

import numpy as np
import pq_oracle
import pytest
import torch
from pq_samples import assert_same, counts, small_codes, small_encoder, squared_error

from hotops.pq import PQEncoder


def fitted(rows, device, k=16, m=4, iterations=5, seed=0, **run):
    return PQEncoder(k, m, iterations, seed=seed).fit(rows, device=device, verbose=0, **run)


@pytest.mark.parametrize(
    ("m", "k", "piece_width"),
    [(1, 1, 1), (6, 256, 7), (3, 19, 5), (96, 256, 8), (32, 256, 24), (700, 4, 1), (1, 256, 1000)],
)
def test_a_trained_encoder_gives_the_brute_force_codes(device, m, k, piece_width):
    rows = np.random.default_rng(0).standard_normal((300, m * piece_width), np.float32)
    encoder = fitted(rows, device, k, m, iterations=2)
    assert encoder.codewords.shape == (m, k, piece_width)
    expected, _ = pq_oracle.encode(rows, encoder.codewords)
    assert_same(encoder.transform(rows, device=device), expected)
    assert_same(encoder.codewords, fitted(rows, "cpu", k, m, iterations=2).codewords)


def test_training_starts_from_distinct_pieces_of_the_data(device):
    rows = counts()
    start = fitted(rows, device, k=64, iterations=0)
    assert start.n_iter_ == 0
    for codewords, pieces in zip(start.codewords, np.split(rows, 4, axis=1), strict=True):
        chosen = set(map(tuple, codewords.tolist()))
        assert len(chosen) == 64
        assert chosen <= set(map(tuple, pieces.tolist()))


@pytest.mark.parametrize("iterations", [1, 4])
def test_an_iteration_moves_each_codeword_to_its_members_mean(device, iterations):
    rows = counts()
    before = fitted(rows, device, iterations=iterations - 1).codewords
    codes, _ = pq_oracle.encode(rows, before)
    pieces = rows.reshape(-1, 4, 3)
    means = [[pieces[codes[:, s] == code, s].mean(0) for code in range(16)] for s in range(4)]
    after = fitted(rows, device, iterations=iterations).codewords
    np.testing.assert_array_max_ulp(after, np.float32(means), maxulp=1)


def test_training_stops_when_no_codeword_moves(device):
    encoder = fitted(counts(300), device, k=4, iterations=500)
    assert 1 < encoder.n_iter_ < 500
    earlier = fitted(counts(300), device, k=4, iterations=encoder.n_iter_ - 1)
    assert_same(earlier.codewords, encoder.codewords)


def test_the_seed_decides_the_codewords(device):
    first, again, other = (fitted(counts(), device, seed=seed).codewords for seed in (7, 7, 8))
    assert_same(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("distinct", [1, 5, 16])
def test_few_distinct_points_are_encoded_without_error(device, distinct):
    random = np.random.default_rng(0)
    rows = random.standard_normal((distinct, 12), np.float32)[random.integers(distinct, size=500)]
    encoder = fitted(rows, device)
    assert_same(encoder.inverse_transform(encoder.transform(rows)), rows)


def test_points_that_the_sample_misses_revive_dead_codewords(device):
    rows = np.zeros((400_000, 2), np.float32)
    rows[::40_000] = np.arange(1, 21).reshape(10, 2) / 7
    assert squared_error(rows, fitted(rows, device, m=2, iterations=0).codewords) > 0
    encoder = fitted(rows, device, m=2, iterations=20)
    assert squared_error(rows, encoder.codewords) == 0
    assert_same(
        encoder.codewords, fitted(rows, "cpu", m=2, iterations=20, batch_size=70_001).codewords
    )


@pytest.mark.parametrize("exponent", [-40, 40])
def test_the_sums_follow_the_scale_of_the_data(device, exponent):
    rows = counts().astype(np.float32)
    scaled = fitted(np.ldexp(rows, exponent), device)
    assert_same(scaled.codewords, np.ldexp(fitted(rows, device).codewords, exponent))


def test_counts_above_255_keep_their_values(device):
    rows = counts() * np.int16(200) - np.int16(3000)
    encoder = fitted(rows, device)
    assert_same(encoder.codewords, fitted(rows.astype(np.float32), device).codewords)
    assert_same(
        encoder.transform(rows, device=device), pq_oracle.encode(rows, encoder.codewords)[0]
    )


def test_fit_transform_is_fit_then_transform(device):
    codes = PQEncoder(16, 4, 5).fit_transform(counts(), device=device, batch_size=700)
    assert_same(codes, fitted(counts(), device).transform(counts()))


def test_decoding_looks_up_the_codewords(device):
    encoder, codes = small_encoder(), small_codes()
    expected = encoder.codewords[np.arange(4), codes].reshape(-1, 12)
    assert_same(encoder.inverse_transform(codes, device=device, batch_size=700), expected)


def test_decoding_rounds_and_does_not_truncate(device):
    encoder = PQEncoder.from_codewords([[[0.59, 0.61, 2.9, -2.9, 300.4]]])
    code = np.zeros((1, 1), np.uint8)
    rounded = encoder.inverse_transform(code, round=True, device=device)
    assert_same(rounded, np.int64([[1, 1, 3, -3, 300]]))
    binary = encoder.inverse_transform(code, binary=True, device=device)
    assert_same(binary, np.int8([[0, 1, 1, 0, 1]]))


def test_decoding_rounds_by_default_only_after_a_fit_on_integers():
    on_integers, on_floats = fitted(counts(), "auto"), fitted(counts().astype(np.float32), "auto")
    exact = on_floats.inverse_transform(small_codes())
    assert not np.array_equal(exact, np.rint(exact))
    assert_same(on_integers.inverse_transform(small_codes()), np.rint(exact).astype(np.int64))
    assert_same(on_integers.inverse_transform(small_codes(), round=False), exact)


def test_codewords_are_copied_in_and_may_be_changed_in_place(device):
    given = torch.rand(4, 16, 3, device=device) * 20
    encoder = PQEncoder.from_codewords(given)
    before = encoder.transform(counts(), device=device)
    given.zero_()
    encoder.codewords[:] = encoder.codewords[:, ::-1].copy()
    assert_same(encoder.transform(counts(), device=device), 15 - before)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e30, 1e300])
def test_an_unusable_value_is_named_by_its_row(device, value):
    rows = counts().astype(np.float64)
    rows[[1234, 1300, 1999], [7, 0, 3]] = value
    with pytest.raises(ValueError, match="row 1234 of X"):
        fitted(rows, device, batch_size=500)
    with pytest.raises(ValueError, match="row 1234 of X"):
        small_encoder().transform(rows, device=device, batch_size=500)
    with pytest.raises(ValueError, match="row 599 of X"):
        small_encoder().transform(rows[1400:], device=device)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: PQEncoder(k=257), ValueError, "k to be from 1 to 256, but got 257"),
        (lambda: PQEncoder(m=0), ValueError, "m to be at least 1, but got 0"),
        (lambda: PQEncoder(m=2.0), TypeError, "m to be an integer, but got 2.0"),
        (lambda: PQEncoder(seed=-1), ValueError, "seed to be at least 0"),
        (lambda: PQEncoder(m=13).fit(counts()), ValueError, "at most the .* 12, but got 13"),
        (lambda: PQEncoder(m=4).fit(counts(255)), ValueError, "k = 256 rows .* got 255"),
        (lambda: PQEncoder(m=4).fit(counts(0)), ValueError, "k = 256 rows .* got 0"),
        (lambda: PQEncoder().transform(counts()), ValueError, "must be trained"),
        (lambda: small_encoder().transform(counts(9, 8)), ValueError, "12 columns .* got 8"),
        (lambda: PQEncoder.from_codewords(np.ones((2, 3))), ValueError, r"got \[2, 3\]"),
        (lambda: PQEncoder.from_codewords(np.ones((1, 300, 1))), ValueError, "from 1 to 256"),
        (lambda: PQEncoder.from_codewords([[[0], [np.nan]]]), ValueError, "codeword 1 of"),
        (lambda: PQEncoder.from_codewords([[[0], [1e200]]]), ValueError, r"beyond ±1e\+140"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
