"""An m that doesn't divide the width, against equal pieces that were padded by hand."""

import pickle

import numpy as np
import pq_oracle
import pytest
import safetensors.numpy
import torch
from pq_samples import assert_same, assert_same_fit, counts

from hotops.pq import PQEncoder, PQKMeans
from hotops.pq._io import model_file
from hotops.pq._real_error import real_error


def padded(rows, m):
    pieces = np.array_split(rows, m, axis=1)
    return np.hstack([np.pad(p, [(0, 0), (0, len(pieces[0].T) - len(p.T))]) for p in pieces])


def decoded(codes, codewords, width):
    widths = map(len, np.array_split(range(width), len(codewords)))
    return np.hstack([codewords[s, codes[:, s], :own] for s, own in enumerate(widths)])


KINDS = {
    "int16": lambda rows: rows,
    "uint32": lambda rows: rows.astype(np.uint32),
    "Fortran float32": lambda rows: np.asfortranarray(rows / 7, np.float32),
    "offset": lambda rows: rows + np.int64(2**40),
    "tiny": lambda rows: rows * 1e-30,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("width", "m"), [(10, 4), (13, 2), (7, 6), (3, 8), (1, 2)])
def test_every_step_equals_that_on_padded_rows(device, kind, width, m):
    rows = KINDS[kind](counts(500, width))
    expected = PQEncoder(16, m, 3)
    codes = expected.fit_transform(padded(rows, m), device="cpu")
    encoder = PQEncoder(16, m, 3)
    chunks = np.split(rows, [7, 9, 300])
    assert_same(encoder.fit_transform(chunks, device=device, batch_size=170), codes)
    assert_same(encoder.codewords, expected.codewords)
    assert encoder.og_D == width
    vectors = decoded(codes, encoder.codewords, width)
    assert_same(encoder.inverse_transform(codes, round=False, device=device), vectors)

    module = encoder.as_module().to(device)
    assert_same(module(torch.from_numpy(rows).to(device)), codes)
    assert_same(module.decode(torch.from_numpy(codes).to(device)), vectors)

    kmeans = PQKMeans(encoder, 9, 2)
    labels = kmeans.fit_predict(codes, device=device)
    assert_same_fit(kmeans, PQKMeans(expected, 9, 2).fit(codes))
    centres = decoded(kmeans.cluster_centers_, encoder.codewords, width).astype(np.float64)
    error = np.square(rows - centres[labels]).sum(1).mean()
    assert real_error(kmeans, rows, device=device) == pytest.approx(error, rel=1e-13, abs=0)


def test_each_piece_gets_its_nearest_codeword(device):
    rows = counts(500, 10)
    encoder = PQEncoder(16, 4, 2)
    codes = encoder.fit_transform(rows, device=device)
    for s, piece in enumerate(np.split(rows, [3, 6, 8], axis=1)):
        own = encoder.codewords[s : s + 1, :, : piece.shape[1]]
        assert_same(codes[:, s], pq_oracle.encode(piece, own)[0][:, 0])
    out = np.empty((500, 10), np.int64)
    encoder.inverse_transform(codes, out=out, device=device, batch_size=99)
    assert_same(out, decoded(codes, encoder.codewords, 10).round().astype(np.int64))


def test_the_default_m_works_on_narrow_data():
    rows = counts(500, 3)
    encoder = PQEncoder()
    codes = encoder.fit_transform(rows)
    assert codes.shape == (500, 8) and not codes[:, 3:].any()
    assert_same(encoder.inverse_transform(codes), rows.astype(np.int64))


@pytest.mark.parametrize("kind", ["int16", "offset"])
def test_files_pickles_and_checkpoints(tmp_path, kind):
    rows = KINDS[kind](counts(500, 10))
    PQEncoder(16, 4, 1).fit(rows, checkpoint=tmp_path / "checkpoint")
    encoder = PQEncoder(16, 4, 3)
    codes = encoder.fit_transform(rows, checkpoint=tmp_path / "checkpoint")
    assert_same(encoder.codewords, PQEncoder(16, 4, 3).fit(rows).codewords)
    with pytest.raises(ValueError, match="other data"):
        PQEncoder(16, 4, 3).fit(rows[:, :9], checkpoint=tmp_path / "checkpoint")

    encoder.save(tmp_path / "encoder")
    PQKMeans(encoder, 5, 1).fit(codes).save(tmp_path / "kmeans")
    for twin in (
        PQEncoder.load(tmp_path / "encoder"),
        PQKMeans.load(tmp_path / "kmeans").encoder,
        pickle.loads(pickle.dumps(encoder)),
        PQEncoder.from_codewords(encoder.codewords, width=10),
    ):
        assert_same(twin.codewords, encoder.codewords)
        assert_same(twin.transform(rows), codes)
        assert twin.inverse_transform(codes).shape == rows.shape
    # A reader that knows only equal pieces would take these for 12 columns.
    for name in ("encoder", "kmeans"):
        assert "codewords" not in safetensors.numpy.load_file(tmp_path / name)


@pytest.mark.parametrize("shape", [(16, 12), (16,), (16, 0), (4, 16, 3), (15, 10)])
def test_a_damaged_file_is_refused(tmp_path, shape):
    fields, _ = PQEncoder(16, 4, 0).fit(counts(50, 10))._stored()
    model_file.save(tmp_path / "bad", "PQEncoder", fields, {"codeword_rows": np.ones(shape)})
    with pytest.raises(ValueError, match="bad: expected codeword"):
        PQEncoder.load(tmp_path / "bad")


@pytest.mark.parametrize("column", [0, 5, 7, 8, 9])
def test_errors_name_the_given_column(device, column):
    rows = counts(500, 10).astype(np.int64)
    rows[:, column] += 2**62
    with pytest.raises(ValueError, match=f"column {column} has values"):
        PQEncoder(16, 4).fit(rows, device=device)


def test_other_widths_are_refused():
    encoder = PQEncoder(16, 4, 1).fit(counts(50, 10))
    for width in (9, 12):
        with pytest.raises(ValueError, match=f"the 10 columns .* but got {width}"):
            encoder.transform(counts(50, width))
        with pytest.raises(ValueError, match="rows of 10 columns"):
            encoder.as_module()(torch.zeros(5, width))
    with pytest.raises(ValueError, match="to have 10 columns, but the one at row 50 has 12"):
        encoder.transform([counts(50, 10), counts(50, 12)])
    other = PQEncoder(16, 4, 1).fit(counts(50, 11)).as_module()
    with pytest.raises(RuntimeError, match="size mismatch"):
        other.load_state_dict(encoder.as_module().state_dict())
    with pytest.raises(ValueError, match="width to be from 9 to 12"):
        PQEncoder.from_codewords(encoder.codewords, width=8)
    with pytest.raises(ValueError, match=r"zeros in \[1:, :, -1\]"):
        PQEncoder.from_codewords(encoder.codewords, width=9)
    encoder.codewords += 1
    with pytest.raises(ValueError, match=r"zeros in \[2:, :, -1\]"):
        encoder.transform(counts(50, 10))
    assert encoder.fit(counts(50, 12)).transform(counts(50, 12)).shape == (50, 4)


def test_the_module_compiles_once_for_all_sizes(device):
    module = PQEncoder(16, 4, 1).fit(counts(50, 10)).as_module().to(device)

    def step(rows):
        return module.decode(module(rows))

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for count in (50, 2, 777):
            rows = torch.from_numpy(counts(count, 10)).to(device)
            assert_same(compiled(rows), step(rows))
