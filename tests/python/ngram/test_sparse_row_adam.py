import copy
import io
import pickle

import pytest
import torch
from sparse_gradients import (
    Float64Adam,
    assert_equal,
    in_float64,
    new_table,
    skip_unless_torch_accumulates,
    sparse_gradient,
    twin_of,
)

from hotops.ngram import SparseRowAdam

HALVES = [torch.bfloat16, torch.float16]
each_moment = pytest.mark.parametrize("rowwise", [False, True], ids=["full", "rowwise"])


def take_steps(optimizer, gradients):
    (table,) = optimizer.param_groups[0]["params"]
    for gradient in gradients:
        table.grad = gradient.to(table.device, copy=True)
        optimizer.step()


def assert_follows(optimizer, oracle):
    ((table, state),) = optimizer.state.items()
    expected = (oracle.table, oracle.mean, oracle.square.view(state["exp_avg_sq"].shape))
    for ours, exact in zip((table, state["exp_avg"], state["exp_avg_sq"]), expected, strict=True):
        torch.testing.assert_close(
            ours.cpu().double(), exact, rtol=0, atol=3e-5 * exact.abs().max().item()
        )
    assert state["step"] == oracle.steps


@pytest.mark.parametrize("options", [{}, {"lr": 0.1, "betas": (0.5, 0.8), "eps": 0.3}])
def test_follows_torchs_sparse_adam_on_torchs_embedding(device, options):
    ours = torch.nn.Embedding(30, 7, padding_idx=3, sparse=True, device=device)
    theirs = copy.deepcopy(ours)
    optimizers = (
        SparseRowAdam(ours.parameters(), **options),
        torch.optim.SparseAdam(theirs.parameters(), **options),
    )
    for _ in range(8):
        ids = torch.randint(30, (3, 2, 5), device=device)
        for embedding, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            for micro_batch in ids:
                embedding(micro_batch).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours.weight, theirs.weight)


@each_moment
@pytest.mark.parametrize("dim", [1, 3, 19, 64, 111, 256, 989, 4100])
def test_follows_the_formula(device, dim, rowwise):
    table = new_table(device, dim=dim)
    options = {"lr": 0.05, "betas": (0.8, 0.95), "eps": 1e-2, "rowwise": rowwise}
    optimizer, oracle = SparseRowAdam([table], **options), Float64Adam(table, **options)
    for count in (40, 1, 0, 333, 7):
        table.grad = sparse_gradient(table, count)
        optimizer.step()
        oracle.step(table.grad)
    assert_follows(optimizer, oracle)


@each_moment
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_hot_rows_are_summed_in_float32_and_others_stay(device, dtype, rowwise):
    table = new_table(device, 100, 19, dtype)
    before = table.detach().clone()
    optimizer = SparseRowAdam([table], 0.1, rowwise=rowwise)
    oracle = Float64Adam(table, 0.1, rowwise=rowwise)
    rows = torch.tensor([99] * 9001 + [0] * 3000 + [5, 6, 6])
    table.grad = sparse_gradient(table, rows=rows[torch.randperm(len(rows))])
    optimizer.step()
    oracle.step(table.grad)

    state = optimizer.state[table]
    torch.testing.assert_close(state["exp_avg"].cpu().double(), oracle.mean, rtol=0, atol=1e-4)
    one_ulp = torch.finfo(dtype).eps
    torch.testing.assert_close(table.cpu().double(), oracle.table, rtol=one_ulp, atol=1e-5)
    for changed in (table != before, state["exp_avg"] != 0, state["exp_avg_sq"] != 0):
        assert changed.view(100, -1).any(1).nonzero().flatten().tolist() == [0, 5, 6, 99]


def test_a_row_stays_once_it_is_no_longer_used(device):
    table = new_table(device)
    optimizer = SparseRowAdam([table], 0.1)
    take_steps(optimizer, [sparse_gradient(table, rows=torch.arange(50))])
    state = optimizer.state[table]
    tensors = (table, state["exp_avg"], state["exp_avg_sq"])
    before = [tensor[1:].clone() for tensor in tensors]
    take_steps(optimizer, [sparse_gradient(table, rows=torch.tensor([0, 0]))])
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert_equal([tensor[1:] for tensor in tensors], before)


@pytest.mark.parametrize("form", ["coalesced", "expanded", "transposed", "elements"])
def test_takes_a_gradient_in_any_form(device, form):
    table = new_table(device)
    rows = torch.tensor([[4, 9, 4, 0]], device=device)
    values = torch.randn(8, 4, device=device).T
    values = values[:1, :1].expand(4, 8) if form == "expanded" else values
    gradient = torch.sparse_coo_tensor(rows, values, table.shape, check_invariants=True)
    forms = {"coalesced": gradient.coalesce(), "elements": gradient.to_dense().tril().to_sparse()}
    table.grad = forms.get(form, gradient)
    before = in_float64(table.grad)
    optimizer, oracle = SparseRowAdam([table], 0.1), Float64Adam(table, 0.1)
    optimizer.step()
    oracle.step(table.grad)
    assert_follows(optimizer, oracle)
    assert_equal(in_float64(table.grad), before)


