"""`hotops.nn.Linear(fp8=True)`, and FP8 layers inside a fused sublayer."""

import pytest
import torch
import torch.nn.functional as F
from nn_cases import linear_layer
from nn_oracle import DTYPES, each_sampled, leaves
from nn_probes import assert_replays
from torch.utils.checkpoint import checkpoint

import fp8_reference as reference
import hotops
from fp8_reference import error
from hotops.nn._sublayer import sublayer

fp8_linear = torch.ops.hotops._fp8_linear

# One rounding to bfloat16 and the GPU's short accumulator.
SUMS = 2**-8
# Rounding a normal variable to e4m3 costs 2.7%, and a matmul has two such operands.
ONE_MATMUL = 0.045


def results(function, inputs, dy=None):
    """The output, then the gradients."""
    inputs = leaves(inputs)
    y = function(*inputs)
    dy = torch.linspace(0, 1e4, y.numel(), device=y.device).sin().view_as(y) if dy is None else dy
    return [y, *torch.autograd.grad(y, inputs, dy.to(y.dtype))]


def operands(device, shape=(111, 64), outputs=48, dtype=torch.bfloat16):
    x = torch.randn(shape, device=device, dtype=dtype)
    return [x, *linear_layer(x, outputs)], torch.randn(*shape[:-1], outputs).to(x)


def exact_results(function, inputs, dy=None):
    return results(function, [each.double() for each in inputs], dy)


@each_sampled(
    24,
    shape=[(64,), (1, 16), (2, 19), (3, 37, 128), (989, 272), (130, 2048)],
    outputs=[1, 16, 37, 528],
    dtype=DTYPES,
    autocast=[False, True],
)
def test_the_three_matmuls_follow_the_recipe(device, shape, outputs, dtype, autocast):
    (x, weight, bias), dy = operands(device, shape, outputs, dtype)
    low = torch.bfloat16 if autocast else dtype
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        y, dx, dw, db = results(fp8_linear, [x, weight, bias], dy)
    assert (y.dtype, y.shape) == (low, dy.shape)
    rows, dy = x.to(low).view(-1, shape[-1]), dy.to(low).view(-1, outputs)
    expected = reference.linear_and_gradients(rows, weight, bias.to(low), dy)
    for actual, exact in zip((y, dx, dw, db), (*expected, dy.double().sum(0)), strict=True):
        assert error(actual.flatten(), exact.flatten()) < 2 * SUMS


def test_the_module_is_torchs_with_fp8_matmuls(device):
    ours, theirs = hotops.nn.Linear(64, 48, device=device, fp8=True), torch.nn.Linear(64, 48)
    theirs.to(device).load_state_dict(ours.state_dict())
    x = torch.randn(111, 64, device=device)
    for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
        with mode():
            assert 0.01 < error(ours(x), theirs(x)) < ONE_MATMUL
    assert "fp8=True" in repr(ours) and "fp8" not in repr(hotops.nn.Linear(2, 2))
    assert ours(x[:0]).shape == (0, 48)
    assert torch.equal(ours.double()(x.double()), theirs.double()(x.double()))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        ours.float()(x[:, :32])


@pytest.mark.parametrize("size", [1e-30, 1e-8, 1e20])
def test_gradients_of_any_size_keep_their_precision(device, size):
    inputs, dy = operands(device)
    pairs = results(fp8_linear, inputs, dy * size), exact_results(F.linear, inputs, dy * size)
    assert all(error(*pair) < ONE_MATMUL for pair in zip(*pairs, strict=True))


def test_an_outlier_costs_other_tokens_no_precision(device):
    inputs, dy = operands(device)
    inputs[0][0, 0], dy[1, 0] = 1e6, 1e6
    ours, exact = results(fp8_linear, inputs, dy), exact_results(F.linear, inputs, dy)
    assert all(error(ours[i][2:], exact[i][2:]) < ONE_MATMUL for i in (0, 1))
    assert error(ours[2][1:, 1:], exact[2][1:, 1:]) < 4 * ONE_MATMUL  # Two tokens are lost.


def test_float16s_largest_value_comes_back_finite(device):
    (x, weight, _), dy = operands(device, dtype=torch.float16)
    x[0, 0] = torch.finfo(torch.float16).max
    x, weight = leaves([x, weight])
    dy /= 16
    (gradient,) = torch.autograd.grad(fp8_linear(x, weight, None), weight, dy, create_graph=True)
    assert error(gradient, dy.double().T @ x.double()) < ONE_MATMUL


def test_zeros_give_zeros(device):
    (x, weight, bias), dy = operands(device)
    found = results(fp8_linear, [x * 0, weight * 0, bias * 0], dy * 0)
    assert not any(each.any() for each in found)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", range(3), ids=["input", "weight", "gradient"])
def test_what_is_not_finite_comes_out(device, where, value):
    inputs, dy = operands(device)
    (*inputs[:2], dy)[where][3, 5] = value
    ours, theirs = results(fp8_linear, inputs, dy), results(F.linear, inputs, dy)
    for actual, expected in zip(ours, theirs, strict=True):
        assert not actual[~expected.isfinite()].isfinite().any()
    assert torch.equal(ours[0].isfinite(), theirs[0].isfinite())


