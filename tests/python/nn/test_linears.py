"""The linear layers and the forking norm that patched models call."""

import nn_references as references
import pytest
import torch
import torch.nn.functional as F
from nn_cases import linear_layer, weight_and_bias
from nn_oracle import DTYPES, assert_accurate, assert_matches, each_dtype, each_sampled, each_shape
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

ops = torch.ops.hotops


@each_dtype
@each_shape([(1, 1), (0, 8), (3, 0), (129, 7), (128, 256), (2049, 264), (70_001, 8), (300, 70_001)])
def test_column_sums(device, dtype, shape):
    matrix = torch.randn(shape, device=device, dtype=dtype)
    for result_dtype in (dtype, torch.float32):
        torchs = matrix.sum(0, dtype=result_dtype)
        assert_accurate(ops._column_sums(matrix, result_dtype), torchs, matrix.double().sum(0))


@each_sampled(
    24,
    shape=[(24,), (19, 111), (3, 7, 64)],
    outputs=[(37,), (16, 8, 8)],
    dtype=DTYPES,
    biased=[False, True],
    transposed=[False, True],
    autocast=[None, torch.bfloat16, torch.float16],
)
def test_equals_each_layer_alone(
    device, code_path, shape, outputs, dtype, biased, transposed, autocast
):
    x = torch.randn(shape, device=device, dtype=dtype)
    layers = [linear_layer(x, count, torch.float32 if autocast else dtype) for count in outputs]
    weights = [w.t().contiguous() if transposed else w for w, _ in layers]
    biases = [b for _, b in layers if biased]
    count = len(outputs)

    def ours(x, *parameters):
        return ops._linears(x, parameters[:count], parameters[count:], transposed)

    def reference(x, *parameters):
        layers = (parameters[i::count] for i in range(count))
        return [F.linear(x, w.t() if transposed else w, *bias) for w, *bias in layers]

    mode = torch.autocast(device, autocast, enabled=autocast is not None)
    assert_matches(mode(ours), mode(reference), x, *weights, *biases)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("by_columns", [False, True])
def test_a_weights_gradient_has_its_strides(device, transposed, by_columns):
    weight = torch.randn(24, 24, device=device)
    weight = (weight.t() if by_columns else weight).requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        (y,) = ops._linears(torch.randn(5, 24, device=device), [weight], [], transposed)
    assert torch.autograd.grad(y.sum(), weight)[0].stride() == weight.stride()


def test_second_derivatives_reach_float32_weights_under_autocast(device):
    x = torch.randn(5, 24, device=device)

    def input_gradient(linear):
        def function(x, weight):
            with torch.autocast(device, torch.bfloat16), torch.enable_grad():
                x, weight = x.requires_grad_(), weight.requires_grad_()
                loss = linear(x, weight).square().sum()
            return torch.autograd.grad(loss, x, create_graph=True)[0]

        return function

    ours = input_gradient(lambda x, weight: ops._linears(x, [weight], [])[0])
    assert_matches(ours, input_gradient(F.linear), x, linear_layer(x, 37)[0])


def test_frozen_layers_do_not_keep_their_input(device):
    x = torch.randn(5, 24, device=device, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        ops._linears(x, [linear_layer(x, 37)[0]], [])
    assert [tensor.numel() for tensor in saved] == [37 * 24]


def test_calls_in_one_autocast_region_share_a_copy_of_the_weight(device):
    x = torch.randn(5, 24, device=device, dtype=torch.bfloat16)
    weight = linear_layer(x, 37, torch.float32)[0].requires_grad_()
    saved = []
    keeping = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None)
    with keeping, torch.autocast(device, torch.bfloat16):
        for _ in range(2):
            ops._linears(x, [weight], [])
            ops._gated_linear(x, x, weight, None, "silu")
    assert len({tensor.data_ptr() for tensor in saved if tensor.numel() == weight.numel()}) == 1


def test_only_the_gradients_asked_for_are_computed():
    x = torch.randn(5, 24, requires_grad=True)
    weight, bias = (parameter.requires_grad_() for parameter in linear_layer(x, 37))
    (y,) = ops._linears(x, [weight], [bias])
    with FlopCounterMode(display=False) as counter:
        torch.autograd.grad(y.sum(), x)
    assert counter.get_total_flops() == 2 * 5 * 24 * 37


