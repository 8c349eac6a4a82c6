"""Kinds of input and output: dtypes, layouts, devices, memmaps and sources of chunks."""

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

from hotops.pq import PQEncoder


def read_only_memmap(table, folder):
    np.save(folder / "table.npy", table)
    return np.load(folder / "table.npy", mmap_mode="r")


def unaligned(table, folder):
    wide = table.astype(np.int32)
    return np.frombuffer(b"\0" + wide.tobytes(), np.int32, offset=1).reshape(table.shape)


def refilled_buffer(table, buffer):
    def read():
        for part in torch.from_numpy(table).split(len(buffer)):
            yield buffer[: len(part)].copy_(part)

    return read


LAYOUTS = {
    "fortran": lambda table, _: np.asfortranarray(table),
    "strided": lambda table, _: table.repeat(2, 0).repeat(3, 1)[::2, ::3],
    "reversed": lambda table, _: table[::-1, ::-1].copy()[::-1, ::-1],
    "big_endian": lambda table, _: table.astype(">i2"),
    "uint16": lambda table, _: table.astype(np.uint16),
    "int64": lambda table, _: table.astype(np.int64),
    "unaligned": unaligned,
    "memmap": read_only_memmap,
    "nested_lists": lambda table, _: table.tolist(),
    "chunks": lambda table, _: np.split(table, [0, 1, 700, 700, 1999]),
    "function": lambda table, _: lambda: iter(np.array_split(table, 7)),
    "refilled": lambda table, _: refilled_buffer(table, torch.from_numpy(table[:300].copy())),
}


def assert_encodes_like_float32(given, device):
    rows = counts().astype(np.float32)
    expected = PQEncoder(16, 4, 3).fit(rows, device="cpu").codewords
    encoder = PQEncoder(16, 4, 3).fit(given, device=device)
    assert_same(encoder.codewords, expected)
    assert_same(encoder.transform(given, device=device), pq_oracle.encode(rows, expected)[0])


def assert_clusters_like_uint8(given, device):
    expected, kmeans = small_kmeans(iteration=3), small_kmeans(iteration=3)
    labels = expected.fit_predict(small_codes(), device="cpu")
    assert_same(kmeans.fit_predict(given, device=device), labels)
    assert_same(kmeans.predict(given, device=device), labels)
    assert_same_fit(kmeans, expected)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint64", "float16", "float64", "longdouble"])
def test_numpy_dtypes(device, dtype):
    assert_encodes_like_float32(counts().astype(dtype), device)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "float16", "bfloat16", "float64"])
def test_tensor_dtypes(device, dtype):
    rows = torch.from_numpy(counts()).to(device, getattr(torch, dtype))
    assert_encodes_like_float32(rows.requires_grad_(rows.is_floating_point()), "auto")


def test_bits_are_rows_too(device):
    bits = counts() > 9
    encoder = PQEncoder(8, 4).fit(bits, device=device)
    decoded = encoder.inverse_transform(encoder.transform(bits, device=device), binary=True)
    assert_same(decoded, bits.astype(np.int8))


@pytest.mark.filterwarnings("error:.*not writable")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout, tmp_path_factory):
    rows = LAYOUTS[layout](counts(), tmp_path_factory.mktemp("rows"))
    assert_encodes_like_float32(rows, device)
    codes = LAYOUTS[layout](small_codes(), tmp_path_factory.mktemp("codes"))
    assert_clusters_like_uint8(codes, device)


def test_transposed_tensors(device):
    rows, codes = (
        torch.from_numpy(table.T.copy()).to(device).T for table in (counts(), small_codes())
    )
    assert_encodes_like_float32(rows, device)
    assert_clusters_like_uint8(codes, device)


def test_a_refilled_pinned_or_gpu_buffer(cuda):
    for place in (torch.Tensor.pin_memory, torch.Tensor.cuda):
        rows, codes = (
            refilled_buffer(table, place(torch.from_numpy(table[:300].copy())))
            for table in (counts(), small_codes())
        )
        assert_encodes_like_float32(rows, cuda)
        assert_clusters_like_uint8(codes, cuda)


def test_a_side_stream_may_be_current(cuda):
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_encodes_like_float32(np.array_split(counts(), 9), cuda)
        assert_clusters_like_uint8(np.array_split(small_codes(), 9), cuda)


def test_torchs_defaults_change_nothing(device):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device(device), torch.autocast(device), torch.inference_mode():
            assert_encodes_like_float32(counts(), device)
            assert_clusters_like_uint8(small_codes(), device)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("computed_on", ["auto", "cpu"])
