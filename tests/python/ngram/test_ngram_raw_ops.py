"""The n-gram ops, called directly: any arguments give a result or an ordinary error."""

import pytest
import torch
from hash_oracle import VOCAB, formula, make_hasher, make_qwen_hasher, op_arguments, random_ids
from sparse_gradients import Float64Adam, assert_equal, sparse_gradient

import raw_calls
from hotops import _C
from raw_calls import on

ops = torch.ops.hotops
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
BAD_VALUES = "expected (rows from|the ids in|cu_seqlens to rise|positive)|index out of range"
each_seed = pytest.mark.parametrize("seed", range(30))


def hash_call():
    hasher = make_hasher(heads=4, table_size=11, layer_ids=(0, 1))
    return op_arguments(hasher, random_ids(4, 9)) | {
        "orders": [2, 3],
        "cu_seqlens": torch.tensor([0, 1, 1, 7, 20, 36]),
        "mask": torch.rand(4, 9) > 0.2,
        "history": random_ids(5, 2),
        "pad_is_eos": True,
    }


def lookup_call(**option):
    arguments = hash_call()
    table = torch.randn(int(arguments["primes"][1].sum()), 6)
    return {"table": table, "layer": 1, **option, **arguments}


def merge_call():
    return {"rows": torch.tensor([6, 0, 2, 6, 1]), "values": torch.randn(5, 4), "table_rows": 7}


def adam_call():
    return {
        **{name: torch.rand(5, 4) for name in ("table", "exp_avg", "exp_avg_sq")},
        **{"rows": torch.tensor([1, -1, 4]), "sums": torch.randn(3, 4)},
        **{name: torch.tensor(2.0) for name in ("step", "lr_scale", "grad_scale")},
        **{"lr": 0.5, "beta1": 0.5, "beta2": 0.75, "eps": 0.25, "seed": 0},
        "found_inf": torch.tensor(0.0),
    }


def gate_call(**others):
    hidden, key = torch.randn(2, 3, 5, 2, 8)
    return {"hidden": hidden, "key": key, "gain": torch.randn(2, 8), **others}


def mix_call(**others):
    return {
        **{"gates": torch.rand(3, 5, 2), "value": torch.randn(3, 5, 8)},
        **{"taps": torch.randn(2, 8, 4), "documents": torch.randint(2, (3, 5)).cumsum(1)},
        **{"dilation": 2, "eps": 1e-5, **others},
    }


CALLS = {
    "ngram_hash": hash_call,
    "_ngram_embedding": lambda: lookup_call(sparse=False),
    "_ngram_lookup": lambda: lookup_call(keep_rows=True),
    "_merge_rows": merge_call,
    "_dense_table_gradient": merge_call,
    "_sparse_row_adam": adam_call,
    "_engram_gate": lambda: gate_call(eps=1e-5),
    "_engram_mix": mix_call,
}
GPU_ONLY_CALLS = {
    "_engram_gate_forward": lambda: gate_call(eps=1e-5),
    "_engram_gate_backward": lambda: gate_call(
        grad_gates=torch.randn(3, 5, 2), slopes=torch.randn(3, 5, 2, 3)
    ),
    "_engram_mix_forward": mix_call,
    "_engram_mix_backward": lambda: mix_call(
        grad_output=torch.randn(3, 5, 2, 8), mean_squares=torch.rand(3, 5)
    ),
}


def test_every_op_has_a_call():
    defined = raw_calls.ops_defined_in("ngram") | raw_calls.ops_defined_in("optim")
    defined -= {"_adamw", "_gradient_norm"}  # See optim/test_adamw.py.
    assert defined == CALLS.keys() | GPU_ONLY_CALLS.keys()


@pytest.mark.parametrize("name", CALLS)
def test_variations(device, name):
    # ATen's sums follow the strides.
    tolerances = {"rtol": 1e-5, "atol": 1e-5} if name.startswith("_engram") else {}
    returned = raw_calls.check_variations_on(
        device,
        getattr(ops, name),
        CALLS[name](),
        BAD_VALUES,
        # A valid call, which fills terabytes where the system overcommits.
        skip=lambda label: label == f"table_rows {2**40 + 7}" and name == "_dense_table_gradient",
        **tolerances,
    )
    assert any(label.endswith("spread") for label in returned)


@pytest.mark.parametrize("name", GPU_ONLY_CALLS)
def test_variations_of_gpu_kernels(cuda, name):
    returned = raw_calls.check_variations(getattr(ops, name), on(cuda, GPU_ONLY_CALLS[name]()))
    assert any(label.endswith("spread") for label in returned)


