"""A table in pinned host memory, and its prefetch, against the same table on the device."""

import copy
import pickle

import pytest
import torch
from hash_oracle import make_hasher, random_ids
from torch.utils.checkpoint import checkpoint

from hotops.ngram import NGramEmbedding

# About 20 ms, in which work on another stream would overtake.
DELAY_CYCLES = 40_000_000


def make_embedding(device, **options):
    return NGramEmbedding(make_hasher(table_size=101), 8, pin_memory=True, **options).to(device)


def plain_lookup(embedding, ids, **arguments):
    rows = embedding.hasher(ids, **arguments)[:, :, 0]
    return embedding.weight.to(ids.device)[rows].flatten(2)


def assert_works_from_the_host(embedding, device):
    assert embedding.weight.is_cpu
    assert embedding.weight.is_pinned() == torch.cuda.is_available()
    ids = random_ids(2, 19, device=device)
    assert torch.equal(embedding(ids), plain_lookup(embedding, ids))


def count_lookups(embedding):
    """A list that gains the stream of each lookup from now on."""
    streams, look_up = [], embedding._look_up

    def recording(arguments):
        streams.append(torch.cuda.current_stream() if arguments[0].is_cuda else None)
        return look_up(arguments)

    embedding._look_up = recording
    return streams


def test_stays_on_the_host(device):
    embedding = make_embedding("cpu")
    table, values, address = embedding.weight, embedding.weight.clone(), embedding.weight.data_ptr()
    model = torch.nn.Sequential(embedding).to(device)
    assert (embedding.weight is table, table.data_ptr()) == (True, address)
    embedding(random_ids(2, 19, device=device)).sum().backward()
    model.to(device, torch.bfloat16)
    assert torch.equal(table, values.bfloat16())
    assert (table.grad.is_cpu, table.grad.dtype) == (True, torch.bfloat16)
    assert_works_from_the_host(embedding, device)


def test_copies_stay_on_the_host(device):
    embedding = make_embedding(device)
    embedding.prefetch(random_ids(2, 19, device=device))
    for twin in (copy.deepcopy(embedding), pickle.loads(pickle.dumps(embedding))):
        assert twin.weight.data_ptr() != embedding.weight.data_ptr()
        assert torch.equal(twin.weight, embedding.weight)
        assert_works_from_the_host(twin, device)


@pytest.mark.parametrize("start", ["allocated", "to_empty", "assign"])
def test_loads_a_device_tables_checkpoint(device, start):
    saved = NGramEmbedding(make_hasher(table_size=101, seed=1), 8, device=device)
    with torch.device("cpu" if start == "allocated" else "meta"):
        hasher = type(saved.hasher)(token_map=range(989), pad_id=7, table_size=101)
        embedding = NGramEmbedding(hasher, 8, pin_memory=True)
    if start != "assign":
        embedding.to_empty(device=device)
    embedding.load_state_dict(saved.state_dict(), assign=start == "assign")
    assert_works_from_the_host(embedding, device)
    ids = random_ids(2, 19, device=device)
    assert torch.equal(embedding(ids), saved(ids))


def test_is_not_rounded_up_by_torchs_pinned_allocator(cuda):
    torch.empty(1, pin_memory=True)
    before = torch.cuda.host_memory_stats()
    embedding = NGramEmbedding(make_hasher(table_size=1031), 65, pin_memory=True)
    assert embedding.weight.is_pinned()
    assert embedding.weight.untyped_storage().nbytes() == embedding.weight.nbytes
    key = "allocated_bytes.current"
    assert torch.cuda.host_memory_stats()[key] <= before[key]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("prefetched", [False, True])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_gradient_arrives_on_the_host(device, sparse, prefetched, checkpointed):
    embedding, ids = make_embedding(device, sparse=sparse), random_ids(2, 19, device=device)
    scale = torch.randint(9, (2, 19, 128), device=device).float().requires_grad_()
    (expected,) = torch.autograd.grad(
        (plain_lookup(embedding, ids) * scale).sum(), embedding.weight
    )

    def loss():
        return (embedding(ids) * scale).sum()

    if prefetched:
        embedding.prefetch(ids)
    (checkpoint(loss, use_reentrant=False) if checkpointed else loss()).backward()
    assert embedding.weight.grad.is_sparse == sparse
    assert torch.equal(embedding.weight.grad.to_dense(), expected)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_prefetch_is_used_once_and_runs_on_a_side_stream(cuda, mode):
    embedding = make_embedding(cuda)
    streams = count_lookups(embedding)
    with mode():
        ids = random_ids(4, 5, device=cuda)
        embedding.prefetch(ids[:, 2:], history=ids[:, :2])
        for lookups in (1, 2):
            rows = embedding(ids[:, 2:], history=ids[:, :2])
            assert torch.equal(rows, plain_lookup(embedding, ids)[:, 2:])
            assert len(streams) == lookups
    assert streams[0] != streams[1] == torch.cuda.current_stream()
    del embedding._look_up


