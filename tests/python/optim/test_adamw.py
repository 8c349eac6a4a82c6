"""AdamW's arithmetic, against torch's in float64."""

import math

import pytest
import torch
from adamw_runs import (
    assert_matches,
    assert_same_bits,
    copies_of,
    make_params,
    params_of,
    run,
    set_gradients,
    snapshot,
)
from torch import nn

import raw_calls
from hotops.optim import AdamW

KERNEL_DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
OPTIONS = [
    {},
    {"amsgrad": True, "betas": (0.8, 0.5)},
    {"maximize": True, "weight_decay": 0.3, "eps": 0.1},
    {"betas": (0.0, 0.0), "fused": True},
]


@pytest.mark.parametrize("clip", [None, 0.5, 1e6])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_float32_matches_torch(device, options, clip):
    params = make_params(device)
    exact = torch.optim.AdamW(copies_of(params, torch.float64), 0.01, **options | {"fused": None})
    ours = AdamW(params, 0.01, max_grad_norm=clip, **options)
    assert_matches(run(ours, range(6)), run(exact, range(6), clip))


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float64, 1e-12), (torch.complex128, 1e-12), (torch.complex64, 1e-5)],
)
def test_float64_and_complex_match_torch(device, dtype, tolerance):
    params = make_params(device, dtype)
    theirs = run(torch.optim.AdamW(copies_of(params), 0.01, amsgrad=True), range(4), 2.0)
    ours = run(AdamW(params, 0.01, amsgrad=True, max_grad_norm=2.0), range(4))
    assert_matches(ours, theirs, tolerance, tolerance / 10)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1.0, 2.0**-13])
def test_a_16_bit_step_gives_a_neighbour_of_the_exact_result(device, dtype, scale):
    ours = run(AdamW(make_params(device, dtype), 0.01, amsgrad=True), range(3), scale=scale)
    exact = torch.optim.AdamW(copies_of(params_of(ours), torch.float64))
    exact.load_state_dict(ours.state_dict())
    for state in exact.state.values():
        state["step"] = state["step"].cpu().clone()
    set_gradients(params_of(ours), 3, scale)
    for p, copy in zip(params_of(ours), params_of(exact), strict=True):
        copy.grad = p.grad.double()
    ours.step()
    exact.step()
    assert_matches(ours, exact, torch.finfo(dtype).eps, 1e-7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("start", "lr"), [(1.0, 1e-4), (-3.0, 1e-4), (2e-6, 1e-8)])
def test_updates_below_the_spacing_add_up(device, dtype, start, lr):
    p = nn.Parameter(torch.full((10_000,), start, dtype=dtype, device=device))
    start = p[0].item()
    optimizer = AdamW([p], lr, weight_decay=0)
    p.grad = torch.ones_like(p)
    for _ in range(100):
        optimizer.step()
    assert start - p.double().mean().item() == pytest.approx(100 * lr, rel=0.05)


def test_bfloat16_second_moments_decay(device):
    p = nn.Parameter(torch.zeros(10_000, dtype=torch.bfloat16, device=device))
    optimizer = AdamW([p])
    for step in range(201):
        p.grad = torch.full_like(p, 1.0 if step == 0 else 0.0)
        optimizer.step()
    mean = optimizer.state[p]["exp_avg_sq"].double().mean().item()
    assert mean == pytest.approx(1e-3 * 0.999**200, rel=0.005)


def test_the_noise_ignores_torchs_seed_but_differs_between_parameters(device):
    def trained(seed):
        torch.manual_seed(seed)
        params = [nn.Parameter(torch.ones(999, device=device).bfloat16()) for _ in range(2)]
        optimizer = AdamW([{"params": [p]} for p in params])
        for p in params:
            p.grad = torch.ones_like(p)
        optimizer.step()
        return optimizer

    assert_same_bits(trained(0), trained(1))
    assert not torch.equal(*params_of(trained(0)))


def test_many_tensors_of_mixed_dtypes_and_devices_share_one_norm(device):
    params = make_params(device, shapes=[(i % 37,) for i in range(300)])
    params += make_params(device, torch.float64) + make_params("cpu")
    exact = torch.optim.AdamW(copies_of(params, torch.float64))
    ours = run(AdamW(params, max_grad_norm=1.0), range(2))
    assert_matches(ours, run(exact, range(2), 1.0))


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_grad_norm_is_that_before_clipping_and_gradients_are_only_read(device, dtype):
    params = make_params(device, dtype)
    optimizer = AdamW([{"params": params[:3]}, {"params": params[3:]}], max_grad_norm=0.1)
    assert optimizer.grad_norm is None
    set_gradients(params, 0)
    before = torch.cat([p.grad.flatten() for p in params])
    optimizer.step()
    torch.testing.assert_close(optimizer.grad_norm, before.double().norm().float())
    assert torch.equal(torch.cat([p.grad.flatten() for p in params]), before)


