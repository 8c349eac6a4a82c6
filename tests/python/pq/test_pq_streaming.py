"""Batches, threads, memory budgets and very many rows."""

import itertools
from unittest import mock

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

MIB = 1 << 20


def pipeline(rows, clusters, k=16, m=4, **run):
    encoder = PQEncoder(k, m, 2).fit(rows, **run)
    codes = encoder.transform(rows, **run)
    kmeans = PQKMeans(encoder, clusters, 2)
    return kmeans, codes, kmeans.fit_predict(codes, **run)


def assert_same_pipeline(actual, expected):
    assert_same(actual[0].encoder.codewords, expected[0].encoder.codewords)
    assert_same_fit(actual[0], expected[0])
    assert_same(actual[1], expected[1])
    assert_same(actual[2], expected[2])


@pytest.mark.parametrize(
    ("rows", "run"),
    [
        (60, {"batch_size": 1}),
        # More rows than the encoder samples.
        (140_000, {"batch_size": 9973}),
        (140_000, {"memory_budget": 4 * MIB}),
    ],
)
def test_chunks_change_no_bit(device, rows, run):
    values = counts(rows).astype(np.float32) / 7
    expected = pipeline(values, 20, device="cpu")
    assert_same_pipeline(pipeline(values, 20, device=device, **run), expected)


def test_threads_change_no_bit():
    values = counts(30_000).astype(np.float32) / 7
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(pipeline(values, 200, device="cpu"))
    finally:
        torch.set_num_threads(threads)
    assert_same_pipeline(*results)


def test_a_histogram_beyond_the_budget_is_counted_in_blocks(device, capsys):
    # 5000 * 6 * 256 counts take 29 MiB.
    encoder = small_encoder(6, 256, 2)
    codes = np.random.default_rng(0).integers(256, size=(8000, 6), dtype=np.uint8)
    whole, in_blocks = (PQKMeans(encoder, 5000, 2, verbose=verbose) for verbose in (False, True))
    whole.fit(codes, device=device)
    in_blocks.fit(codes, device=device, memory_budget=32 * MIB, batch_size=3000)
    assert "Updating centres" in capsys.readouterr().err
    assert_same_fit(in_blocks, whole)


def test_a_budget_too_small_for_one_row_is_an_error():
    with pytest.raises(ValueError, match="memory_budget of 100 bytes is too small"):
        small_encoder().transform(counts(), memory_budget=100)


def test_results_are_written_while_the_source_is_read(device):
    out = np.full((2000, 4), 255, np.uint8)
    written = []

    def chunks():
        for chunk in np.split(counts(), 20):
            written.append(int((out[:, 0] != 255).sum()))
            yield chunk

    small_encoder().transform(chunks(), out=out, device=device, batch_size=100)
    assert_same(out, small_codes())
    assert all(rows >= 100 * (index - 1) for index, rows in enumerate(written))


@pytest.mark.parametrize("kind", ["array", "tensor"])
def test_small_chunks_take_as_few_steps_as_one_table(device, kind):
    table = counts() if kind == "array" else torch.from_numpy(counts()).to(device)
    chunks = [table[start : start + 7] for start in range(0, len(table), 7)]
    with mock.patch.object(torch.ops.hotops, "_pq_encode", wraps=torch.ops.hotops._pq_encode) as op:
        codes = small_encoder().transform(iter(chunks), device=device, batch_size=700)
    assert [len(call.args[0]) for call in op.call_args_list] == [700, 700, 600]
    assert_same(codes, small_codes())


def test_small_chunks_of_mixed_kinds_keep_their_values_and_order(device):
    rows = counts().astype(np.float32)
    rows[1::2] += 0.5
    chunks = [
        [row.astype(np.uint8), row, torch.from_numpy(row), row.astype(">f8")][index % 4]
        for index, row in enumerate(np.split(rows[:40], 40))
    ]
    chunks += [rows[40:50], rows[50:1900], rows[1900:]]
    codes = small_encoder().transform(chunks, device=device, batch_size=500)
    assert_same(codes, pq_oracle.encode(rows, small_encoder().codewords)[0])


@pytest.mark.parametrize("kind", ["array", "tensor", "tensor on the device"])
@pytest.mark.parametrize("reuses_memory", [False, True])
def test_joined_chunks_of_any_size_and_layout(device, kind, reuses_memory):
    rows = counts(40_000).astype(np.float32)
    sizes = [0, 1, 3000, 0, 7, *[1] * 9000, 900, 12_000, 5, 20]
    table = rows if kind == "array" else torch.from_numpy(rows).requires_grad_()
    table = table.to(device) if kind == "tensor on the device" else table
    bounds = [0, *np.cumsum(sizes).tolist(), len(rows)]
    chunks = [table[start:end] for start, end in itertools.pairwise(bounds)]
    for index in 2, 4, -2:
        by_column = np.asfortranarray if kind == "array" else lambda x: x.T.contiguous().T
        chunks[index] = by_column(chunks[index])

    @torch.no_grad()
    def refilled():
        buffer = table * 0
        for chunk in chunks:
            buffer[: len(chunk)] = chunk
            yield buffer[: len(chunk)]

    source = refilled() if reuses_memory else chunks
    codes = small_encoder().transform(source, device=device, batch_size=25_000)
    assert_same(codes, small_encoder().transform(rows, device="cpu"))


