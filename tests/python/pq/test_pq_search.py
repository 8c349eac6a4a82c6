"""Every search for the nearest centre, against brute force."""

import numpy as np
import pq_oracle
import pytest
import torch

import hotops  # noqa: F401  (defines the index)

METHODS = ("tree", "dense", "auto")
AMPLE_BYTES = 1 << 32


def make_index(device, codewords, centers, method, max_bytes=AMPLE_BYTES):
    tensors = (torch.as_tensor(array, device=device) for array in (codewords, centers))
    return torch.classes.hotops._PqIndex(*tensors, method, max_bytes)


def check_search(device, codewords, centers, codes, methods=METHODS, max_bytes=AMPLE_BYTES):
    with np.errstate(over="ignore"):
        expected = pq_oracle.assign(codes, codewords, centers)
    for method in methods:
        index = make_index(device, codewords, centers, method, max_bytes)
        results = index.search(torch.as_tensor(codes, device=device))
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result.cpu().numpy(), wanted, err_msg=method, strict=True)


def random_problem(m, k, width, centers, queries=301, *, tied=False):
    rng = np.random.default_rng(m * centers)
    shape = (m, k, width)
    codewords = rng.integers(3, size=shape) if tied else rng.normal(size=shape)
    codes = rng.integers(k, size=(centers + queries, m), dtype=np.uint8)
    return codewords.astype(np.float32), codes[:centers], codes[-queries - min(centers, 9) :]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("centers", [1, 2, 32, 33, 129, 257, 1024, 1025, 33_000])
def test_any_number_of_centres(device, code_path, centers, tied):
    check_search(device, *random_problem(6, 37, 3, centers, tied=tied))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("m", "k", "width"),
    [
        *((m, 11, 2) for m in range(1, 19)),
        (1, 1, 1),
        (2, 256, 77),
        (8, 50, 8),
        (5, 9, 16),
        (96, 256, 8),
        (301, 2, 1),
    ],
)
def test_any_shape_of_code(device, m, k, width, tied):
    check_search(device, *random_problem(m, k, width, 1500, tied=tied))


def test_a_million_centres(device):
    check_search(device, *random_problem(4, 64, 2, 1_000_000, queries=20, tied=True))


@pytest.mark.parametrize(
    "distort",
    [
        pytest.param(lambda x: x * 1e-22, id="distances underflow"),
        pytest.param(lambda x: x * 1e19, id="distances overflow"),
        pytest.param(lambda x: x + 3e5, id="far from the origin"),
        pytest.param(lambda x: x * 1e-4 + np.sign(x), id="finer than float16"),
        pytest.param(lambda x: x**9, id="outliers"),
        pytest.param(lambda x: x * 0, id="all equal"),
    ],
)
def test_values_that_float16_cannot_tell_apart(device, distort):
    codewords, centers, codes = random_problem(3, 200, 2, 5000)
    check_search(device, distort(codewords), centers, codes)


@pytest.mark.parametrize("max_bytes", [0, 400_000])
def test_a_small_budget_gives_the_same_result(device, max_bytes):
    problem = random_problem(8, 256, 3, 3000, queries=2000)
    check_search(device, *problem, methods=("auto", "dense"), max_bytes=max_bytes)
    with pytest.raises(ValueError, match=rf"needs \d+ bytes.* {max_bytes}"):
        make_index(device, *problem[:2], "tree", max_bytes)


def test_tables_across_a_4_gib_border(cuda, roomy_gpu):
    """They take the kernel for any number of subspaces, which keeps whole addresses."""
    problem, segment = random_problem(6, 256, 3, 3000), 1 << 32
    pool = torch.cuda.MemPool()
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    with torch.cuda.use_mem_pool(pool), profiler:
        # The pool keeps this block, and hands it out from its start.
        start = torch.empty(3 * segment, dtype=torch.uint8, device=cuda).data_ptr()
        for mebibytes in range(12):
            size = 2 * segment - start % segment - (mebibytes << 20)
            filler = torch.empty(size, dtype=torch.uint8, device=cuda)
            check_search(cuda, *problem, methods=["tree"])
            del filler
    kernels = " ".join(row.key for row in profiler.key_averages())
    assert "search_kernel<0>" in kernels and "search_kernel<6>" in kernels


def test_many_queries(device):
    check_search(device, *random_problem(3, 16, 2, 200, queries=200_003, tied=True))


@pytest.mark.parametrize("method", METHODS)
def test_the_published_enamine_model(device, data_dir, method):
    model = np.load(data_dir / "pq/enamine_model.npz")
    index = make_index(device, model["codewords"], model["centers"], method)
    labels, _ = index.search(torch.as_tensor(model["codes"], device=device))
    np.testing.assert_array_equal(labels.cpu().numpy(), model["labels"])
    assert index.last_method() == ("dense" if method == "dense" else "tree")


def test_data_that_does_not_prune_takes_the_dense_path(device):
    codewords, centers, codes = random_problem(16, 256, 8, 20_000)
    index = make_index(device, codewords, centers, "auto")
    index.search(torch.as_tensor(codes, device=device))
    assert index.last_method() == "dense"
