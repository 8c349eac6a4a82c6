import copy
import itertools
import pickle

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

from hotops.ngram import NGramHasher


def assert_follows_formula(hasher, ids, **arguments):
    rows = hasher(ids, **arguments)
    assert rows.device == ids.device
    torch.testing.assert_close(rows.cpu(), formula(hasher, ids, **arguments), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(1, 1), (300, 1), (3, 2), (5, 111), (0, 4), (4, 0)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"orders": (1,), "heads": 1, "table_size": 1},
        {"orders": (2, 3, 4), "layer_ids": (1, 14), "table_size": (101, 19, 101)},
        {"orders": (8, 1, 5), "heads": 3, "layer_ids": (4, 2, 0, 9)},
        {"orders": (6,), "heads": 70},
        {"orders": (2, 3, 4), "heads": 7},
        {"orders": (2, 4), "heads": 7},
        {"orders": (1, 2, 3, 4, 5), "heads": 1, "layer_ids": tuple(range(10)), "table_size": 50},
        {"orders": (2, 3, 4), "heads": 3, "layer_ids": tuple(range(9)), "table_size": 50},
        {"heads": 151, "table_size": 50},
        {"heads": 2, "table_size": (2**31 - 1, 2**33)},
    ],
    ids=str,
)
def test_follows_the_formula(device, shape, options):
    assert_follows_formula(make_hasher(device, **options), random_ids(*shape, device=device))


def test_hashes_raw_ids_without_a_map(device):
    assert_follows_formula(NGramHasher(VOCAB).to(device), random_ids(2, 19, device=device))


def test_hashes_compressed_ids_beyond_32_bits(device):
    hasher = NGramHasher(token_map=torch.randint(2**48, (VOCAB,)), id_bound=2**48).to(device)
    assert_follows_formula(hasher, random_ids(2, 19, device=device))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("orders", [(2, 3), (1,), (7,)])
@pytest.mark.parametrize(
    "packed, masked, continued", list(itertools.product([False, True], repeat=3))
)
@pytest.mark.parametrize("make", [make_hasher, make_qwen_hasher])
def test_strided_arguments_combine(device, make, dtype, orders, packed, masked, continued):
    ids = with_ends(random_ids(201, 7, device=device, dtype=dtype)).T[1::2, 1::2]
    arguments = {}
    if packed:
        bounds = torch.tensor([0, 0, 1, 3, 3, 100, 150, 257, 300, 300], dtype=dtype, device=device)
        arguments["cu_seqlens"] = bounds.repeat_interleave(2)[::2]
    if masked:
        mask = torch.rand(100, 3, device=device).T > 0.2
        ids[~mask] = -100
        arguments["mask"] = mask if dtype == torch.int32 else mask.long()
    if continued:
        sequences = 9 if packed else 3
        history = random_ids(max(orders) - 1, sequences, device=device, dtype=dtype)
        arguments["history"] = with_ends(history).T
    assert_follows_formula(make(device, orders=orders, heads=2), ids, **arguments)


def test_padding_after_the_last_document_is_never_read(device):
    ids = torch.tensor([[1, 2, 3, -1, 2**40]], device=device)
    cu_seqlens = torch.tensor([0, 1, 3], device=device)
    assert_follows_formula(make_hasher(device), ids, cu_seqlens=cu_seqlens)


@pytest.mark.parametrize("make", [make_hasher, make_qwen_hasher])
def test_decoding_with_history_equals_the_full_pass(device, make):
    hasher, ids = make(device), with_ends(random_ids(3, 19, device=device))
    steps = [hasher(ids[:, t : t + 1], history=ids[:, t - 2 : t]) for t in range(2, 19)]
    assert torch.equal(torch.cat(steps, 1), hasher(ids)[:, 2:])


@pytest.mark.parametrize("make", [make_hasher, make_qwen_hasher])
def test_large_batch_is_the_same_on_any_device_and_thread_count(device, make):
    hasher, ids = make(), with_ends(random_ids(19, 4001))
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = hasher(ids)
        torch.set_num_threads(3)
        assert torch.equal(hasher.to(device)(ids.to(device)).cpu(), expected)
    finally:
        torch.set_num_threads(threads)


def test_is_the_same_under_any_pythonhashseed():
    code = "print(hotops.ngram.NGramHasher(989)(torch.arange(19)[None]).tolist())"
    expected = f"{NGramHasher(VOCAB)(torch.arange(19)[None]).tolist()}\n"
    assert [run_python(code, PYTHONHASHSEED=seed).stdout for seed in "12"] == [expected] * 2


def test_primes_are_the_smallest_unused():
    hasher = NGramHasher(VOCAB, heads=2, table_size=(10, 13), layer_ids=(3, 1))
    assert hasher.primes.tolist() == [[11, 13, 17, 19], [23, 29, 31, 37]]
    assert hasher.offsets.tolist() == [[0, 11, 24, 41], [0, 23, 52, 83]]


