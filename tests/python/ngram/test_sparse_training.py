"""Clipping, CombinedOptimizer and loss scaling, alone and around a whole Engram layer."""

import collections
import copy
import math
import pickle

import pytest
import torch
from sparse_gradients import (
    assert_equal,
    in_float64,
    never_waiting,
    new_table,
    skip_unless_torch_accumulates,
    sparse_gradient,
    twin_of,
)

from hotops.ngram import (
    CombinedOptimizer,
    Engram,
    NGramEmbedding,
    NGramHasher,
    SparseRowAdam,
    clip_grad_norm_,
)


def assert_clips_as_torch(parameters, max_norm, norm_type=2.0, rtol=1e-5):
    twins = [torch.zeros(parameter.shape, dtype=torch.float64) for parameter in parameters]
    for twin, parameter in zip(twins, parameters, strict=True):
        twin.grad = in_float64(parameter.grad).clone()
    layouts = [parameter.grad.layout for parameter in parameters]
    expected = torch.nn.utils.clip_grad_norm_(twins, max_norm, norm_type)
    norm = clip_grad_norm_(iter(parameters), max_norm, norm_type)
    assert norm.item() == pytest.approx(expected.item(), rel=1e-5)
    assert [parameter.grad.layout for parameter in parameters] == layouts
    for twin, parameter in zip(twins, parameters, strict=True):
        assert (in_float64(parameter.grad) - twin.grad).norm() <= rtol * twin.grad.norm()


@pytest.mark.parametrize("max_norm", [0.5, 1e6])
@pytest.mark.parametrize("norm_type", [2.0, 1, 3.5, math.inf])
def test_clips_as_torch_clips_the_dense_form(device, norm_type, max_norm):
    parameters = dense, hot, empty, elements, on_host = [
        *(new_table(device) for _ in range(4)),
        new_table("cpu", dim=19),
    ]
    dense.grad = torch.randn_like(dense)
    hot.grad = sparse_gradient(hot, 3000)
    empty.grad = sparse_gradient(empty, 0)
    elements.grad = torch.randn_like(elements).relu().to_sparse()
    on_host.grad = sparse_gradient(on_host)
    assert_clips_as_torch(parameters, max_norm, norm_type)
    assert_clips_as_torch(parameters[::-1], max_norm / 2, norm_type)