def saved_bytes(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        function()
    return sum(each.nbytes for each in saved if len(each) == 111)


def test_the_input_is_saved_in_fp8(device):
    x, weight, bias = leaves(operands(device)[0])
    assert saved_bytes(lambda: fp8_linear(x, weight, bias)) == 111 * (64 + 4)
    assert saved_bytes(lambda: fp8_linear(x, weight.detach(), bias)) == 0
    layer, down = (weight, None, None, True), (weight.t().contiguous(), None, None, True)
    expected = 111 * (64 + 2 * 48 + 2 * 4)  # The input, and the gate with up.
    assert saved_bytes(lambda: sublayer(x, [layer, layer], gating=("silu", down))) == expected


def lone_sublayer(x, weight, bias):
    return sublayer(x, [(weight, bias, None, True)])[0]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_op_a_sublayer_and_a_checkpoint_give_the_same_bits(device, dtype):
    inputs, dy = operands(device, dtype=dtype)
    expected = results(fp8_linear, inputs, dy)
    for function in fp8_linear, lone_sublayer:
        again = lambda *inputs, f=function: checkpoint(f, *inputs, use_reentrant=False)  # noqa: E731
        by_columns = [inputs[0], inputs[1].t().contiguous().t(), inputs[2]]
        for found in results(function, inputs, dy), results(again, inputs, dy):
            assert all(map(torch.equal, found, expected))
        found = results(function, by_columns, dy)
        assert all(error(*pair) < SUMS for pair in zip(found, expected, strict=True))


@pytest.mark.parametrize("function", [fp8_linear, lone_sublayer], ids=["op", "sublayer"])
def test_second_derivatives(device, function):
    inputs, dy = operands(device, (3, 37, 64), dtype=torch.float32)

    def second(function):
        x, weight, bias = leaves(inputs)
        first = torch.autograd.grad(function(x, weight, bias), [x, weight], dy, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), [x, weight])

    pairs = zip(second(function), second(F.linear), strict=True)
    assert all(error(*pair) < ONE_MATMUL for pair in pairs)


@each_sampled(
    20,
    fp8=[(True, True, True), (True, True, True), (True, False, True), (False, True, False)],
    adapted=[(), (), (0, 1, 2), (2,)],
    biased=[False, False, True],
    frozen=[(), (), (0,), (0, 1, 2)],
    dtype=[torch.bfloat16, torch.float32],
)
def test_a_fused_feed_forward_block(device, fp8, adapted, biased, frozen, dtype):
    x = torch.randn(3, 37, 64, device=device, dtype=dtype)
    inputs = [x, torch.randn_like(x), 1 + torch.randn_like(x[0, 0]) / 4]
    for i, (width, outputs) in enumerate([(64, 144), (64, 144), (144, 64)]):
        weight, bias = linear_layer(x.new_empty(width), outputs)
        a, b = linear_layer(weight, 8)[0], linear_layer(x.new_empty(8), outputs)[0]
        inputs += [weight] + [bias] * biased + [a, b] * (i in adapted)

    def layers_of(tensors):
        tensors = iter(tensors)
        for i in range(3):
            weight, bias = next(tensors), next(tensors) if biased else None
            adapter = (next(tensors), next(tensors), None, 0.5, 0.0) if i in adapted else None
            yield weight.detach() if i in frozen else weight, bias, adapter, fp8[i]

    def ours(x, branch, gain, *tensors):
        *layers, down = layers_of(tensors)
        norm = gain, None, False, 1e-5, 0.0
        y, _ = sublayer(x, layers, norm=norm, branch=branch, gating=("silu", down))
        return y + 0 * sum(each.sum() for each in tensors)

    def linear(x, layer):
        weight, bias, adapter, _ = layer
        return F.linear(x, weight, bias) + (x @ adapter[0].T @ adapter[1].T / 2 if adapter else 0)

    def plain(x, branch, gain, *tensors):
        gate, up, down = layers_of(tensors)
        x = F.rms_norm(x + branch, [64], gain, 1e-5)
        y = linear(F.silu(linear(x, gate)) * linear(x, up), down)
        return y + 0 * sum(each.sum() for each in tensors)

    dy = torch.randn_like(x)
    found = results(ours, inputs, dy)
    exact = exact_results(plain, inputs, dy)
    errors = [error(*pair) for pair in zip(found, exact, strict=True) if pair[1].any()]
    assert errors[0] > 0.015 and max(errors) < 2 * ONE_MATMUL
    again = results(lambda *inputs: checkpoint(ours, *inputs, use_reentrant=False), inputs, dy)
    assert all(map(torch.equal, again, found))


def test_an_unused_fp8_layer_gets_no_gradient(device):
    (x, weight, bias), dy = operands(device)
    unused = torch.randn_like(weight[:16], requires_grad=True)

    def second_of_two(x, weight, bias):
        return sublayer(x, [(unused, None, None, True), (weight, bias, None, True)])[1]

    found, expected = (results(f, [x, weight, bias], dy) for f in (second_of_two, fp8_linear))
    assert all(map(torch.equal, found, expected))
    second_of_two(x, weight, bias).sum().backward()
    assert unused.grad is None


def test_opcheck(device):
    x, weight, bias = operands(device, (2, 5, 19), 37)[0]
    torch.library.opcheck(fp8_linear.default, tuple(leaves([x, weight, bias])))
    torch.library.opcheck(fp8_linear.default, (*leaves([x, weight.t().contiguous(), bias]), True))


def test_one_compilation_serves_every_size(device):
    torch.compiler.reset()
    compiled = torch.compile(
        hotops.nn._fp8.fp8_linear, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for index, (shape, outputs) in enumerate([((3, 7, 64), 48), ((2, 111, 19), 37)]):
        inputs, dy = operands(device, shape, outputs)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            found = results(compiled, inputs, dy)
        assert all(map(torch.equal, found, results(fp8_linear, inputs, dy)))


def test_a_cuda_graph_replays_it(cuda):
    (x, weight, bias), dy = operands(cuda)
    assert_replays(lambda x: fp8_linear(x, weight, bias), x, dy)