@pytest.mark.parametrize("start", [1.0, -1.5, 0.3])
@pytest.mark.parametrize("dtype", HALVES)
def test_small_updates_add_up_without_bias(device, dtype, start):
    table = torch.nn.Parameter(torch.full((128, 129), start, dtype=dtype, device=device))
    before = table.detach().double()
    ulp = torch.finfo(dtype).eps
    lr, steps = ulp / 50, 200  # Rounding to nearest would lose every update.
    optimizer = SparseRowAdam([table], lr)
    table.grad = torch.ones_like(table).to_sparse(1)
    for _ in range(steps):
        optimizer.step()
    moved = (before - table.detach().double()) / (lr * steps)
    assert moved.mean().item() == pytest.approx(1, abs=0.02)  # Five standard errors.
    # Independent noise spreads by at most 0.5 here, and averages out along rows and columns.
    assert moved.std() < 0.55
    assert max(moved.mean(0).std(), moved.mean(1).std()) < 0.06


def test_tables_and_seeds_have_their_own_rounding_noise(device):
    first = new_table(device, dtype=torch.bfloat16)
    second, same_seed, other_seed = (twin_of(first) for _ in range(3))
    longer = torch.nn.Parameter(torch.cat([first, first]).detach())
    rows, values = torch.arange(50)[None], torch.ones(50, 8, dtype=torch.bfloat16)
    for table in (first, second, same_seed, other_seed, longer):
        gradient = torch.sparse_coo_tensor(rows, values, table.shape, check_invariants=True)
        table.grad = gradient.to(device)
    random_state = torch.get_rng_state()
    SparseRowAdam([first, second]).step()
    SparseRowAdam([same_seed]).step()
    SparseRowAdam([other_seed], seed=1).step()
    SparseRowAdam([longer]).step()
    assert torch.equal(first, same_seed)
    assert not any(torch.equal(first, table) for table in (second, other_seed, longer[:50]))
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("dtype", HALVES)
def test_accumulates_16_bit_gradients(device, dtype):
    skip_unless_torch_accumulates(device, dtype)
    embedding = torch.nn.Embedding(9, 5, sparse=True, device=device, dtype=dtype)
    optimizer = SparseRowAdam(embedding.parameters(), betas=(0.0, 0.9))
    ids = torch.randint(9, (4, 6), device=device)
    for micro_batch in ids:
        (2 * embedding(micro_batch)).sum().backward()
    optimizer.step()
    counts = ids.flatten().bincount(minlength=9).float()
    assert_equal(optimizer.state[embedding.weight]["exp_avg"], 2 * counts[:, None].expand(9, 5))


