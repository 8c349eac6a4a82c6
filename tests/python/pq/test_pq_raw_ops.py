"""The PQ ops and the index, called directly: any arguments give a result or an ordinary error."""

from concurrent.futures import ThreadPoolExecutor

import pq_oracle
import pytest
import torch

import hotops.pq  # noqa: F401  (registers the fake kernels)
import raw_calls
from raw_calls import on

ops = torch.ops.hotops
Index = torch.classes.hotops._PqIndex
M, K, WIDTH, ROWS, CENTERS = 2, 5, 3, 7, 40
ROW_DTYPES = [torch.uint8, torch.int16, torch.float16, torch.bfloat16, torch.float32, torch.float64]
BAD_VALUES = "below k|labels from 0|finite float32 distance"
each_seed = pytest.mark.parametrize("seed", range(30))


def random_codes(count, m=M, k=K):
    return torch.randint(k, (count, m), dtype=torch.uint8)


def valid_call(name):
    """An argument's name tells what it is, in any op."""
    arguments = {
        "rows": torch.randn(ROWS, M * WIDTH),
        "codewords": torch.randn(M, K, WIDTH),
        "codes": random_codes(ROWS),
        "centers": random_codes(CENTERS),
        "scales": torch.full((M * WIDTH,), 1024.0).double(),
        "sums": torch.zeros(M, K, WIDTH + 1, dtype=torch.int64),
        "pieces": torch.randn(M, ROWS, WIDTH),
        "live": torch.rand(M, K) < 0.3,
        "labels": torch.randint(CENTERS, (ROWS,), dtype=torch.int32),
        "old_labels": torch.randint(CENTERS, (ROWS,), dtype=torch.int32),
        "vectors": torch.randn(CENTERS, M * WIDTH),
        "distances": torch.rand(ROWS),
        "counts": torch.zeros(CENTERS, 2, dtype=torch.int64),
        "significands": torch.zeros(256, dtype=torch.int64),
        "histogram": torch.randint(3, (CENTERS, M, K), dtype=torch.int32),
        "tables": torch.rand(M, K, K),
        "neighbour": torch.zeros(1),
        "target": torch.zeros(ROWS, 1000),
        "source": torch.randn(ROWS, 1000),
        **dict.fromkeys(["seed", "round", "first_subspace", "first_row", "draw"], 3),
        **{"first_center": 1, "count": ROWS},
    }
    if name == "_pq_add_to_clusters":
        arguments["sums"] = torch.zeros(CENTERS, M * WIDTH, dtype=torch.int64)
    return {x.name: arguments[x.name] for x in getattr(ops, name).default._schema.arguments}


OPS = [
    *("pq_encode", "_pq_encode", "pq_decode", "_pq_add_residuals", "_pq_seed", "_pq_row_keys"),
    *("pq_assign", "_pq_tables", "_pq_count_codes", "_pq_update_centers"),
    *("_pq_normalize", "_pq_all_distances", "_pq_add_to_clusters", "_pq_tally"),
]


def test_every_op_has_a_call():
    assert raw_calls.ops_defined_in("pq") == {
        *OPS,
        "_pq_stage",
        "_pq_resolve_pairs",
        "_pq_sort_visits",
    }
    assert raw_calls.methods_of("_PqIndex") == {"__init__", "search", "last_method"}
    assert raw_calls.methods_of("_FlatIndex") == {
        *("__init__", "with_vectors", "prepare", "assign", "nearest", "within")
    }


@pytest.mark.parametrize("name", OPS)
def test_variations(device, name):
    returned = raw_calls.check_variations_on(
        device,
        getattr(ops, name),
        valid_call(name),
        BAD_VALUES,
        # A valid call, which fills terabytes where the system overcommits.
        skip=lambda label: label == f"count {2**40 + ROWS}",
    )
    assert any(label.endswith("spread") for label in returned)


def test_variations_of_staging():
    assert "source spread" in raw_calls.check_variations(ops._pq_stage, valid_call("_pq_stage"))


def test_staging_broadcasts_as_a_copy_does():
    target = torch.zeros(100_000)
    ops._pq_stage(target, raw_calls.fenced(torch.ones(1)))
    assert (target == 1).all()


@pytest.mark.parametrize("method", ["auto", "tree", "dense"])
def test_variations_of_the_index(device, method):
    def search(codewords, centers, method, max_bytes, codes):
        index = Index(codewords, centers, method, max_bytes)
        return index.search(codes), index.last_method()

    schema = torch._C.parse_schema(
        "search(Tensor codewords, Tensor centers, str method, int max_bytes, Tensor codes) -> ()"
    )
    arguments = valid_call("pq_assign") | {"method": method, "max_bytes": 1 << 20}
    returned = raw_calls.check_variations_on(device, search, arguments, BAD_VALUES, schema=schema)
    assert "codes spread" in returned


