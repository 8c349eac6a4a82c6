"""NGramEmbedding's values and gradients, against the formula in Python and float64 index_add."""

import ctypes

import pytest
import torch
from hash_oracle import (
    VOCAB,
    formula,
    make_hasher,
    make_qwen_hasher,
    op_arguments,
    random_ids,
    run_python,
    with_ends,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from hotops.ngram import NGramEmbedding, NGramHasher

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]


def make_embedding(device, head_dim=8, **options):
    return NGramEmbedding(make_hasher(table_size=101, heads=3), head_dim, **options).to(device)


def expected_rows(embedding, ids, **arguments):
    layer = embedding.hasher.layer_ids.index(embedding.layer_id)
    return formula(embedding.hasher, ids, **arguments)[:, :, layer].to(ids.device)


def assert_follows_formula(embedding, ids, **arguments):
    expected = embedding.weight[expected_rows(embedding, ids, **arguments)].flatten(2)
    torch.testing.assert_close(embedding(ids, **arguments), expected, rtol=0, atol=0)


def summed(embedding, rows, values):
    zeros = torch.zeros_like(embedding.weight, dtype=torch.float64)
    return zeros.index_add_(0, rows.flatten(), values.double().reshape(-1, embedding.head_dim))


def table_gradient(embedding, ids, grad, **arguments):
    return torch.autograd.grad(embedding(ids, **arguments), embedding.weight, grad)[0]


def raw_arguments(embedding, ids):
    first = {"table": embedding.weight, "layer": 0, "sparse": False}
    return first | op_arguments(embedding.hasher, ids)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("head_dim", [1, 7, 64, 258])
def test_fetches_the_formulas_rows(device, head_dim, dtype):
    embedding = make_embedding(device, head_dim, dtype=dtype)
    assert embedding.embedding_dim == 6 * head_dim
    for shape in [(1, 1), (3, 2), (2, 111), (0, 4), (4, 0)]:
        assert_follows_formula(embedding, random_ids(*shape, device=device))