@pytest.mark.parametrize("kind", ["float", "tensor on the CPU", "tensor on the device"])
def test_a_scheduler_sets_the_rate(device, kind):
    table = new_table(device)
    rates = {
        "float": 0.1,
        "tensor on the CPU": torch.tensor(0.1),
        "tensor on the device": torch.tensor([0.1], dtype=torch.float64, device=device),
    }
    optimizer, oracle = SparseRowAdam([table], rates[kind]), Float64Adam(table, 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(4):
        table.grad = sparse_gradient(table)
        optimizer.step()
        oracle.step(table.grad)
        scheduler.step()
        oracle.lr /= 2
    assert_follows(optimizer, oracle)


def test_each_group_has_its_options_and_a_closure_runs_first(device):
    full, rowwise, unused = (new_table(device) for _ in range(3))
    optimizer = SparseRowAdam([unused, full], 0.1)
    optimizer.add_param_group({"params": [rowwise], "lr": 0.3, "rowwise": True})
    oracles = {full: Float64Adam(full, 0.1), rowwise: Float64Adam(rowwise, 0.3, rowwise=True)}
    ids = torch.tensor([1, 2, 1], device=device)

    def closure():
        rows = [torch.nn.functional.embedding(ids, table, sparse=True) for table in oracles]
        (rows[0] * rows[1]).sum().backward()
        return 7.0

    assert optimizer.step(closure) == 7.0
    assert unused not in optimizer.state
    for table, oracle in oracles.items():
        oracle.step(table.grad)
        torch.testing.assert_close(table.cpu(), oracle.table.float())


@each_moment
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("way", ["state_dict", "deepcopy", "pickle"])
def test_resuming_equals_an_uninterrupted_run(device, way, dtype, rowwise):
    table = new_table(device, dtype=dtype)
    gradients = [sparse_gradient(table) for _ in range(6)]
    whole = SparseRowAdam([table], 0.01, rowwise=rowwise, seed=5)
    take_steps(whole, gradients[:3])
    if way == "state_dict":
        file = io.BytesIO()
        torch.save(whole.state_dict(), file)
        resumed = SparseRowAdam([twin_of(table)], rowwise=rowwise)
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
    else:
        resumed = copy.deepcopy(whole) if way == "deepcopy" else pickle.loads(pickle.dumps(whole))
    for optimizer in (whole, resumed):
        take_steps(optimizer, gradients[3:])
    assert_equal(resumed.param_groups[0]["params"], [table])
    assert_equal(resumed.state_dict()["state"], whole.state_dict()["state"])


def test_takes_over_from_torchs_sparse_adam(device):
    table = new_table(device)
    gradients = [sparse_gradient(table) for _ in range(4)]
    theirs = torch.optim.SparseAdam([table], 0.1)
    take_steps(theirs, gradients[:2])
    twin = twin_of(table)
    ours = SparseRowAdam([twin])
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    for optimizer in (ours, theirs):
        take_steps(optimizer, gradients[2:])
    torch.testing.assert_close(twin, table)


@pytest.mark.parametrize(
    "shapes, rowwise, message",
    [
        ([(50, 8)], True, "saved with rowwise=False, but this optimizer has rowwise=True"),
        ([(51, 8)], False, r"exp_avg of shape \[51, 8\], but got \[50, 8\]"),
        ([(50, 8), (50, 8)], False, "doesn't match the size"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_whole(shapes, rowwise, message):
    saved = SparseRowAdam([table := new_table("cpu")], 0.5)
    take_steps(saved, [sparse_gradient(table)])
    optimizer = SparseRowAdam([new_table("cpu", *shape) for shape in shapes], rowwise=rowwise)
    before = optimizer.state_dict()
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved.state_dict())
    assert optimizer.state_dict() == before


def test_a_dense_gradient_is_refused_before_any_update(device):
    sparse, dense = new_table(device), new_table(device, 6)
    before = sparse.detach().clone()
    sparse.grad, dense.grad = sparse_gradient(sparse), torch.ones_like(dense)
    with pytest.raises(RuntimeError, match=r"\[6, 8\] has a dense gradient.*sparse=True"):
        SparseRowAdam([sparse, dense]).step()
    assert_equal(sparse, before)


@pytest.mark.parametrize(
    "group, message",
    [
        ({"lr": -1.0}, "lr >= 0"),
        ({"lr": float("nan")}, "lr >= 0"),
        ({"lr": torch.ones(2)}, "one element"),
        ({"betas": (0.9, 1.0)}, "betas"),
        ({"betas": (0.9,)}, "betas"),
        ({"eps": 0.0}, "eps > 0"),
        ({"weight_decay": 0.1}, "no weight_decay"),
        ({"maximize": True}, "no maximize"),
        ({"params": [torch.ones(3)]}, r"shape \[3\]"),
        ({"params": [torch.ones(3, 2, dtype=torch.float64)]}, "torch.float64"),
        ({"params": [torch.ones(3, 2).T]}, "contiguous"),
    ],
)
def test_names_a_bad_option(group, message):
    optimizer = SparseRowAdam([new_table("cpu")])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [new_table("cpu")]} | group)
    assert len(optimizer.param_groups) == 1


def test_autograd_notices_a_step_between_forward_and_backward(device):
    table = new_table(device)
    loss = table.square().sum()
    take_steps(SparseRowAdam([table]), [sparse_gradient(table)])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_table_of_more_than_2_to_the_32_values(cuda, roomy_gpu):
    last = 2**32 // 256 + 9
    table = torch.zeros(last + 1, 256, dtype=torch.bfloat16, device=cuda, requires_grad=True)
    rows = torch.tensor([3, 2**31 // 256 + 1, last])
    small = torch.zeros(3, 256, dtype=torch.bfloat16)
    gradient = sparse_gradient(small, rows=torch.tensor([2, 0, 1, 2]))
    oracle = Float64Adam(small, 0.1, rowwise=True)
    oracle.step(gradient)
    table.grad = torch.sparse_coo_tensor(
        rows[gradient._indices()], gradient._values(), table.shape, check_invariants=True
    ).to(cuda)
    optimizer = SparseRowAdam([table], 0.1, rowwise=True)
    optimizer.step()
    tensors = (table.detach(), optimizer.state[table]["exp_avg"])
    changed = [tensor.amax(1).nonzero().flatten().tolist() for tensor in tensors]
    values = [tensor[rows].cpu().double() for tensor in tensors]
    del table, optimizer, tensors
    torch.cuda.empty_cache()
    assert changed == [rows.tolist()] * 2
    torch.testing.assert_close(values, [oracle.table, oracle.mean], rtol=2**-7, atol=1e-6)