@pytest.mark.parametrize(
    "call",
    [
        lambda x, weight: ops._linears(x, [weight], [])[0],
        lambda x, weight: ops._gated_linear(x, x, weight, None, "silu"),
    ],
    ids=["linears", "gated_linear"],
)
def test_a_selective_checkpoint_notices_a_change_to_the_matmul_result_that_it_keeps(call):
    x = torch.randn(2, 5, 24, requires_grad=True)
    weight = linear_layer(x, 37)[0].requires_grad_()
    loss = checkpoint(
        lambda x: call(x, weight).mul_(2).square().sum(),
        x,
        use_reentrant=False,
        context_fn=lambda: create_selective_checkpoint_contexts([torch.ops.aten.mm.default]),
    )
    with pytest.raises(RuntimeError, match="mutated"):
        loss.backward()


@pytest.mark.parametrize("used", [0, 1])
def test_an_unused_layer_gets_no_gradient(device, used):
    x = torch.randn(2, 5, 24, device=device, requires_grad=True)
    layers = [[each.requires_grad_() for each in linear_layer(x, 37)] for _ in range(2)]
    ops._linears(x, *map(list, zip(*layers, strict=True)))[used].square().sum().backward()
    assert [each.grad for each in layers[1 - used]] == [None, None]
    loss = torch.nn.functional.linear(x, *layers[used]).square().sum()
    expected = torch.autograd.grad(loss, [x, *layers[used]])
    torch.testing.assert_close([each.grad for each in (x, *layers[used])], list(expected))


@each_dtype
@pytest.mark.parametrize("twice", [False, True], ids=["backward", "double-backward"])
def test_the_norm_before_may_run_again(device, dtype, twice):
    x = torch.randn(3, 7, 64, device=device, dtype=dtype, requires_grad=True)
    gain = torch.randn_like(x[0, 0], requires_grad=True)
    weight = linear_layer(x, 37)[0].requires_grad_()

    def gradients(*source):
        normed = ops.rms_norm(x, [64], gain, 0.25, 1.0)
        (y,) = ops._linears(normed, [weight], [], False, *source)
        first = torch.autograd.grad(y.square().sum(), [x, gain, weight], create_graph=twice)
        return torch.autograd.grad(first[2].mean(), [x, gain]) if twice else first

    for again, kept in zip(gradients(x, gain, 0.25, 1.0), gradients(), strict=True):
        # Only a second derivative adds its two paths through the norm in another order.
        assert (again - kept).norm() <= twice * 4 * torch.finfo(dtype).eps * kept.norm()


@pytest.mark.parametrize("shapes", [[(5, 24)], [None, (24,)], [(4, 24), (24,)]], ids=str)
def test_half_a_norm_or_another_tensors_is_an_error(shapes):
    x = torch.randn(5, 24)
    source = [shape and torch.randn(shape) for shape in shapes]
    with pytest.raises(ValueError, match="norm_input of the input's shape"):
        ops._linears(x, [linear_layer(x, 37)[0]], [], False, *source)


def test_a_bias_for_some_layers_only_is_an_error():
    x = torch.randn(5, 24)
    weight, bias = linear_layer(x, 37)
    with pytest.raises(ValueError, match=r"2 weights.*1"):
        ops._linears(x, [weight, weight], [bias])


@pytest.mark.parametrize("used", [[0], [1], [0, 1]], ids=str)
@pytest.mark.parametrize("width", [111, 768])
def test_forking_norm_of_a_float32_stream(device, used, width):
    x = torch.randn(19, width, device=device)
    weight, bias = weight_and_bias(x)

    def ours(x):
        results = ops._forking_norm(x, [width], weight, bias, True, 1e-5, 0.0, torch.bfloat16)
        return [results[i] for i in used]

    def reference(x):
        normed = references.upcast_layer_norm(x, weight.to(x.dtype), bias.to(x.dtype))
        results = (normed if x.dtype == torch.float64 else normed.bfloat16(), x)
        return [results[i] for i in used]

    assert_matches(ours, reference, x)