@pytest.mark.parametrize("name", GPU_ONLY_CALLS)
def test_gpu_kernels_refuse_the_cpu(name):
    op, arguments = getattr(ops, name), GPU_ONLY_CALLS[name]()
    with pytest.raises(RuntimeError, match="takes a CUDA tensor"):
        op(**arguments)
    labels = {label for label, *_ in raw_calls.variations(op.default._schema, arguments)}
    returned = labels - raw_calls.refusals(op, arguments).keys()
    assert all(label.endswith("on meta") for label in returned)


def test_variations_of_the_direct_hash_binding(device):
    def binding(**arguments):
        return _C.ngram_hash(*(arguments[x.name] for x in schema.arguments))

    schema, arguments = ops.ngram_hash.default._schema, hash_call()
    raw_calls.check_variations_on(device, binding, arguments, BAD_VALUES, schema=schema)
    assert_equal(binding(**on(device, arguments)).cpu(), ops.ngram_hash(**arguments))


@pytest.mark.parametrize("name", ["ngram_hash", "_ngram_embedding", "_ngram_lookup"])
@pytest.mark.parametrize(
    ("tensor", "values", "message"),
    [
        ("input_ids", [-1, VOCAB, 2**32, -(2**63)], "ids in input_ids"),
        ("history", [-1, VOCAB, 2**32, -(2**63)], "ids in input_ids and history"),
        ("cu_seqlens", [-1, 37, 2**32 + 36, -(2**63), 2**63 - 1], "cu_seqlens to rise"),
        ("primes", [0, -1, -(2**63)], "positive primes"),
    ],
)
def test_bad_values_are_refused(name, tensor, values, message):
    for value in values:
        arguments = CALLS[name]() | {"mask": None, "pad_is_eos": False}
        arguments[tensor].view(-1)[-1] = value
        with pytest.raises((IndexError, ValueError), match=message):
            getattr(ops, name)(**arguments)


@pytest.mark.parametrize("value", [-1000, 1000, 2**32, -(2**63), 2**63 - 1])
@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("_ngram_lookup", "offsets"),
        ("_merge_rows", "rows"),
        ("_dense_table_gradient", "rows"),
        ("_sparse_row_adam", "rows"),
    ],
)
def test_a_row_outside_the_table_is_refused_before_any_write(name, tensor, value):
    arguments = CALLS[name]()
    arguments[tensor].view(-1)[-1] = value
    before = {key: x.clone() for key, x in arguments.items() if torch.is_tensor(x)}
    with pytest.raises(IndexError, match="expected rows from 0 to"):
        getattr(ops, name)(**arguments)
    assert_equal({key: arguments[key] for key in before}, before)


def test_any_constants_keep_a_row_in_its_heads_range(device):
    arguments = hash_call()
    for name in ("token_map", "multipliers"):
        arguments[name] = torch.randint(-(2**63), 2**63 - 1, arguments[name].shape) | 1
    arguments["primes"][0, :4] = torch.tensor([1, 2**31, 2**32 + 1, 2**63 - 1])
    arguments["offsets"] = torch.zeros_like(arguments["offsets"])
    rows = ops.ngram_hash(**on(device, arguments)).cpu()
    assert ((rows >= 0) & (rows < arguments["primes"])).all()


def test_a_count_of_lookups_that_overflows_is_refused(device):
    arguments = on(device, lookup_call(keep_rows=True))
    arguments |= {"cu_seqlens": None, "mask": None, "history": None}
    arguments["input_ids"] = arguments["input_ids"][:1, :1].expand(1, 2**61)
    with pytest.raises(ValueError, match="lookups"):
        ops._ngram_lookup(**arguments | {"table": arguments["table"][:, :0]})


@pytest.mark.parametrize("name", ["table", "exp_avg", "exp_avg_sq"])
def test_adam_refuses_rows_that_it_would_overwrite(device, name):
    arguments = on(device, adam_call())
    rows = arguments[name].view(torch.int64).flatten()[:3].copy_(torch.arange(3))
    with pytest.raises(RuntimeError, match="single memory location"):
        ops._sparse_row_adam(**arguments | {"rows": rows})


@pytest.mark.parametrize(
    ("name", "tensor"),
    [("ngram_hash", "token_map"), ("_ngram_lookup", "table"), ("_sparse_row_adam", "sums")],
)
def test_one_tensor_on_the_meta_device_is_refused(device, name, tensor):
    arguments = on(device, CALLS[name]())
    with pytest.raises(RuntimeError, match="meta device"):
        getattr(ops, name)(**arguments | {tensor: arguments[tensor].to("meta")})