@pytest.mark.parametrize("late", ["ids", "lookup"])
def test_a_prefetch_keeps_the_streams_in_order(cuda, late):
    embedding = make_embedding(cuda)
    ids, real_ids = random_ids(2, 2, 111, device=cuda)
    streams = count_lookups(embedding)
    embedding.prefetch(ids)
    embedding(ids)
    with torch.cuda.stream(streams[0] if late == "lookup" else torch.cuda.current_stream()):
        torch.cuda._sleep(DELAY_CYCLES)
    ids.copy_(real_ids)
    embedding.prefetch(ids)
    rows = embedding(ids).clone()
    ids.fill_(-100)
    assert len(streams) == 2
    assert torch.equal(rows, plain_lookup(embedding, real_ids))
    del embedding._look_up


def fused_step(embedding, ids):
    embedding.weight.grad = torch.ones_like(embedding.weight)
    torch.optim.Adam([embedding.weight], lr=1, fused=True).step()


CHANGES = {
    "ids": lambda embedding, ids: ids.copy_(ids.flip(1)),
    "table": lambda embedding, ids: embedding.weight.detach().add_(1),
    "fused optimizer": fused_step,
    "replaced table": lambda embedding, ids: setattr(
        embedding, "weight", torch.nn.Parameter(embedding.weight + 1)
    ),
    "checkpoint": lambda embedding, ids: embedding.load_state_dict(
        make_embedding("cpu").state_dict()
    ),
    "hash": lambda embedding, ids: embedding.hasher.multipliers.sub_(2),
    "dtype": lambda embedding, ids: embedding.half(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_prefetch_is_seen(device, change):
    embedding, ids = make_embedding(device), random_ids(2, 19, device=device)
    before = plain_lookup(embedding, ids)
    embedding.prefetch(ids)
    CHANGES[change](embedding, ids)
    rows = embedding(ids)
    assert torch.equal(rows, plain_lookup(embedding, ids))
    assert not torch.equal(rows.float(), before)


def test_changed_inference_ids_are_seen(device):
    embedding = make_embedding(device)
    with torch.inference_mode():
        ids = random_ids(2, 19, device=device)
        embedding.prefetch(ids)
        ids.copy_(ids.flip(1))
        assert torch.equal(embedding(ids), plain_lookup(embedding, ids))


def test_a_call_that_differs_from_the_prefetch_looks_up_afresh(device):
    embedding, ids = make_embedding(device), random_ids(2, 19, device=device)
    for other, arguments in [(ids.flip(0), {}), (ids[:1], {}), (ids, {"mask": ids > 500})]:
        embedding.prefetch(ids)
        rows = embedding(other, **arguments)
        assert torch.equal(rows, plain_lookup(embedding, other, **arguments))
    with torch.no_grad():
        embedding.prefetch(ids)
    assert embedding(ids).requires_grad


@pytest.mark.parametrize("prefetch", ["before", "inside"])
@torch.no_grad()
def test_replays_in_a_cuda_graph(cuda, prefetch):
    embedding, ids = make_embedding(cuda), random_ids(4, 1, device=cuda)
    embedding.prefetch(ids)
    embedding(ids)
    if prefetch == "before":
        embedding.prefetch(ids)
    graph, spare = torch.cuda.CUDAGraph(), make_embedding("cpu")
    with torch.cuda.graph(graph):
        del spare  # As the garbage collector may.
        if prefetch == "inside":
            embedding.prefetch(ids)
        rows = embedding(ids)
    ids.copy_(random_ids(4, 1))
    graph.replay()
    assert torch.equal(rows, plain_lookup(embedding, ids))