def test_the_index_reads_the_values_of_a_lazily_negated_tensor(device):
    codes, codewords, centers = on(device, valid_call("pq_assign")).values()
    index = Index(codewords, centers, "tree", 1 << 20)
    assert_same(index.search(torch._neg_view(-codes)), index.search(codes))


def test_threads_may_share_an_index(device):
    codewords, centers = torch.randn(4, 64, 2), random_codes(3000, 4, 64)
    codes = random_codes(19, 4, 64)
    expected = pq_oracle.assign(codes.numpy(), codewords.numpy(), centers.numpy())
    with ThreadPoolExecutor(4) as pool:
        for _ in range(20):
            index = Index(codewords.to(device), centers.to(device), "auto", 1 << 30)
            for results in pool.map(index.search, [codes.to(device)] * 8):
                assert_same(results, expected)


@pytest.mark.parametrize("code", [K, 255])
@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        *((name, "codes") for name in ("pq_decode", "_pq_add_residuals", "_pq_count_codes")),
        *(("pq_assign", tensor) for tensor in ("codes", "centers")),
    ],
)
def test_a_code_without_a_codeword_is_refused(name, tensor, code):
    arguments = valid_call(name)
    arguments[tensor][3, -1] = code
    with pytest.raises(ValueError, match=f"{tensor} below k = {K}, but row 3"):
        getattr(ops, name)(**arguments)


def test_labels_outside_the_histogram_are_not_counted(device):
    arguments = valid_call("_pq_count_codes")
    arguments["labels"][:] = torch.tensor([-(2**31), -1, 0, CENTERS + 1, 2**16, 2**30, 2**31 - 1])
    histogram = raw_calls.fenced(arguments["histogram"].to(device))
    ops._pq_count_codes(**on(device, arguments) | {"histogram": histogram})
    assert_same(histogram, arguments["histogram"])


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -3e38, 1e-45])
@pytest.mark.parametrize("share", [0.2, 1.0])
def test_any_floats_give_codes_and_labels_in_range(device, value, share):
    def spoiled(name, tensor):
        arguments = valid_call(name)
        arguments[tensor].masked_fill_(torch.rand(arguments[tensor].shape) < share, value)
        return on(device, arguments)

    for tensor in ("rows", "codewords"):
        assert ops._pq_encode(**spoiled("_pq_encode", tensor))[0].max() < K
    assert ops._pq_update_centers(**spoiled("_pq_update_centers", "tables")).max() < K
    for tensor in ("rows", "codewords", "scales"):
        arguments = spoiled("_pq_add_residuals", tensor)
        ops._pq_add_residuals(**arguments)
        assert arguments["sums"][..., -1].sum() == ROWS * M
    for tensor in ("pieces", "codewords"):
        arguments = spoiled("_pq_seed", tensor)
        assert_seeded(ops._pq_seed(**arguments), **arguments)
    if abs(value) < torch.inf:
        codes, codewords, centers = spoiled("pq_assign", "codewords").values()
        for method in ("tree", "dense"):
            labels, _ = Index(codewords, centers, method, 1 << 20).search(codes)
            assert 0 <= labels.min() <= labels.max() < CENTERS


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        ("_pq_count_codes", "first_center", -(2**63)),
        ("_pq_seed", "round", 2**32),
        ("_pq_seed", "first_subspace", -1),
        ("_pq_row_keys", "first_row", 2**63 - 1),
        ("_pq_row_keys", "count", -1),
    ],
)
def test_an_integer_out_of_range_is_named(device, name, argument, value):
    with pytest.raises(ValueError, match=f"expected {argument} from 0 to .* but got {value}"):
        getattr(ops, name)(**on(device, valid_call(name)) | {argument: value})


def test_a_histogram_of_too_many_subspaces_is_refused(device):
    m = 2**15 + 1
    codes, labels = random_codes(0, m).to(device), torch.zeros(0, device=device).int()
    with pytest.raises(ValueError, match="histogram's m from 1 to 32768"):
        ops._pq_count_codes(codes, labels, 0, labels.new_zeros(1, m, 1))


def test_counting_refuses_codes_that_it_would_overwrite(device):
    arguments = on(device, valid_call("_pq_count_codes"))
    codes = arguments["histogram"].view(torch.uint8).flatten()[: ROWS * M].view(ROWS, M)
    with pytest.raises(RuntimeError, match="single memory location"):
        ops._pq_count_codes(**arguments | {"codes": codes})


@pytest.mark.parametrize("name", ["pq_encode", "pq_decode", "pq_assign"])
def test_codewords_on_the_meta_device_are_refused(device, name):
    arguments = on(device, valid_call(name))
    with pytest.raises(RuntimeError, match="meta device"):
        getattr(ops, name)(**arguments | {"codewords": arguments["codewords"].to("meta")})