def test_given_constants_replace_the_derived_ones(device):
    given = {"multipliers": [3, 5, 7], "primes": torch.tensor([11, 13])}
    with torch.device("meta"):
        hasher = NGramHasher(VOCAB, heads=1, **given)
    ids = torch.tensor([[2, 4, 9]], device=device)
    # At the last position: 9 * 3 ^ 4 * 5 = 15, and 15 ^ 2 * 7 = 1.
    assert hasher.to_empty(device=device)(ids)[0, -1].tolist() == [[15 % 11, 1 + 11]]
    placed = NGramHasher(VOCAB, heads=1, offsets=[100, 0], **given).to(device)
    assert placed(ids)[0, -1].tolist() == [[15 % 11 + 100, 1]]


def test_no_cast_touches_the_constants(device):
    hasher = make_hasher(device)
    before = copy.deepcopy(hasher.state_dict())
    hasher.half().to(torch.bfloat16).type(torch.float32).to(device)
    torch.testing.assert_close(hasher.state_dict(), before, rtol=0, atol=0)


def test_a_checkpoints_constants_take_effect(device):
    saved, ids = make_hasher(device, seed=1, table_size=101), random_ids(2, 19, device=device)
    with torch.device("meta"):
        unallocated = NGramHasher(token_map=range(VOCAB), pad_id=7)
    for hasher in (make_hasher(device).half(), unallocated.to_empty(device=device)):
        hasher.load_state_dict(saved.state_dict())
        assert torch.equal(hasher(ids), saved(ids))


@pytest.mark.parametrize(
    "change",
    [
        {"pad_id": 1},
        {"orders": (3, 2)},
        {"heads": 4},
        {"layer_ids": (1,)},
        {"vocab_size": VOCAB + 1},
        {"token_map": range(VOCAB)},
        {"scheme": "qwen", "eos_id": 0},
    ],
    ids=str,
)
def test_loading_names_a_different_setting(change):
    hasher = NGramHasher(VOCAB)
    before = hasher.multipliers.clone()
    saved = NGramHasher(**{"vocab_size": VOCAB, "seed": 1} | change).state_dict()
    with pytest.raises(RuntimeError, match=f"{next(iter(change))} is .* in the checkpoint, but"):
        hasher.load_state_dict(saved, strict=False)
    assert torch.equal(hasher.multipliers, before)


def test_loading_refuses_part_of_a_hash():
    saved = make_hasher().state_dict()
    del saved["token_map"]
    with pytest.raises(RuntimeError, match=r"lacks.*token_map"):
        make_hasher().load_state_dict(saved, strict=False)