@pytest.mark.parametrize("rows", [0, 1, 50])
def test_results_are_of_the_inputs_kind(device, computed_on, rows):
    encoder = small_encoder()
    kmeans = with_centers(encoder, small_codes(9))
    for call, given, shape in [
        (encoder.transform, counts(rows), (rows, 4)),
        (encoder.inverse_transform, small_codes(rows), (rows, 12)),
        (kmeans.predict, small_codes(rows), (rows,)),
    ]:
        array = call(given, device=computed_on)
        assert type(array) is np.ndarray and array.shape == shape
        tensor = torch.from_numpy(given).to(device)
        for source in (tensor, iter(tensor.split(20))):
            result = call(source, device=computed_on)
            assert isinstance(result, torch.Tensor) and result.device == tensor.device
            assert_same(result, array)


def test_results_go_to_memmaps(device, tmp_path):
    def memmap(name, dtype, *shape):
        return np.lib.format.open_memmap(tmp_path / name, "w+", dtype, (2000, *shape))

    codes = memmap("codes.npy", np.uint8, 4)
    run = {"device": device, "batch_size": 300}
    assert small_encoder().transform(counts(), out=codes, **run) is codes
    kmeans, fitted = small_kmeans(), memmap("fitted.npy", np.int32)
    assert kmeans.fit_predict(codes, out=fitted, **run) is fitted
    pair = memmap("labels.npy", np.int32), memmap("distances.npy", np.float32)
    kmeans.predict(codes, return_distances=True, out=pair, **run)

    labels, distances = pq_oracle.assign(codes, kmeans.encoder.codewords, kmeans.cluster_centers_)
    expected = {"codes": small_codes(), "fitted": labels, "labels": labels, "distances": distances}
    for name, values in expected.items():
        assert_same(np.load(tmp_path / f"{name}.npy"), values)


def test_results_go_to_a_strided_tensor(device):
    table = torch.zeros(2000, 8, dtype=torch.uint8, device=device)
    small_encoder().transform(counts(), out=table[:, ::2], batch_size=300)
    assert_same(table[:, ::2], small_codes())
    assert not table[:, 1::2].any()


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        ([], TypeError, "array or tensor, but got list"),
        (np.empty((10, 4), np.int32), TypeError, "dtype uint8, but got int32"),
        (np.empty((10, 3), np.uint8), ValueError, r"shape \[rows, 4\], but got \[10, 3\]"),
        (np.empty((9, 4), np.uint8), ValueError, "out has 9 rows, but X has"),
        (np.empty((11, 4), np.uint8), ValueError, "out has 11 rows, but X has 10"),
        (np.broadcast_to(np.uint8(0), (10, 4)), ValueError, "read-only"),
    ],
)
def test_a_bad_out_is_named(out, error, message):
    for rows in (counts(10), np.split(counts(10), 2)):
        with pytest.raises(error, match=message):
            small_encoder().transform(rows, out=out)


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        ("rows.npy", TypeError, "numpy.load"),
        (None, TypeError, "but got NoneType"),
        (iter([counts()]), TypeError, "one-shot iterator"),
        (lambda: iter([]), ValueError, "at least one chunk"),
        (counts()[0], ValueError, r"\[rows, columns\], but got \[12\]"),
        (counts() * 1j, TypeError, "real numbers, but got ndarray of complex128"),
        (torch.eye(20).to_sparse(), TypeError, "dense array"),
        ([counts(30), counts(30, 8)], ValueError, "12 columns, but the one at row 30 has 8"),
    ],
)
def test_bad_rows_are_named(rows, error, message):
    with pytest.raises(error, match=message):
        PQEncoder(16, 4).fit(rows)


@pytest.mark.parametrize(("second", "said"), [(90, "90"), (110, "more")])
def test_a_source_that_changes_between_passes_is_refused(second, said):
    lengths = iter([100, second])
    with pytest.raises(ValueError, match=f"100 rows and then {said}"):
        PQEncoder(16, 4).fit(lambda: [counts(next(lengths))], device="cpu")


def test_a_missing_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for device in ("gpu", "cuda:0", torch.device("cuda")):
        with pytest.raises(RuntimeError, match="a GPU was asked for"):
            small_encoder().transform(counts(), device=device)
        with pytest.raises(RuntimeError, match="a GPU was asked for"):
            small_kmeans().fit(small_codes(), device=device)
    with pytest.raises(ValueError, match="but got 'tpu'"):
        small_encoder().transform(counts(), device="tpu")