@pytest.mark.parametrize("shape", [(9,), (9, 5), (9, 2, 3)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_clips_any_dtype_and_shape(device, dtype, shape):
    table = torch.zeros(shape, dtype=dtype, device=device)
    table.grad = sparse_gradient(table, 500, scale=5000)  # The norm overflows float16.
    assert_clips_as_torch([table], 100.0, rtol=max(1e-5, 2 * torch.finfo(dtype).eps))


def test_gradients_that_share_their_values_are_clipped_once(device):
    tables = [new_table(device) for _ in range(2)]
    ids = torch.tensor([1, 5, 1], device=device)
    rows = sum(torch.nn.functional.embedding(ids, table, sparse=True) for table in tables)
    rows.square().sum().backward()
    assert_clips_as_torch(tables, 0.1)


def test_clipping_dense_gradients_gives_torchs_bits(device):
    ours = new_table(device)
    theirs = twin_of(ours)
    ours.grad, theirs.grad = ours.detach().clone(), ours.detach().clone()
    assert_equal(clip_grad_norm_(ours, 1), torch.nn.utils.clip_grad_norm_(theirs, 1))
    assert_equal(ours.grad, theirs.grad)
    assert clip_grad_norm_([new_table(device)], 1) == 0


def test_clipping_reports_a_norm_that_is_not_finite(device):
    table = new_table(device)
    table.grad = sparse_gradient(table, scale=math.nan)
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(table, 1, error_if_nonfinite=True)
    with pytest.raises(ValueError, match="norm_type >= 0"):
        clip_grad_norm_(table, 1, -1)
    assert clip_grad_norm_(table, 1).isnan()


def small_model(device):
    torch.manual_seed(1)
    embedding = torch.nn.Embedding(20, 6, sparse=True)
    return torch.nn.Sequential(embedding, torch.nn.Linear(6, 3)).to(device)


def optimizers_of(model, fused=False):
    return [
        torch.optim.AdamW(model[1].parameters(), 0.02, fused=fused),
        SparseRowAdam(model[0].parameters(), 0.1, eps=1e-2),  # With this eps, the scale matters.
    ]


def loss_at(model, step):
    ids = torch.randint(20, (15,), generator=torch.Generator().manual_seed(step))
    return model(ids.to(model[0].weight.device)).square().mean()


def train(model, optimizers, steps, schedulers=()):
    for step in steps:
        loss_at(model, step).backward()
        for stepper in (*optimizers, *schedulers):
            stepper.step()
        for optimizer in optimizers:
            optimizer.zero_grad()


@pytest.mark.filterwarnings("error:.*lr_scheduler")
def test_combined_equals_its_parts_under_a_scheduler_and_after_loading(device):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)

    apart, together = small_model(device), small_model(device)
    parts = optimizers_of(apart)
    train(apart, parts, range(6), [schedule(part) for part in parts])
    combined = CombinedOptimizer(optimizers_of(together))
    scheduler = schedule(combined)
    train(together, [combined], range(3), [scheduler])
    combined.load_state_dict(combined.state_dict())
    train(together, [combined], range(3, 6), [scheduler])
    assert_equal(together.state_dict(), apart.state_dict())
    assert set(combined.state) == set(together.parameters())


@pytest.mark.parametrize("way", ["state_dict", "deepcopy", "pickle"])
def test_combined_resumes(device, way):
    model = small_model(device).bfloat16()
    combined = CombinedOptimizer(optimizers_of(model))
    train(model, [combined], range(3))
    if way == "state_dict":
        twin = copy.deepcopy(model)
        resumed = CombinedOptimizer(optimizers_of(twin))
        resumed.load_state_dict(copy.deepcopy(combined.state_dict()))
    elif way == "deepcopy":
        twin, resumed = copy.deepcopy((model, combined))
    else:
        twin, resumed = pickle.loads(pickle.dumps((model, combined)))
    train(model, [combined], range(3, 6))
    train(twin, [resumed], range(3, 6))
    assert_equal(twin.state_dict(), model.state_dict())
    assert_equal(resumed.state_dict()["state"], combined.state_dict()["state"])


def test_combined_runs_a_closure_and_each_hook_once():
    model = small_model("cpu")
    combined = CombinedOptimizer(optimizers_of(model))
    hooks = [
        f"{of}_{at}" for of in ("step", "state_dict", "load_state_dict") for at in ("pre", "post")
    ]
    calls = []
    for hook in hooks:
        getattr(combined, f"register_{hook}_hook")(lambda *_, hook=hook: calls.append(hook))

    def closure():
        calls.append("closure")
        loss_at(model, 0).backward()
        return 7.0

    assert combined.step(closure) == 7.0
    combined.load_state_dict(combined.state_dict())
    assert calls == [hooks[0], "closure", *hooks[1:]]
    assert [state["step"] for state in combined.state.values()] == [1, 1, 1]


def test_combined_names_what_is_wrong():
    model = small_model("cpu")
    dense, sparse = optimizers_of(model)
    with pytest.raises(ValueError, match="at least one"):
        CombinedOptimizer([])
    with pytest.raises(TypeError, match="got a Parameter"):
        CombinedOptimizer(model.parameters())
    with pytest.raises(ValueError, match="more than one optimizer"):
        CombinedOptimizer([torch.optim.AdamW(model.parameters()), sparse])
    with pytest.raises(ValueError, match=r"groups of \[2, 1\] parameters, but got \[2\]"):
        CombinedOptimizer([dense, sparse]).load_state_dict(dense.state_dict())
    with pytest.raises(TypeError, match="one of its"):
        CombinedOptimizer([dense]).add_param_group({"params": [new_table("cpu")]})


@pytest.mark.parametrize("unscale", [False, True], ids=["scaled", "unscaled"])
@pytest.mark.parametrize("form", ["apart", "combined", "combined with fused"])
def test_loss_scaling_changes_nothing_and_skips_overflows(device, form, unscale):
    plain, scaled = small_model(device), small_model(device)
    fused = form == "combined with fused"
    train(plain, optimizers_of(plain, fused), [1, 2, 4])
    parts = optimizers_of(scaled, fused)
    optimizers = parts if form == "apart" else [CombinedOptimizer(parts)]
    scaler = torch.amp.GradScaler(device, init_scale=1024.0)
    for step in range(5):
        scaler.scale(loss_at(scaled, step) * (math.inf if step in (0, 3) else 1)).backward()
        for optimizer in optimizers:
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
    assert scaler.get_scale() == 256
    assert parts[1].state[scaled[0].weight]["step"] == 3
    torch.testing.assert_close(scaled.state_dict(), plain.state_dict())


def engram_layer(device, dtype=torch.float32, pin_memory=False):
    torch.manual_seed(0)
    hasher = NGramHasher(12, heads=2, table_size=101)
    embedding = NGramEmbedding(hasher, 8, sparse=True, pin_memory=pin_memory)
    return Engram(embedding, 24, branches=2).to(device, dtype)


def engram_optimizer(layer, rowwise=False, lr=0.01):
    table = layer.embedding.weight
    others = [parameter for parameter in layer.parameters() if parameter is not table]
    dense = torch.optim.AdamW(others, lr, fused=True)
    return CombinedOptimizer([dense, SparseRowAdam([table], 5 * lr, rowwise=rowwise)])


def engram_loss(layer, ids, hidden):
    """The layer must recall each position's token."""
    return (layer(hidden, ids).float() - ids[:, :, None, None] / 6).square().mean()


def engram_batches(count, device, dtype=torch.float32):
    ids, hidden = torch.randint(12, (count, 2, 33)), torch.randn(count, 2, 33, 2, 24)
    return list(zip(ids.to(device), hidden.to(device, dtype), strict=True))


def engram_step(layer, optimizer, *micro_batches):
    for batch in micro_batches:
        (loss := engram_loss(layer, *batch)).backward()
    clip_grad_norm_(layer.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


@pytest.mark.parametrize("dtype, rowwise", [(torch.float32, False), (torch.bfloat16, True)])
def test_two_runs_of_100_steps_give_identical_tables(device, dtype, rowwise):
    def run():
        layer = engram_layer(device, dtype)
        first = layer.embedding.weight.detach().clone()
        optimizer = engram_optimizer(layer, rowwise)
        batches = engram_batches(100, device, dtype)
        losses = [engram_step(layer, optimizer, batch) for batch in batches]
        assert losses[-1] < losses[0] / 2
        assert (layer.embedding.weight != first).float().mean() > 0.5
        return layer.state_dict()

    assert_equal(run(), run())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_an_engram_table_accumulates_its_gradient(device, dtype):
    skip_unless_torch_accumulates(device, dtype)
    layer = engram_layer(device, dtype)
    table = layer.embedding.weight
    batches = engram_batches(3, device, dtype)
    parts = [torch.autograd.grad(engram_loss(layer, *batch), table)[0] for batch in batches]
    for batch in batches:
        engram_loss(layer, *batch).backward()
    optimizer = SparseRowAdam([table], betas=(0.0, 0.9))
    optimizer.step()
    expected = sum(map(in_float64, parts))
    error = optimizer.state[table]["exp_avg"].cpu() - expected
    assert error.norm() < 4 * torch.finfo(dtype).eps * expected.norm()


def test_a_step_never_waits_for_the_gpu(cuda):
    layer = engram_layer(cuda)
    optimizer = engram_optimizer(layer, lr=torch.tensor(0.01, device=cuda))
    batches = engram_batches(2, cuda)
    scaler = torch.amp.GradScaler(cuda)
    engram_step(layer, optimizer, *batches)
    with never_waiting():
        engram_step(layer, optimizer, *batches)
        scaler.scale(engram_loss(layer, *batches[0])).backward()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.state[layer.embedding.weight]["step"] == 3


def test_a_captured_step_replays(cuda):
    eager = new_table(cuda, dtype=torch.bfloat16)
    captured = twin_of(eager)
    lr = torch.tensor(0.1, device=cuda)
    optimizers = {table: SparseRowAdam([table], lr) for table in (eager, captured)}
    gradient = sparse_gradient(eager)

    def step(table):
        table.grad = gradient
        clip_grad_norm_(table, 1.0)
        optimizers[table].step()

    step(eager)
    step(captured)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(captured)
    for _ in range(3):
        lr /= 2
        gradient._values().normal_()
        step(eager)
        graph.replay()
    assert_equal(captured, eager)


def test_a_table_in_pinned_memory_trains_as_one_on_the_gpu(cuda):
    on_gpu, on_host = engram_layer(cuda), engram_layer(cuda, pin_memory=True)
    table = on_host.embedding.weight
    first = table.detach().clone()
    batches = engram_batches(3, cuda)
    for layer in (on_gpu, on_host):
        optimizer = engram_optimizer(layer)
        for batch in batches:
            engram_step(layer, optimizer, batch)
    assert table.is_pinned()
    assert optimizer.state[table]["exp_avg"].is_cpu
    assert (table - on_gpu.embedding.weight.cpu()).norm() < 1e-2 * (table - first).norm()

    scaler = torch.amp.GradScaler(cuda)
    scaler.scale(engram_loss(on_host, *batches[0])).backward()
    with pytest.raises(RuntimeError, match="host memory"):
        scaler.step(optimizer)


def test_combined_state_behaves_as_torchs():
    def use(optimizer, first, second):
        state, seen = optimizer.state, []
        seen += [len(state), first in state, state.get(first), state.pop(first, None), len(state)]
        seen += [dict(state[first]), len(state)]
        first.grad, second.grad = torch.ones(3), torch.ones(3)
        optimizer.step()
        state[second]["exp_avg"] = torch.full((3,), 5.0)
        state[first] = {}
        state["note"] = {"epoch": 3}
        optimizer.step()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        seen += [optimizer.state["note"], first.tolist(), second.tolist()]
        del optimizer.state[second]
        optimizer.step()
        seen += [float(optimizer.state[p]["step"]) for p in (first, second)]
        optimizer.state.clear()
        seen.append(optimizer.state_dict()["state"])
        optimizer.step()
        optimizer.state = collections.defaultdict(dict, {second: optimizer.state[second]})
        optimizer.step()
        return [*seen, first.tolist(), second.tolist(), float(optimizer.state[first]["step"])]

    ours, theirs = ([torch.nn.Parameter(torch.ones(3)) for _ in range(2)] for _ in range(2))
    combined = CombinedOptimizer([torch.optim.Adam([p], 0.1) for p in ours])
    assert use(combined, *ours) == use(torch.optim.Adam(theirs, 0.1), *theirs)


def test_combined_state_follows_a_replaced_parameter():
    old, new, other = (torch.nn.Parameter(torch.ones(3)) for _ in range(3))
    optimizer = CombinedOptimizer([torch.optim.Adam([other]), torch.optim.Adam([old])])
    old.grad, new.grad = torch.ones(3), torch.ones(3)
    optimizer.step()
    optimizer.state[new] = optimizer.state.pop(old)
    optimizer.param_groups[1]["params"][0] = new
    optimizer.step()
    assert optimizer.optimizers[1].state[new]["step"] == 2