@pytest.mark.parametrize("clip", [None, 1.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bad", [math.nan, -math.inf, 1e30])
def test_a_step_with_a_non_finite_norm_changes_nothing(device, dtype, clip, bad):
    def make():
        groups = [{"params": [p]} for p in make_params(device, dtype)]
        return AdamW(groups, amsgrad=True, max_grad_norm=clip)

    optimizer = run(make(), [0])
    set_gradients(params_of(optimizer), 9)
    params_of(optimizer)[-1].grad[-1] = bad
    optimizer.step()
    assert not optimizer.grad_norm.isfinite()
    assert_same_bits(run(optimizer, [1]), run(make(), [0, 1]))


def test_parameters_without_a_gradient_keep_their_value_and_step(device):
    ours = AdamW(make_params(device), 0.1)
    theirs = torch.optim.AdamW(make_params(device), 0.1)
    for optimizer in (ours, theirs):
        optimizer.step()
        for step in range(5):
            set_gradients(params_of(optimizer), step)
            for p in [params_of(optimizer)[0], *params_of(optimizer)[step::2]]:
                p.grad = None
            optimizer.step()
    assert_matches(ours, theirs)
    assert len(ours.state) == len(theirs.state)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


LAYOUTS = [torch.clone, channels_last, *raw_calls.STRIDINGS]


@pytest.mark.parametrize("param_layout", LAYOUTS)
def test_any_layouts_of_parameter_gradient_and_state(device, param_layout):
    start = torch.randn(5, 7, 9, 67, device=device)
    p, copy = nn.Parameter(param_layout(start)), nn.Parameter(start.double())
    ours, exact = AdamW([p], 0.1, amsgrad=True), torch.optim.AdamW([copy], 0.1, amsgrad=True)
    for layout in [*LAYOUTS, lambda x: x[:1].expand_as(x)]:
        p.grad = layout(torch.randn_like(start))
        copy.grad = p.grad.double().contiguous()
        ours.step()
        exact.step()
        assert_matches(ours, exact)
        torch.testing.assert_close(ours.grad_norm, copy.grad.norm().float())
        if layout in LAYOUTS:
            ours.state[p]["exp_avg"] = layout(ours.state[p]["exp_avg"].contiguous())


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("moves_params", [False, True])
def test_alignment_changes_no_bit(device, dtype, moves_params):
    params = make_params(device, dtype)
    expected = run(AdamW(copies_of(params), max_grad_norm=1.0), range(2))
    if moves_params:
        params = [nn.Parameter(raw_calls.misaligned(p.detach())) for p in params]
    optimizer = AdamW(params, max_grad_norm=1.0)
    for step in range(2):
        set_gradients(params, step)
        for p in params:
            p.grad = raw_calls.misaligned(p.grad)
        optimizer.step()
    assert_same_bits(optimizer, expected)


def test_a_huge_parameter_is_updated_to_its_end(device, limit):
    p = nn.Parameter(torch.zeros(limit + 5, dtype=torch.bfloat16, device=device))
    p.grad = torch.zeros_like(p)
    p.grad[-2:] = torch.tensor([3.0, -4.0])
    optimizer = AdamW([p], 0.5)
    optimizer.step()
    assert optimizer.grad_norm == 5
    assert p[-3:].tolist() == pytest.approx([0, -0.5, 0.5], rel=0.01)
    assert not p[:-2].any()


def test_a_step_makes_saved_weights_stale(device):
    optimizer = AdamW(make_params(device))
    loss = sum(p.square().sum() for p in params_of(optimizer))
    run(optimizer, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: AdamW([p], max_grad_norm=0), "max_grad_norm > 0"),
        (lambda p: AdamW([p], max_grad_norm=math.nan), "max_grad_norm > 0"),
        (lambda p: AdamW([{"params": [p], "max_grad_norm": 1}]), "covers all groups"),
        (lambda p: AdamW([p], differentiable=True), "differentiable"),
        (lambda p: AdamW([p, p]), "twice"),
        (lambda p: AdamW([p], lr=-1), "learning rate"),
    ],
)
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make(nn.Parameter(torch.ones(2)))


def test_a_sparse_gradient_is_refused_before_anything_changes(device):
    optimizer = run(AdamW([{"params": [p]} for p in make_params(device)]), [0])
    before = snapshot(optimizer)
    last = params_of(optimizer)[-1]
    last.grad = last.grad.to_sparse()
    with pytest.raises(RuntimeError, match="SparseRowAdam"):
        optimizer.step()
    assert_same_bits(optimizer, before)


def raw_call(device):
    lists = ["params", "grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs"]
    return {
        **{name: [torch.rand(3, 4, device=device)] for name in lists},
        **{"steps": [torch.ones((), device=device)], "seeds": [0], "maximize": False},
        **dict.fromkeys(["max_norm", "lr", "beta1", "beta2", "eps", "weight_decay"], 0.5),
        **dict.fromkeys(["lr_scale", "grad_scale", "found_inf"]),
        "norm": torch.ones((), dtype=torch.float64, device=device),
    }


@pytest.mark.parametrize("name", ["grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "steps"])
def test_the_raw_op_refuses_lists_that_do_not_fit(device, name):
    call = raw_call(device)
    for wrong in (call[name] * 2, [torch.ones(2, device=device)]):
        with pytest.raises(RuntimeError, match="AdamW: expected"):
            torch.ops.hotops._adamw(**call | {name: wrong})


def test_the_raw_ops_pass_opcheck(device):
    call = raw_call(device)
    torch.library.opcheck(torch.ops.hotops._adamw, (), call)
    torch.library.opcheck(torch.ops.hotops._gradient_norm, (call["grads"], None))
