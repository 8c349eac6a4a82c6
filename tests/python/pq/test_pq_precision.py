"""Data whose differences float32 can't hold: large offsets, and tiny or huge values."""

import numpy as np
import pytest
import torch
from pq_samples import assert_same, assert_same_fit

from hotops.pq import PQEncoder, PQKMeans, _precision, _seeding

NORMAL = np.random.default_rng(0).standard_normal((1200, 4))
SECOND = np.arange(4) == 1


def with_missing(rows, share):
    """Some rows have 0 for "missing" in the second column."""
    missing = np.random.default_rng(1).random((len(rows), 1)) < share
    return np.where(missing & SECOND, 0, rows)


HARD = {
    "offset": NORMAL + 1.7e9,
    "small spread around 1": 1 + NORMAL * 1e-10,
    "offset in one column": NORMAL + 1.7e9 * SECOND,
    "offset and a few zeros": with_missing(NORMAL + 1.7e9 * SECOND, 0.02),
    "offset and mostly zeros": with_missing(NORMAL + 1.7e9 * SECOND, 0.7),
    "int32": (20 * NORMAL - 2e9).astype(np.int32),
    "uint32": (20 * NORMAL + 4e9).astype(np.uint32),
    "int64": (1e6 * NORMAL).astype(np.int64) + 1_700_000_000_000_000,
    "tiny float32": (NORMAL * 1e-25).astype(np.float32),
    "tiny float64": NORMAL * 1e-90,
    "one tiny subspace": NORMAL * [1, 1, 1e-30, 1e-30],
    "huge float32": (NORMAL * 1e30).astype(np.float32),
    "huge float64": NORMAL * 1e90,
}


def fitted(rows, device="cpu", **run):
    return PQEncoder(16, 2, 4).fit(rows, verbose=0, device=device, **run)


def squared_distances(rows, codewords):
    """In float64: [rows, m, k]."""
    pieces = rows.astype(np.float64).reshape(len(rows), len(codewords), 1, -1)
    return np.square(pieces - codewords).sum(-1)


@pytest.mark.parametrize("name", HARD)
def test_hard_rows_get_the_nearest_of_useful_codewords(device, name):
    rows = HARD[name]
    encoder = fitted(rows, device)
    codes = encoder.transform(rows, verbose=0, device=device)
    assert_same(codes, squared_distances(rows, encoder.codewords).argmin(-1).astype(np.uint8))
    # 16 codewords leave about a ninth of a 2-D normal distribution's variance.
    present = (rows != 0).all(1)
    errors = encoder.inverse_transform(codes, round=False, device=device) - rows
    variances = rows[present].astype(np.float64).var(0)
    assert (np.square(errors[present]).mean(0) < 0.3 * variances).all()
    assert_same(encoder.codewords, fitted(np.array_split(rows, 3), batch_size=500).codewords)


@pytest.mark.parametrize("exponent", [-300, -90, 90, 300])
def test_a_power_of_two_changes_only_the_unit(device, exponent):
    plain, scaled = fitted(NORMAL), fitted(np.ldexp(NORMAL, exponent), device)
    assert_same(scaled.codewords, np.ldexp(plain.codewords.astype(np.float64), exponent))
    codes = plain.transform(NORMAL, verbose=0)
    expected, actual = (PQKMeans(e, 20, 3).fit(codes, device=device) for e in (plain, scaled))
    assert_same(actual.cluster_centers_, expected.cluster_centers_)
    assert actual.inertia_ == np.ldexp(expected.inertia_, 2 * exponent)
    distances = expected.predict(codes, return_distances=True)[1].astype(np.float64)
    assert_same(actual.predict(codes, return_distances=True)[1], np.ldexp(distances, 2 * exponent))