@pytest.mark.parametrize("make", [make_hasher, make_qwen_hasher])
@pytest.mark.parametrize("orders, heads", [((1,), 1), ((8, 1, 5), 3), ((2, 3), 70)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_takes_the_hashers_arguments(device, make, orders, heads, dtype):
    hasher = make(orders=orders, heads=heads, table_size=19, layer_ids=(4, 2, 9))
    embedding = NGramEmbedding(hasher, 4, layer_id=2, device=device)
    ids = with_ends(random_ids(40, 2, device=device, dtype=dtype)).T
    mask = torch.rand(2, 40, device=device) > 0.2
    arguments = {
        "cu_seqlens": torch.tensor([0, 0, 1, 50, 50, 80], device=device, dtype=dtype),
        "mask": mask,
        "history": with_ends(random_ids(5, max(orders) - 1, device=device, dtype=dtype)),
    }
    assert_follows_formula(embedding, ids.masked_fill_(~mask, -100), **arguments)
    grad = torch.randint(-9, 9, (2, 40, embedding.embedding_dim), device=device).float()
    expected = summed(embedding, expected_rows(embedding, ids, **arguments), grad)
    assert torch.equal(table_gradient(embedding, ids, grad, **arguments).double(), expected)


@pytest.mark.parametrize("layout", ["offset", "transposed", "sliced"])
def test_takes_a_table_in_any_layout(device, layout):
    embedding, ids = make_embedding(device), random_ids(2, 19, device=device)
    rows = len(embedding.weight)
    values = torch.randn(rows * 9, device=device)
    embedding.weight.data = {
        "offset": values[1 : rows * 8 + 1].view(rows, 8),
        "transposed": values[: rows * 8].view(8, rows).T,
        "sliced": values.view(rows, 9)[:, :8],
    }[layout]
    assert_follows_formula(embedding, ids)
    embedding(ids).sum().backward()  # An expanded gradient.
    expected = summed(embedding, expected_rows(embedding, ids), torch.ones_like(embedding(ids)))
    assert torch.equal(embedding.weight.grad.double(), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("head_dim", [1, 7, 64, 130])
@pytest.mark.parametrize("sparse", [False, True])
def test_gradient_with_hot_rows(device, sparse, head_dim, dtype):
    embedding = make_embedding(device, head_dim, sparse=sparse, dtype=dtype)
    ids = random_ids(1, 3301, device=device)
    ids[:, 200:3200] = 5
    rows = embedding.hasher(ids)
    grad = (torch.randn(1, 3301, embedding.embedding_dim, device=device) + 0.5).to(dtype)
    actual, expected = table_gradient(embedding, ids, grad), summed(embedding, rows, grad)
    assert (actual.dtype, actual.is_sparse) == (dtype, sparse)
    # One rounding to the dtype, and what a float32 sum of 3000 terms loses.
    if sparse or dtype == torch.float64:
        rounding, summing = 0, 1e-13
    else:
        rounding, summing = torch.finfo(dtype).eps / 2, 4e-6
    allowed = rounding * expected.abs() + summing * summed(embedding, rows, grad.abs())
    assert ((actual.double().to_dense() - expected).abs() <= allowed).all()
    again = table_gradient(embedding, ids, grad)
    if sparse:
        assert actual._nnz() == rows.numel()
        assert torch.equal(again._indices(), actual._indices())
        actual, again = actual._values(), again._values()
    assert torch.equal(again, actual)


@pytest.mark.parametrize("sparse", [False, True])
def test_gradients_accumulate(device, sparse):
    embedding = make_embedding(device, sparse=sparse)
    expected = 0
    grad = torch.empty(2, 19, embedding.embedding_dim, device=device)
    for _ in range(3):
        ids = random_ids(2, 19, device=device)
        embedding(ids).backward(grad.random_(9))  # The caller reuses its buffer.
        expected += summed(embedding, expected_rows(embedding, ids), grad)
    embedding(ids[:0]).sum().backward()
    assert torch.equal(embedding.weight.grad.double().to_dense(), expected)


def test_has_second_derivatives(device):
    hasher, ids = NGramHasher(VOCAB, heads=1, table_size=3).to(device), random_ids(1, 5)
    embedding = NGramEmbedding(hasher, 2, device=device, dtype=torch.float64)

    def look_up(table):
        return torch.func.functional_call(embedding, {"weight": table}, ids.to(device))

    assert torch.autograd.gradgradcheck(look_up, embedding.weight, fast_mode=True)


def test_autocast_keeps_the_tables_dtype(device):
    with torch.autocast(device, torch.bfloat16):
        assert_follows_formula(make_embedding(device), random_ids(2, 19, device=device))


def test_a_table_of_millions_of_rows_gets_one_gradient_entry_a_lookup(device):
    hasher = NGramHasher(VOCAB, table_size=500_000)
    embedding = NGramEmbedding(hasher, 1, sparse=True, device=device)
    ids = random_ids(2, 19, device=device)
    grad = table_gradient(embedding, ids, torch.ones(2, 19, 16, device=device))
    assert grad._values().shape == (2 * 19 * 16, 1)
    assert torch.equal(grad._indices()[0], expected_rows(embedding, ids).flatten())


def test_the_gradients_memory_follows_the_tokens(cuda):
    embedding = NGramEmbedding(NGramHasher(VOCAB, table_size=10**5), 64, sparse=True, device=cuda)
    for tokens in (256, 4096):
        ids = random_ids(1, tokens, device=cuda)
        grad = torch.ones(1, tokens, embedding.embedding_dim, device=cuda)
        embedding.zero_grad()
        rows = embedding(ids)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        rows.backward(grad)
        assert torch.cuda.max_memory_allocated() - before < 3 * grad.nbytes


@pytest.mark.parametrize("sparse", [False, True])
def test_a_table_of_more_than_2_to_the_32_values(cuda, roomy_gpu, sparse):
    hasher = NGramHasher(VOCAB, table_size=1_200_000)
    embedding = NGramEmbedding(hasher, 256, sparse=sparse, device=cuda, dtype=torch.bfloat16)
    ids = random_ids(2, 19, device=cuda)
    rows = expected_rows(embedding, ids).flatten()
    assert rows.max() * 256 > 2**32
    assert_follows_formula(embedding, ids)
    grad = torch.randint(1, 9, (2, 19, embedding.embedding_dim), device=cuda).bfloat16()
    actual = table_gradient(embedding, ids, grad)
    used, slots = rows.unique(return_inverse=True)
    expected = grad.new_zeros(len(used), 256).index_add_(0, slots, grad.view(-1, 256))
    if sparse:
        actual = actual.coalesce()
        assert torch.equal(actual.indices()[0], used)
        assert torch.equal(actual.values(), expected)
    else:
        assert torch.equal(actual.amax(1).nonzero()[:, 0], used)
        assert torch.equal(actual[used], expected)


@pytest.mark.parametrize("make", [make_hasher, make_qwen_hasher])
def test_decoding_and_rewinding_equal_the_full_pass(device, make):
    embedding = NGramEmbedding(make(table_size=101), 4, device=device)
    text = with_ends(random_ids(3, 12, device=device))
    context = torch.full((3, 2), embedding.hasher.pad_id, device=device)
    steps = []
    for token in text.split(1, dim=1):
        embedding(random_ids(3, 4, device=device), history=context[:, -2:])  # A rejected draft.
        steps.append(embedding(token, history=context[:, -2:]))
        context = torch.cat([context, token], 1)
    assert torch.equal(torch.cat(steps, 1), embedding(text))


def test_a_decoding_step_is_one_op(device):
    embedding, ids = make_embedding(device), random_ids(4, 3, device=device)
    token, history, called = ids[:, 2:], ids[:, :2], []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            called.append(op)
            return op(*args, **kwargs or {})

    with torch.no_grad(), Recorder():
        embedding(token, history=history)
    assert [op.namespace for op in called] == ["hotops"]


def test_a_decoding_step_is_one_launch_and_replays_with_padded_rows(cuda):
    embedding, ids = make_embedding(cuda), random_ids(4, 3, device=cuda)
    arguments = {"history": ids[:, :2], "mask": torch.ones(4, 1, dtype=torch.bool, device=cuda)}
    embedding(ids[:, 2:], **arguments)
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.no_grad(), torch.cuda.graph(graph):
        rows = embedding(ids[:, 2:], **arguments)
    nodes = ctypes.c_size_t()
    handle = ctypes.c_void_p(graph.raw_cuda_graph())
    assert ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(handle, None, ctypes.byref(nodes)) == 0
    assert nodes.value == 1

    ids.copy_(random_ids(4, 3))
    ids[2], ids[3] = -1, 2**40
    arguments["mask"][2:] = False
    graph.replay()
    expected = embedding.weight[expected_rows(embedding, ids[:, 2:], **arguments)].flatten(2)
    assert torch.equal(rows, expected)


def test_padded_rows_change_no_other_row(device):
    embedding, ids = make_embedding(device), random_ids(4, 3, device=device)
    ids[2], ids[3] = -1, 2**40
    mask = torch.tensor([[1], [1], [0], [0]], device=device)
    rows = embedding(ids[:, 2:], history=ids[:, :2], mask=mask)
    assert torch.equal(rows[:2], embedding(ids[:2])[:, 2:])


@pytest.mark.parametrize("sparse", [False, True])
def test_never_waits_for_the_gpu(cuda, sparse):
    embedding, ids = make_embedding(cuda, sparse=sparse), random_ids(2, 19, device=cuda)
    torch.cuda.set_sync_debug_mode("error")
    try:
        embedding(ids).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert embedding.weight.grad.to_dense().sum() == 2 * 19 * embedding.embedding_dim


@pytest.mark.parametrize("bad_id", [-1, VOCAB, 2**32])
def test_a_bad_id_is_an_error(bad_id):
    with pytest.raises(IndexError, match=f"got {bad_id}"):
        make_embedding("cpu")(torch.tensor([[1, bad_id]]))


def test_a_row_past_the_table_is_an_error():
    embedding = make_embedding("cpu")
    embedding.weight.data = embedding.weight.data[:5]
    with pytest.raises(IndexError):
        embedding(random_ids(2, 19))


def test_a_row_past_the_table_trips_a_device_assertion(cuda):
    result = run_python(
        "from hotops.ngram import *\n"
        "embedding = NGramEmbedding(NGramHasher(9, table_size=5), 4).cuda()\n"
        "embedding.weight.data = embedding.weight.data[:5]\n"
        "embedding(torch.tensor([[1, 2]]).cuda()).cpu()"
    )
    assert "device-side assert" in result.stderr


@pytest.mark.parametrize(
    "options",
    [
        {"hasher": None},
        {"head_dim": 0},
        {"head_dim": 2.5},
        {"layer_id": None},
        {"layer_id": 0},
        {"pad_rows_to": 0},
        {"process_group": "world"},
        {"dtype": torch.int8},
    ],
    ids=str,
)
def test_constructor_names_a_bad_argument(options):
    hasher = make_hasher(table_size=5, layer_ids=(1, 2))
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        NGramEmbedding(**{"hasher": hasher, "head_dim": 4, "layer_id": 1} | options)


@pytest.mark.parametrize(
    "name, value",
    [
        ("table", torch.zeros(700)),
        ("table", torch.zeros(700, 4, dtype=torch.int64)),
        ("layer", 1),
        ("layer", -1),
        ("input_ids", torch.zeros(2, 5)),
        ("input_ids", torch.zeros(5, dtype=torch.int64)),
        ("multipliers", torch.ones(1, 2, dtype=torch.int64)),
        ("primes", torch.ones(1, 5, dtype=torch.int64)),
        ("offsets", torch.ones(2, 6, dtype=torch.int64)),
        ("token_map", torch.ones(5, dtype=torch.int64)),
        ("orders", [0, 3]),
        ("pad_id", VOCAB),
        ("cu_seqlens", torch.zeros(0, dtype=torch.int32)),
        ("mask", torch.ones(2, 4, dtype=torch.bool)),
        ("history", torch.ones(2, 3, dtype=torch.int64)),
    ],
)
def test_op_names_a_bad_argument(device, name, value):
    arguments = raw_arguments(make_embedding(device), random_ids(2, 5, device=device))
    arguments[name] = value.to(device) if isinstance(value, torch.Tensor) else value
    with pytest.raises(
        (ValueError, TypeError, IndexError, RuntimeError), match=f"expected .*{name}"
    ):
        torch.ops.hotops._ngram_embedding(**arguments)


@pytest.mark.parametrize("table_on, ids_on", [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_table_out_of_reach_is_an_error(cuda, table_on, ids_on):
    embedding = make_embedding(table_on)
    embedding.hasher.to(ids_on)
    with pytest.raises((RuntimeError, ValueError), match="table"):
        embedding(random_ids(2, 5, device=ids_on))


def test_opcheck(device):
    ids = random_ids(2, 5, device=device)
    arguments = tuple(raw_arguments(make_embedding(device), ids).values())
    extra = {
        "cu_seqlens": torch.tensor([0, 3, 10], device=device),
        "mask": ids > 99,
        "history": ids[:, :2],
        "pad_is_eos": True,
    }
    torch.library.opcheck(torch.ops.hotops._ngram_embedding, arguments, extra)


@pytest.mark.parametrize(
    "options", [{}, {"sparse": True}, {"sparse": True, "pin_memory": True}], ids=str
)
def test_compiles_once_for_all_sizes(device, options):
    embedding = make_embedding(device, **options)

    def doubled(ids):
        mask = ids > 99
        embedding.prefetch(ids, mask=mask)
        return 2 * embedding(ids, mask=mask)

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager" if options or device == "cuda" else "inductor")
    compiled = torch.compile(doubled, backend=counter, fullgraph=not options, dynamic=True)
    counts = set()
    for shape in [(5, 19), (2, 2), (3, 111)]:
        ids = random_ids(*shape, device=device)
        rows, expected = compiled(ids), doubled(ids)
        assert torch.equal(rows, expected)
        grad = torch.randint_like(rows, 9)
        actual, wanted = (
            torch.autograd.grad(y, embedding.weight, grad)[0] for y in (rows, expected)
        )
        assert actual.is_sparse == embedding.sparse
        assert torch.equal(actual.to_dense(), wanted.to_dense())
        counts.add(counter.frame_count)
    assert len(counts) == 1


def test_a_sparse_table_compiles_whole_for_inference(device):
    embedding, ids = make_embedding(device, sparse=True), random_ids(2, 19, device=device)
    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(embedding, backend="aot_eager", fullgraph=True)
        assert torch.equal(compiled(ids), embedding(ids))