def assert_same(results, expected):
    pairs = (
        [(results, expected)] if torch.is_tensor(results) else zip(results, expected, strict=True)
    )
    for result, wanted in pairs:
        torch.testing.assert_close(result.cpu(), torch.as_tensor(wanted).cpu(), rtol=0, atol=0)


def assert_seeded(seeded, pieces, codewords, live, **_):
    """Live codewords stay, and each other one is a piece of its subspace."""
    seeded, pieces, codewords = (
        x.contiguous().view(torch.int32) for x in (seeded, pieces, codewords)
    )
    assert torch.equal(seeded[live], codewords[live])
    assert (seeded[:, :, None] == pieces[:, None]).all(3).any(2)[~live].all()


def random_problem(seed, device):
    """The generator, codewords, a number of rows, and what calls an op in random strides."""
    rng = raw_calls.seeded(seed)
    shape = rng.choice([1, 2, 5, 17]), rng.choice([1, 2, 17, 256]), rng.choice([1, 3, 8, 50])

    def call(op, *arguments):
        return op(*(raw_calls.restrided(x, rng, device) for x in arguments))

    return rng, 100 * torch.rand(shape), rng.choice([0, 1, 7, 33, 130]), call


@each_seed
def test_random_encoder_steps(device, seed):
    rng, codewords, count, call = random_problem(seed, device)
    m, k, width = codewords.shape
    rows = (100 * torch.rand(count, m * width).double()).to(rng.choice(ROW_DTYPES))
    codes, errors = pq_oracle.encode(rows.float().numpy(), codewords.numpy())
    assert_same(call(ops._pq_encode, rows, codewords), (codes, errors))
    assert_same(call(ops.pq_encode, rows, codewords), codes)
    vectors = call(ops.pq_decode, torch.from_numpy(codes), codewords)
    assert_same(vectors, pq_oracle.decode(codes, codewords.numpy()))

    scales = 2.0 ** torch.randint(30, (m * width,)).double()
    sums = raw_calls.restrided(torch.zeros(m, k, width + 1).long(), rng, device)
    call(
        lambda *x: ops._pq_add_residuals(*x, sums), rows, torch.from_numpy(codes), codewords, scales
    )
    arrays = rows.float().numpy(), codes, codewords.numpy(), scales.numpy()
    assert_same(sums, pq_oracle.residual_sums(*arrays))

    pieces, live = torch.randn(m, count + 1, width), torch.rand(m, k) < 0.8
    seeded = call(ops._pq_seed, pieces, codewords, live, seed, 1).cpu()
    assert_seeded(seeded, pieces, codewords, live)
    assert_same(seeded, ops._pq_seed(pieces, codewords, live, seed, 1))


@each_seed
def test_random_kmeans_steps(device, seed):
    rng, codewords, count, call = random_problem(1000 + seed, device)
    codewords = codewords[..., :8]  # The oracle's tables are slow.
    m, k, _ = codewords.shape
    codes, centers = random_codes(count, m, k), random_codes(rng.choice([1, 3, 33, 140]), m, k)
    tables = pq_oracle.tables(codewords.numpy())
    assert_same(call(ops._pq_tables, codewords), tables)
    labels, distances = pq_oracle.assign(codes.numpy(), codewords.numpy(), centers.numpy())
    assert_same(call(ops.pq_assign, codes, codewords, centers), (labels, distances))

    first = rng.randrange(len(centers))
    centers = centers[first : first + 3]
    counts = pq_oracle.histogram(codes.numpy(), labels, 140, k)[first : first + len(centers)]
    dtype = rng.choice([torch.int32, torch.int64])
    histogram = raw_calls.fenced(torch.zeros(counts.shape, dtype=dtype, device=device))
    call(lambda *x: ops._pq_count_codes(*x, first, histogram), codes, torch.from_numpy(labels))
    assert_same(histogram.long(), counts)
    updated = call(
        lambda *x: ops._pq_update_centers(histogram, *x), torch.from_numpy(tables), centers
    )
    assert_same(updated, pq_oracle.updated_centers(counts, tables, centers.numpy()))


@each_seed
def test_random_staging(seed):
    rng = raw_calls.seeded(seed)
    shape = rng.choice([0, 1, 7, 130]), rng.choice([1, 3, 989])
    source = torch.randint(100, shape).to(rng.choice(ROW_DTYPES))
    target = torch.zeros(shape, dtype=rng.choice([source.dtype, torch.float32]))
    target = raw_calls.restrided(target, rng, "cpu")
    ops._pq_stage(target, raw_calls.restrided(source, rng, "cpu"))
    assert_same(target, source.to(target.dtype))
