"""No write to a table in pinned host memory overtakes a lookup that is still queued on the GPU."""

import copy
import ctypes
import io

import pytest
import torch
from hash_oracle import make_hasher, random_ids
from torch.optim.swa_utils import AveragedModel

from hotops.ngram import NGramEmbedding, _pinned, _prefetch
from hotops.optim import SparseRowAdam

# About 100 ms, far longer than any of the writes takes.
DELAY_CYCLES = 200_000_000


def make_embedding(device):
    return NGramEmbedding(make_hasher(table_size=101), 8, pin_memory=True).to(device)


class RawPointerOptimizer(torch.optim.Optimizer):
    """Writes as a C++ extension does."""

    def __init__(self, params):
        super().__init__(params, {})

    def step(self):
        (table,) = self.param_groups[0]["params"]
        ctypes.memset(table.data_ptr(), 0, table.nbytes)


def stepping(optimizer_class, sparse=False, **options):
    def prepare(embedding):
        gradient = torch.ones(embedding.weight.shape)
        embedding.weight.grad = gradient.to_sparse(1) if sparse else gradient
        return optimizer_class([embedding.weight], **options).step

    return prepare


def loading(embedding):
    state = embedding.state_dict() | {"weight": torch.zeros(embedding.weight.shape)}
    return lambda: embedding.load_state_dict(state)


def writing(alias_of, write):
    """The alias is taken before the lookup, and written after it."""

    def prepare(embedding):
        alias = alias_of(embedding)
        return torch.no_grad()(lambda: write(alias))

    return prepare


def weight(embedding):
    return embedding.weight


# Each takes an embedding, and returns a function that changes all of its table.
WRITERS = {
    "AdamW": stepping(torch.optim.AdamW),
    "fused AdamW": stepping(torch.optim.AdamW, fused=True),
    "foreach SGD": stepping(torch.optim.SGD, foreach=True),
    "SparseAdam": stepping(torch.optim.SparseAdam, sparse=True),
    "SparseRowAdam": stepping(SparseRowAdam, sparse=True),
    "raw pointer": stepping(RawPointerOptimizer),
    "load_state_dict": loading,
    "reset_parameters": lambda embedding: embedding.reset_parameters,
    "init": writing(weight, torch.nn.init.uniform_),
    "copy_": writing(weight, lambda table: table.copy_(torch.ones(table.shape))),
    "setitem": writing(weight, lambda table: table.__setitem__(..., 1.0)),
    "operator": writing(weight, lambda table: table.__imul__(2)),
    "out": writing(weight, lambda table: torch.neg(torch.ones(table.shape), out=table)),
    "aten": writing(weight, lambda table: torch.ops.aten.add_.Scalar(table, 1)),
    "foreach": writing(weight, lambda table: torch._foreach_mul_([table], 2.0)),
    "data": writing(lambda embedding: embedding.weight.data, torch.Tensor.zero_),
    "view": writing(lambda embedding: embedding.weight.detach().view(-1)[0:], torch.Tensor.neg_),
    "state dict": writing(lambda embedding: embedding.state_dict()["weight"], torch.Tensor.zero_),
    "new array": writing(weight, lambda table: table.detach().numpy().fill(1)),
}
KEPT_ARRAY = writing(lambda embedding: embedding.weight.detach().numpy(), lambda a: a.fill(1))


@pytest.mark.parametrize("writer", [*WRITERS, "kept array"])
@pytest.mark.parametrize("reader", ["lookup", "prefetch"])
def test_a_write_waits_for_a_queued_lookup(cuda, writer, reader):
    embedding, ids = make_embedding(cuda), random_ids(2, 19, device=cuda)
    write = WRITERS.get(writer, KEPT_ARRAY)(embedding)
    with torch.no_grad():
        # Loads the kernels, which would wait for the GPU.
        embedding.prefetch(ids)
        expected = embedding(ids).cpu()
        torch.cuda._sleep(DELAY_CYCLES)
        if reader == "prefetch":
            embedding.prefetch(ids)
        rows = embedding(ids)
    write()
    assert torch.equal(rows.cpu(), expected)
    assert not torch.equal(embedding(ids).cpu(), expected)


@pytest.mark.parametrize("writer", [*WRITERS, "kept array"])
@torch.no_grad()
def test_a_write_makes_a_prefetch_stale(cuda, writer):
    embedding, ids = make_embedding(cuda), random_ids(2, 19, device=cuda)
    write = WRITERS.get(writer, KEPT_ARRAY)(embedding)
    embedding.prefetch(ids)
    torch.cuda.synchronize()
    write()
    rows = embedding.hasher(ids)[:, :, 0].cpu()
    assert torch.equal(embedding(ids).cpu(), embedding.weight[rows].flatten(2))


@pytest.mark.parametrize("written", [None, "input_ids", "history"])
@torch.no_grad()
def test_an_uncounted_write_to_a_prefetched_input_is_asserted(cuda, monkeypatch, written):
    embedding, checks = make_embedding(cuda), []
    inputs = {"input_ids": random_ids(2, 19, device=cuda), "history": random_ids(2, 2, device=cuda)}
    # A real device assertion would end the process's use of the GPU.
    monkeypatch.setattr(_prefetch, "assert_async", lambda holds, _: checks.append(bool(holds)))
    embedding.prefetch(**inputs)
    if written:
        inputs[written].data.zero_()
    embedding(**inputs)
    assert checks == [name != written for name in inputs]


@torch.no_grad()
def test_averaging_waits_for_a_queued_lookup(cuda):
    model, ids = make_embedding(cuda), random_ids(2, 19, device=cuda)
    average = AveragedModel(model)
    expected = average(ids).cpu()
    model.reset_parameters()
    torch.cuda._sleep(DELAY_CYCLES)
    rows = average(ids)
    average.update_parameters(model)
    assert torch.equal(rows.cpu(), expected)


@torch.no_grad()
def test_a_write_waits_for_a_replayed_graph(cuda):
    embedding, ids = make_embedding(cuda), random_ids(2, 19, device=cuda)
    expected, graph = embedding(ids).cpu(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.cuda._sleep(DELAY_CYCLES)
        rows = embedding(ids)
    graph.replay()
    embedding.weight.zero_()
    assert torch.equal(rows.cpu(), expected)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_write_waits_for_the_device_that_reads_the_table(monkeypatch, writer):
    embedding, waits = copy.deepcopy(make_embedding("cpu")), []
    write = WRITERS[writer](embedding)
    before, reader = embedding.weight.detach().clone(), torch.device("cuda:3")

    def synchronize(device):
        if device == reader:  # Another test's table may be freed meanwhile.
            waits.append(torch.equal(embedding.weight, before))

    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(_pinned.usage_of(embedding.weight), "devices", {reader})
    embedding(random_ids(2, 19)).sum()
    assert not waits
    write()
    assert waits[:1] == [True]
    assert not torch.equal(embedding.weight, before)


def test_a_host_table_is_stored_and_wrapped_as_any_parameter():
    embedding, file = make_embedding("cpu"), io.BytesIO()
    table = embedding.weight
    torch.save([embedding.state_dict(), table], file)
    state, parameter = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert (type(state["weight"]), type(parameter)) == (torch.Tensor, torch.nn.Parameter)
    for each in (table, torch.nn.Parameter(table), type(table)(table.data, requires_grad=True)):
        assert isinstance(each, torch.nn.Parameter)
        assert torch.equal(each, parameter)