def random_hash(rng, device):
    """The op's arguments in random strides, and the rows that they should give."""
    hasher = rng.choice([make_hasher, make_qwen_hasher])(
        orders=rng.sample(range(1, 9), rng.randint(1, 3)),
        heads=rng.choice([1, 2, 3, 4, 9]),
        table_size=rng.choice([1, 19, 500]),
        layer_ids=range(rng.randint(1, 3)),
    )
    integers = [torch.int32, torch.int64]
    ids = random_ids(rng.choice([0, 1, 2, 3, 5]), rng.choice([0, 1, 2, 7, 19, 65]))
    options, sequences = {}, len(ids)
    if rng.random() < 0.5:
        cuts = sorted(rng.randint(0, ids.numel()) for _ in range(rng.randrange(6)))
        options["cu_seqlens"] = torch.tensor([0, *cuts, ids.numel()], dtype=rng.choice(integers))
        sequences = len(cuts) + 1
    if rng.random() < 0.5:
        mask = torch.rand(ids.shape) > 0.2
        options["mask"] = mask.to(rng.choice([torch.bool, torch.uint8, *integers]))
    if rng.random() < 0.5:
        history = random_ids(sequences, max(hasher.orders) - 1)
        options["history"] = history.to(rng.choice(integers))
    arguments = op_arguments(hasher, ids.to(rng.choice(integers))) | options
    arguments = {name: raw_calls.restrided(x, rng, device) for name, x in arguments.items()}
    return arguments | {"pad_is_eos": hasher.scheme == "qwen"}, formula(hasher, ids, **options)


@each_seed
def test_random_hashes(device, code_path, seed):
    arguments, expected = random_hash(raw_calls.seeded(seed), device)
    assert_equal(ops.ngram_hash(**arguments).cpu(), expected)


@each_seed
def test_random_lookups_and_their_gradients(device, seed):
    rng = raw_calls.seeded(1000 + seed)
    arguments, all_rows = random_hash(rng, device)
    layer, dtype = rng.randrange(all_rows.size(2)), rng.choice([*FLOATS, torch.float64])
    rows = all_rows[:, :, layer]
    table = torch.randn(int(arguments["primes"][layer].sum()), rng.choice([1, 3, 8, 36])).to(dtype)
    learned = raw_calls.restrided(table, rng, device).requires_grad_()
    output = ops._ngram_embedding(learned, layer, False, **arguments)
    assert_equal(output.detach().cpu(), table[rows].flatten(2))

    upstream = torch.randint(-2, 3, output.shape).to(dtype)  # Integers sum exactly.
    output.backward(raw_calls.restrided(upstream, rng, device))
    entries = upstream.double().view(rows.numel(), table.size(1))
    expected = torch.zeros(table.shape).double().index_add_(0, rows.flatten(), entries)
    assert_equal(learned.grad.cpu(), expected.to(dtype))


@each_seed
def test_random_merges_and_adam_steps(device, seed):
    rng = raw_calls.seeded(seed)
    table = torch.randn(rng.choice([1, 2, 19, 300]), rng.choice([1, 3, 4, 36, 131]))
    table, rowwise = table.to(rng.choice(FLOATS)), rng.random() < 0.5
    gradient = sparse_gradient(table, rng.choice([0, 1, 7, 65, 500]))
    gradient._values().mul_(4).round_()  # Integers sum exactly.
    oracle = Float64Adam(table, 0.1, rowwise=rowwise)
    oracle.step(gradient)

    def restrided(*tensors):
        return [raw_calls.restrided(x, rng, device) for x in tensors]

    entries = restrided(gradient._indices()[0], gradient._values())
    dense = ops._dense_table_gradient(*entries, len(table))
    assert_equal(dense.cpu(), gradient.double().to_dense().to(table.dtype))

    state = [table, torch.zeros(table.shape), torch.zeros(table.shape[: 1 if rowwise else 2])]
    state = [rng.choice([torch.clone, raw_calls.misaligned])(x.to(device)) for x in state]
    merged = restrided(*ops._merge_rows(*entries, len(table)))
    step = torch.ones((), device=device)
    ops._sparse_row_adam(*state, *merged, step, 0.1, None, 0.9, 0.999, 1e-8, seed, None, None)
    # Stochastic rounding may go to either neighbour.
    rtols = [max(torch.finfo(table.dtype).eps, 1e-5), 1e-5, 1e-5]
    for x, exact, rtol in zip(
        state, [oracle.table, oracle.mean, oracle.square], rtols, strict=True
    ):
        torch.testing.assert_close(x.cpu().double(), exact.view(x.shape), rtol=rtol, atol=1e-6)