@pytest.mark.parametrize("source", [list, iter])
def test_a_bad_chunk_among_joined_ones_is_named(source):
    chunks = np.split(counts(), 100)
    with pytest.raises(ValueError, match="the one at row 2000 has 3"):
        small_encoder().transform(source([*chunks, counts()[:5, :3]]))
    with pytest.raises(ValueError, match=r"shape \[rows, columns\]"):
        small_encoder().transform(source([*chunks, 7]))
    with pytest.raises(ZeroDivisionError):
        small_encoder().transform(chunks[index // (50 - index) % 9] for index in range(100))


def test_chunks_of_megabytes_are_joined_for_the_gpu(cuda):
    rows = np.tile(counts(50_000).astype(np.float32), (60, 1))
    with mock.patch.object(torch.ops.hotops, "_pq_encode", wraps=torch.ops.hotops._pq_encode) as op:
        codes = small_encoder().transform(iter(np.array_split(rows, 77)), device=cuda)
    assert op.call_count <= 1 + rows.nbytes // (32 * MIB)
    assert_same(codes, small_encoder().transform(rows, device=cuda))


def test_data_larger_than_the_budget_stays_within_it(cuda):
    rows = np.tile(counts(50_000, 42), (60, 1))
    rows[:, ::7] += np.random.default_rng(0).integers(4, size=(len(rows), 6), dtype=np.int16)
    budget = 128 * MIB
    assert rows.nbytes > budget
    expected = pipeline(rows, 20_000, 256, 6, device=cuda)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    actual = pipeline(rows, 20_000, 256, 6, device=cuda, memory_budget=budget)
    assert torch.cuda.max_memory_allocated() - before <= budget
    assert_same_pipeline(actual, expected)
    sample = rows[::997]
    assert_same(actual[1][::997], actual[0].encoder.transform(sample, device="cpu"))


def test_host_data_is_read_once_only_if_it_fits_on_the_gpu(cuda):
    rows, reads = counts(400_000), []

    def read():
        reads.append(None)
        return np.split(rows, 8)

    resident = PQEncoder(16, 4, 3).fit(read, device=cuda)
    assert len(reads) == 1
    streamed = PQEncoder(16, 4, 3).fit(read, device=cuda, memory_budget=20 * MIB)
    assert len(reads) >= 1 + 4
    assert_same(streamed.codewords, resident.codewords)


def test_a_cluster_of_more_than_2_to_the_24_points(device):
    # float32 counts would tie, and the tie would go to code 0.
    codes = torch.ones(2**25 + 1, 1, dtype=torch.uint8, device=device)
    codes[: 2**24] = 0
    kmeans = PQKMeans(PQEncoder.from_codewords([[[0], [3]]]), 1, 1).fit(codes, device=device)
    assert kmeans.cluster_centers_.tolist() == [[1]]
    assert kmeans.cluster_sizes_.tolist() == [2**25 + 1]
    assert kmeans.inertia_ == 9 * 2**24


def test_a_codeword_of_more_than_2_to_the_24_points(device):
    rows = torch.full((2**24 + 2**22, 1), 251, dtype=torch.uint8, device=device)
    rows[: 2**22] = 1
    assert PQEncoder(1, 1, 1).fit(rows, device=device).codewords.item() == 201


def test_more_than_2_to_the_31_rows(cuda, roomy_gpu):
    repeats = 2**23 + 1
    codes = torch.arange(256, device=cuda).byte().repeat(repeats)[:, None]
    kmeans = PQKMeans(PQEncoder.from_codewords(np.arange(256).reshape(1, 256, 1)), 256, 1)
    labels = kmeans.fit_predict(codes)
    assert kmeans.cluster_sizes_.tolist() == [repeats] * 256
    assert kmeans.history_ == [(0, 0, 0)]
    expected = torch.from_numpy(kmeans.cluster_centers_[:, 0].argsort()).int().to(cuda)
    assert (labels.view(repeats, 256) == expected).all()


def test_progress_goes_to_standard_error_when_asked_for(capsys):
    PQEncoder(16, 4, 2).fit_transform(counts(), verbose=0)
    small_kmeans(iteration=2).fit(small_codes())
    with_centers(small_encoder(), small_codes(5)).predict(small_codes())
    assert capsys.readouterr() == ("", "")

    PQEncoder(16, 4, 2).fit_transform(counts())
    small_kmeans(iteration=2, verbose=True).fit(small_codes())
    out, err = capsys.readouterr()
    assert out == ""
    for text in ("Training the encoder, 2/2", "Encoding", "Clustering, 1/2", "Iteration 2/2"):
        assert text in err


def test_a_shuffling_source_is_refused_where_its_order_matters(device):
    random = np.random.default_rng(0)
    codes = small_codes()
    kmeans = small_kmeans(200, iteration=1)
    with pytest.raises(ValueError, match="same order"):
        kmeans.fit(lambda: [random.permutation(codes)], device=device, memory_budget=50_000)
    kmeans.fit(np.array_split(codes, 3), device=device, memory_budget=50_000)
    assert_same_fit(kmeans, small_kmeans(200, iteration=1).fit(codes))


def test_staging_copies_every_byte():
    source = torch.randint(256, (200_000,), dtype=torch.uint8)
    for start, length in [(0, 0), (1, 5), (3, 1000), (16, 199_000)]:
        target = torch.zeros_like(source)
        torch.ops.hotops._pq_stage(target[start : start + length], source[:length])
        assert_same(
            target, torch.nn.functional.pad(source[:length], (start, 200_000 - start - length))
        )