@pytest.mark.parametrize("name", ["offset in one column", "int64", "tiny float32", "huge float64"])
def test_clusters_modules_and_files_keep_the_precision(device, name, tmp_path):
    rows = HARD[name]
    encoder = fitted(rows, device)
    codes = encoder.transform(rows, verbose=0, device=device)
    kmeans = PQKMeans(encoder, 20, 3).fit(codes, device=device)
    labels, distances = kmeans.predict(codes, return_distances=True, device=device)
    decoded, centers = (
        encoder.codewords[np.arange(2), table].reshape(-1, 4)
        for table in (codes, kmeans.cluster_centers_)
    )
    expected = squared_distances(decoded, centers[None])[:, 0]
    assert_same(labels, expected.argmin(1).astype(np.int32))
    np.testing.assert_allclose(distances, expected.min(1), rtol=1e-5)
    assert kmeans.inertia_ == pytest.approx(expected.min(1).sum(), rel=1e-5, abs=0)

    model = torch.nn.Sequential(encoder.as_module(), kmeans.as_module()).to(device, torch.bfloat16)
    assert_same(model(torch.from_numpy(rows).to(device)), labels)
    assert_same(model[0].decode(torch.from_numpy(codes).to(device)), decoded)

    kmeans.save(tmp_path / "model")
    loaded = PQKMeans.load(tmp_path / "model")
    assert_same_fit(loaded, kmeans)
    for twin in (loaded.encoder, PQEncoder.from_codewords(encoder.codewords)):
        assert_same(twin.codewords, encoder.codewords)
        assert_same(twin.transform(torch.from_numpy(rows).to(device), verbose=0), codes)


def test_a_rescaling_module_compiles_once_for_all_sizes(device):
    module = fitted(HARD["offset"]).as_module().to(device)

    def step(rows):
        return module.decode(module(rows))

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for count in (50, 3, 777):
            rows = torch.tensor(HARD["offset"][:count], device=device)
            assert_same(compiled(rows), step(rows))


def test_a_rescaled_fit_resumes(device, tmp_path):
    rows, run = HARD["offset"], {"verbose": 0, "checkpoint": tmp_path / "checkpoint"}
    PQEncoder(16, 2, 2).fit(rows, **run)
    assert_same(
        fitted(rows, device, checkpoint=run["checkpoint"]).codewords, fitted(rows).codewords
    )
    with pytest.raises(ValueError, match="other data"):
        PQEncoder(16, 2, 4).fit(rows + 1024, **run)


def test_rows_that_the_sample_misses_count_too(device, monkeypatch):
    monkeypatch.setattr(_seeding, "_SAMPLE_ROWS", 64)
    outlier = HARD["offset"].copy()
    outlier[700] = 0
    assert len(np.unique(fitted(outlier, device).transform(outlier, verbose=0), axis=0)) > 100
    for common, rare in (1.7e9, 1.7e9 + 1), (0, 1e-30):
        rows = np.full((1200, 4), common, np.float64)
        rows[700] = rare
        encoder = fitted(rows, device)
        decoded = encoder.inverse_transform(encoder.transform(rows, verbose=0))
        np.testing.assert_allclose(decoded - common, rows - common, rtol=1e-6)