@pytest.mark.parametrize(
    "name", ["multipliers", "primes", "offsets", "token_map", "_settings_json"]
)
def test_loading_refuses_another_hash_that_was_cast(name):
    model, key = torch.nn.Sequential(make_hasher()), f"0.{name}"
    before = copy.deepcopy(model.state_dict())
    saved = torch.nn.Sequential(make_hasher(seed=1)).state_dict()
    saved[key] = saved[key].float()
    with pytest.raises(RuntimeError, match=r"a cast to floats has rounded.*0.multipliers"):
        model.load_state_dict(saved, strict=False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_survives_copying_and_pickling():
    hasher, ids = make_hasher(), random_ids(2, 19)
    for twin in (copy.deepcopy(hasher), pickle.loads(pickle.dumps(hasher))):
        assert torch.equal(twin(ids), hasher(ids))


@pytest.mark.parametrize(
    "options",
    [
        {"vocab_size": None},
        {"vocab_size": 0},
        {"token_map": [0, 1]},
        {"token_map": [0.5] * VOCAB},
        {"token_map": [-1] * VOCAB},
        {"orders": ()},
        {"orders": 3},
        {"orders": (2, 9)},
        {"heads": 0},
        {"table_size": (5, 5, 5)},
        {"table_size": 1e6},
        {"layer_ids": (1, 1)},
        {"pad_id": VOCAB},
        {"seed": -1},
        {"scheme": "other"},
        {"eos_id": 3},
        {"id_bound": VOCAB - 1},
        {"scheme": "qwen"},
        {"eos_id": VOCAB, "scheme": "qwen"},
        {"pad_id": 1, "scheme": "qwen", "eos_id": 2},
        {"token_map": range(VOCAB), "scheme": "qwen", "eos_id": 2},
        {"multipliers": [1, 3]},
        {"multipliers": [1, 3, 4]},
        {"multipliers": [1, 3, -5]},
        {"multipliers": [1, 3, 2**62 + 1]},
        {"multipliers": [1.0, 3.0, 5.0]},
        {"multipliers": [[1, 3], [5, 7], [9, 11]], "layer_ids": (0, 1)},
        {"primes": [0] * 16},
        {"primes": [5] * 15},
        {"offsets": [-1] * 16},
    ],
    ids=lambda options: str(options)[:30],
)
def test_constructor_names_a_bad_argument(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        NGramHasher(**{"vocab_size": VOCAB} | options)


@pytest.mark.parametrize(
    "name, value",
    [
        ("input_ids", torch.zeros(2, 5)),
        ("input_ids", torch.zeros(5, dtype=torch.int64)),
        ("multipliers", torch.ones(1, 2, dtype=torch.int64)),
        ("primes", torch.ones(1, 15, dtype=torch.int64)),
        ("primes", torch.ones(1, 16, dtype=torch.int32)),
        ("offsets", torch.ones(2, 16, dtype=torch.int64)),
        ("token_map", torch.ones(5, dtype=torch.int64)),
        ("orders", []),
        ("orders", [0, 3]),
        ("pad_id", VOCAB),
        ("cu_seqlens", torch.zeros(0, dtype=torch.int32)),
        ("mask", torch.ones(2, 5)),
        ("mask", torch.ones(2, 4, dtype=torch.bool)),
        ("history", torch.ones(2, 3, dtype=torch.int64)),
    ],
)
def test_op_names_a_bad_argument(device, name, value):
    arguments = op_arguments(make_hasher(device), random_ids(2, 5, device=device))
    arguments[name] = value.to(device) if isinstance(value, torch.Tensor) else value
    with pytest.raises((ValueError, TypeError), match=f"expected .*{name}"):
        torch.ops.hotops.ngram_hash(**arguments)


@pytest.mark.parametrize("bad_id", [-1, VOCAB, 2**32])
def test_a_bad_id_is_an_error(bad_id):
    with pytest.raises(IndexError, match=f"from 0 to {VOCAB - 1}, but got {bad_id}$"):
        make_hasher()(torch.tensor([[1, bad_id]]))
    with pytest.raises(IndexError, match=f"got {bad_id}"):
        make_hasher()(torch.tensor([[1]]), history=torch.tensor([[bad_id, 1]]))


@pytest.mark.parametrize("bounds", [[1, 10], [0, 7, 3, 10], [0, 11], [0, 2, 5]])
def test_bad_cu_seqlens_is_an_error(bounds):
    with pytest.raises(ValueError, match="cu_seqlens to rise from 0"):
        make_hasher()(random_ids(2, 5), cu_seqlens=torch.tensor(bounds))


def test_a_bad_id_trips_a_device_assertion(cuda):
    result = run_python("hotops.ngram.NGramHasher(9).cuda()(torch.tensor([[1, -1]]).cuda()).cpu()")
    assert result.returncode != 0
    assert "outside the vocabulary" in result.stdout + result.stderr


def test_constants_on_another_device_are_an_error(device):
    hasher = make_hasher("meta" if device == "cpu" else "cpu")
    with pytest.raises(RuntimeError, match="on the input's device"):
        hasher(random_ids(2, 5, device=device))


def test_opcheck(device):
    ids = random_ids(2, 5, device=device)
    arguments = op_arguments(make_hasher(device), ids)
    bounds = torch.tensor([0, 3, 10], device=device)
    for extra in ({}, {"cu_seqlens": bounds, "mask": ids > 99, "history": ids[:, :2]}):
        torch.library.opcheck(torch.ops.hotops.ngram_hash, tuple(arguments.values()), extra)


def test_compiles_once_for_all_sizes(device):
    hasher = make_hasher(device)
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(hasher, backend=counter, fullgraph=True, dynamic=True)
    for shape in [(5, 19), (2, 2), (3, 111)]:
        ids = random_ids(*shape, device=device)
        assert torch.equal(compiled(ids, mask=ids > 99), hasher(ids, mask=ids > 99))
    assert counter.frame_count == 1


def test_tensor_subclasses_see_the_op():
    class Tagged(torch.Tensor):
        pass

    assert isinstance(make_hasher()(random_ids(2, 5).as_subclass(Tagged)), Tagged)


def test_replays_in_a_cuda_graph(cuda):
    hasher, ids = make_hasher(cuda), random_ids(1, 111, device=cuda)
    cu_seqlens = torch.tensor([0, 19, 111], device=cuda)
    hasher(ids, cu_seqlens=cu_seqlens)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows = hasher(ids, cu_seqlens=cu_seqlens)
    ids.copy_(random_ids(1, 111))
    cu_seqlens.copy_(torch.tensor([0, 50, 100]))
    graph.replay()
    assert torch.equal(rows.cpu(), formula(hasher, ids, cu_seqlens))


def test_writes_more_than_2_to_the_31_rows(cuda, roomy_gpu):
    hasher, ids = make_hasher(cuda), random_ids(1, 1025, device=cuda)
    assert torch.equal(hasher(ids.expand(2**17, -1))[-1:], hasher(ids))


def test_a_hasher_from_the_meta_device_needs_no_checkpoint(device):
    settings = {"token_map": [3, 1, 2, 1], "seed": 5}
    with torch.device("meta"):
        hasher = NGramHasher(**settings)
    assert all(buffer.is_meta for buffer in hasher.buffers())
    ids = torch.randint(4, (2, 9), device=device)
    expected = NGramHasher(**settings).to(device)(ids)
    assert torch.equal(hasher.to_empty(device=device)(ids), expected)


def test_an_argument_that_is_no_tensor_is_named():
    with pytest.raises(RuntimeError, match="argument 'cu_seqlens'"):
        NGramHasher(VOCAB)(torch.zeros(1, 8, dtype=torch.int64), cu_seqlens=[0, 8])