BITS = (NORMAL > 0).astype(np.float64)
ORDINARY = {
    "normal": NORMAL,
    "years": NORMAL * 10 + 2000,
    "small": NORMAL * 1e-10,
    "timestamps that span weeks": NORMAL * np.where(SECOND, 1e6, 1) + 1.7e9 * SECOND,
    "a large constant": np.where(SECOND, 1.7e9 + 1, NORMAL),
    "a dead column": NORMAL * np.where(SECOND, 1e-30, 1),
    "a placeholder": np.where(np.arange(1200)[:, None] % 100 == 0, -1e9, NORMAL),
    "two values": BITS * 0.1,
    "two values with float64's noise": (BITS * 0.1 + NORMAL) - NORMAL,
    "large counts": (np.exp(4 * NORMAL) * 1e4).astype(np.int64),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_rows_are_encoded_as_their_float32_values(device, name):
    rows = ORDINARY[name]
    encoder, expected = fitted(rows, device), fitted(rows.astype(np.float32))
    assert encoder.codewords.dtype == np.float32
    assert_same(encoder.codewords, expected.codewords)
    assert_same(PQEncoder.from_codewords(encoder.codewords.tolist()).codewords, encoder.codewords)


def test_usual_rows_take_no_extra_pass(device, monkeypatch):
    monkeypatch.delattr(_precision, "rounding_loss")
    mixed = np.where([1, 1, 0, 0], BITS, NORMAL)
    for rows in (NORMAL, NORMAL.astype(np.float32), BITS, BITS.astype(np.int64), mixed):
        assert fitted(rows, device).is_trained


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (NORMAL + 1e12 * SECOND * BITS[:, :1], r"column 1 has values .* others up to 1e\+12 away"),
        ((9 * NORMAL).astype(np.int64) + 2**60, r"near 1.15292e\+18 .* beyond 2\^53"),
        ((9 * NORMAL + 99).astype(np.uint64) + np.uint64(2**63), r"beyond 2\^53"),
        (np.where(SECOND, NORMAL * 1e-60, BITS), "column 1 has values .* differ by only .*e-60"),
        (NORMAL * 1e200, r"row 0 of X holds .* within ±1.0e\+140"),
    ],
)
def test_what_no_rescaling_can_hold_is_refused(device, rows, message):
    with pytest.raises(ValueError, match=message):
        fitted(rows, device)


def test_given_codewords_keep_their_precision_or_are_refused(device):
    for values in ([1e9, 1e9 + 1, 1e9 + 2], [0, 1e-30, 2e-30], [0, 1e-25, 1], [0, 1e30, 2e30]):
        rows = np.array(values)[:, None]
        codes = PQEncoder.from_codewords(rows[None]).transform(rows, verbose=0, device=device)
        assert codes.flatten().tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="would merge the codewords of subspace 0"):
        PQEncoder.from_codewords(np.array([0, 1, 2, 1e12, 1e12 + 1, 1e12 + 2]).reshape(1, 6, 1))


def test_an_encoders_own_codewords_are_never_refused(tmp_path):
    codewords = np.array([[[0, 0], [0, 1e-30], [1, 0]]], np.float32)
    encoder = PQEncoder.from_codewords(np.zeros_like(codewords))
    encoder.codewords[:] = codewords
    encoder.save(tmp_path / "model")
    assert_same(PQEncoder.load(tmp_path / "model").codewords, codewords)


def test_decoding_to_integers_does_not_wrap_around():
    with pytest.raises(ValueError, match="int64 can't hold"):
        PQEncoder.from_codewords([[[1e19]]]).inverse_transform([[0]], round=True)


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="longdouble is float64 here")
@pytest.mark.parametrize(("offset", "unit"), [("1e18", "1"), ("0", "1e-400")])
def test_digits_that_only_longdouble_holds_are_refused(offset, unit):
    rows = np.longdouble(offset) + np.arange(8)[:, None] * np.longdouble(unit)
    for data in (rows, np.split(rows, 8)):
        with pytest.raises(ValueError, match="could merge distinct rows"):
            PQEncoder(8, 1).fit(data, verbose=0)
    with pytest.raises(ValueError, match="could merge distinct rows"):
        PQEncoder.from_codewords(rows[None])


def test_a_data_frames_integers_are_not_merged_by_its_floats():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"size": 0.5, "time": 2**60 + np.arange(8)})
    with pytest.raises(ValueError, match="merge distinct rows: column 'time'"):
        PQEncoder(8, 1).fit(frame, verbose=0)
    frame["time"] = 2**60 + np.arange(8) * (10**9 + 1)
    assert len(np.unique(PQEncoder(8, 1).fit_transform(frame, verbose=0))) == 8
