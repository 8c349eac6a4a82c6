"""The residual add fused with either norm."""

import functools

import nn_references as references
import pytest
import torch
import torch.nn.functional as F
from nn_cases import Op, weight_and_bias
from nn_oracle import (
    ARGUMENT_ERRORS,
    DTYPES,
    NARROW_WIDTHS,
    WIDE_SHAPES,
    assert_accurate,
    assert_matches,
    assert_same_bits,
    each_dtype,
    each_sampled,
    evaluate,
    leaves,
    widened,
)

from hotops.nn import functional as H

LAYER = Op(
    "layer",
    lambda x, r, w, b, **options: H.add_layer_norm(x, r, w.shape, w, b, **options),
    functools.partial(references.add_then, references.upcast_layer_norm),
    weight_and_bias,
)
RMS = Op(
    "rms",
    lambda x, r, w, **options: H.add_rms_norm(x, r, w.shape, w, 1e-5, weight_offset=1, **options),
    functools.partial(references.add_then, references.rms_norm, weight_offset=1),
    lambda x: weight_and_bias(x)[:1],
)
each_norm = pytest.mark.parametrize("op", [LAYER, RMS], ids=lambda op: op.name)
each_fused_and_torchs = pytest.mark.parametrize(
    ("fused", "torchs"),
    [(H.add_layer_norm, F.layer_norm), (H.add_rms_norm, F.rms_norm)],
    ids=["layer", "rms"],
)


def random_inputs(op, shape, device, dtype=torch.float32, float32_residual=False):
    x, residual = torch.randn(2, *shape, device=device)
    return [x.to(dtype), *op.inputs_for(residual if float32_residual else residual.to(dtype))]


@each_norm
@each_sampled(36, width=NARROW_WIDTHS, dtype=DTYPES, float32_residual=[False, True])
def test_narrow_rows(device, op, width, dtype, float32_residual):
    inputs = random_inputs(op, (37, width), device, dtype, float32_residual)
    assert_matches(op.ours, op.reference, *inputs)


@each_norm
@each_sampled(12, shape=WIDE_SHAPES, dtype=DTYPES, float32_residual=[False, True])
def test_wide_rows(device, code_path, op, shape, dtype, float32_residual):
    inputs = random_inputs(op, shape, device, dtype, float32_residual)
    assert_matches(op.ours, op.reference, *inputs)


@each_norm
@pytest.mark.parametrize("float32_residual", [False, True])
@pytest.mark.parametrize(
    "shape",
    [(70001, 16), (40009, 128), (9001, 768), (9001, 769), (2503, 4096), (601, 5120), (1201, 16385)],
    ids=str,
)
def test_each_block_takes_many_rows(cuda, op, float32_residual, shape):
    inputs = random_inputs(op, shape, cuda, torch.bfloat16, float32_residual)
    assert_matches(op.ours, op.reference, *inputs)


@each_norm
@each_dtype
@pytest.mark.parametrize("residual_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("out_dtype", [None, *DTYPES], ids=str)
def test_every_mix_of_dtypes(device, op, dtype, residual_dtype, out_dtype):
    for shape in [(3, 7, 768), (19, 111)]:
        x, residual, *parameters = random_inputs(op, shape, device)
        assert_matches(
            functools.partial(op.ours, out_dtype=out_dtype),
            functools.partial(op.reference, out_dtype=out_dtype),
            x.to(dtype),
            residual.to(residual_dtype),
            *parameters,
        )


@each_norm
@pytest.mark.parametrize("width", [111, 768, 50257])
def test_the_rounded_sum_is_what_is_normed(device, op, width):
    x, residual, *parameters = random_inputs(op, (9, width), device, torch.bfloat16)
    normed, total = op.ours(x, residual, *parameters, out_dtype=torch.float32)
    assert_same_bits(total, x + residual)
    rounded = [total, torch.zeros_like(total), *parameters]
    torchs, _ = op.reference(*rounded, out_dtype=torch.float32)
    assert_accurate(normed, torchs, op.reference(*widened(rounded))[0])


@each_norm
@pytest.mark.parametrize("float32_residual", [False, True])
@pytest.mark.parametrize("width", [111, 768, 16385])
def test_only_the_normed_output_is_used(device, op, float32_residual, width):
    assert_matches(
        lambda *inputs: op.ours(*inputs)[0],
        lambda *inputs: op.reference(*inputs)[0],
        *random_inputs(op, (19, width), device, torch.bfloat16, float32_residual),
    )


@each_norm
@pytest.mark.parametrize("float32_residual", [False, True])
def test_only_the_sum_is_used(device, op, float32_residual):
    inputs = random_inputs(op, (19, 111), device, torch.bfloat16, float32_residual)
    x, residual, *parameters = leaves(inputs)
    upstream = torch.randn_like(residual)
    op.ours(x, residual, *parameters)[1].backward(upstream)
    assert_same_bits([x.grad, residual.grad], [upstream.bfloat16(), upstream])
    assert all(p.grad is None or not p.grad.any() for p in parameters)


@each_norm
@pytest.mark.parametrize("trained", [0, 1, 2], ids=["x", "residual", "weight"])
def test_only_one_input_needs_a_gradient(device, op, trained):
    inputs = random_inputs(op, (19, 111), device, torch.bfloat16, float32_residual=True)

    def call(function):
        def of_leaf(leaf):
            others = widened(inputs) if leaf.dtype == torch.float64 else inputs
            return torch.cat(function(*others[:trained], leaf, *others[trained + 1 :]))

        return of_leaf

    assert_matches(call(op.ours), call(op.reference), inputs[trained])


@each_norm
def test_the_two_gradients_accumulate_apart(device, op):
    inputs = leaves(random_inputs(op, (19, 111), device))
    upstream = list(torch.randn(2, 19, 111, device=device))
    expected = evaluate(op.ours, inputs, upstream)[2]
    for _ in range(2):
        torch.autograd.backward(op.ours(*inputs), upstream)
    assert_same_bits([inputs[0].grad, inputs[1].grad], [2 * expected, 2 * expected])


@each_norm
def test_changing_the_saved_sum_is_noticed(device, op):
    normed, total = op.ours(*leaves(random_inputs(op, (19, 111), device)))
    total.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        normed.sum().backward()


@each_norm
@pytest.mark.parametrize("width", [513, 768, 3584])
def test_a_residual_with_a_large_mean_and_weights_of_zero(device, op, width):
    x, residual, weight, *bias = random_inputs(op, (37, width), device)
    weight[::2] = 0
    assert_matches(op.ours, op.reference, x, residual + 30, weight, *bias)


def test_variance_does_not_cancel(device):
    inputs = torch.tensor([[[0.0, 1.0, 2.0, 3.0]], [[40000.0] * 4]], device=device)
    upstream = torch.tensor([[1.0, -2.0, 0.5, 3.0]], device=device)
    actual = evaluate(lambda x, r: H.add_layer_norm(x, r, [4])[0], inputs, upstream)
    exact = evaluate(lambda x, r: F.layer_norm(x + r, [4]), widened(inputs), upstream)
    torch.testing.assert_close(widened(actual), exact, rtol=0, atol=1e-2)


@each_fused_and_torchs
@pytest.mark.parametrize("residual_shape", [(3, 5, 19), (5, 19)], ids=["same", "broadcast"])
def test_two_normalized_dims_without_parameters(device, fused, torchs, residual_shape):
    assert_matches(
        lambda x, r: fused(x, r, [5, 19], eps=0.1),
        lambda x, r: (torchs(x + r, [5, 19], eps=0.1), x + r),
        *(torch.randn(shape, device=device) for shape in [(3, 5, 19), residual_shape]),
    )


@each_fused_and_torchs
@pytest.mark.parametrize("residual_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_autocast_gives_the_unfused_dtypes(device, fused, torchs, residual_dtype):
    x, residual, weight = random_inputs(RMS, (19, 111), device)
    autocast = torch.autocast(device, torch.bfloat16)
    assert_matches(
        autocast(lambda x, r, weight: fused(x, r, [111], weight, eps=1e-5)),
        autocast(lambda x, r, weight: (torchs(x + r, [111], weight, eps=1e-5), x + r)),
        x.bfloat16(),
        residual.to(residual_dtype),
        weight,
    )


@pytest.mark.parametrize("fused", [H.add_layer_norm, H.add_rms_norm], ids=["layer", "rms"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x: (x, x[:4], [19]), r"(?s)(?=.*4)(?=.*5)"),
        (lambda x: (x, x, [18]), r"normalized_shape(?s:.*)18"),
        (lambda x: (x, x, [19], x[0, :18]), r"weight(?s:.*)18"),
        (lambda x: (x.long(), x.long(), [19]), "Long|int64"),
    ],
    ids=["residual", "width", "weight", "integers"],
)
def test_bad_arguments(device, fused, arguments, message):
    with pytest.raises(ARGUMENT_ERRORS, match=message):
        fused(*arguments(torch.randn(5, 19, device=device)))


def test_residual_on_another_device(cuda):
    with pytest.raises(ARGUMENT_ERRORS, match=r"residual|device"):
        H.add_rms_norm(torch.randn(5, 19, device=cuda), torch.randn(5, 19), [19])


@pytest.mark.parametrize("used", [[0], [1], [0, 1]], ids=str)
@pytest.mark.parametrize("width", [111, 768])
def test_forking_norm_of_a_float32_stream(device, used, width):
    x = torch.randn(19, width, device=device)
    weight, bias = weight_and_bias(x)

    def ours(x):
        results = torch.ops.hotops._forking_norm(
            x, [width], weight, bias, True, 1e-5, 0.0, torch.bfloat16
        )
        return [results[i] for i in used]

    def reference(x):
        normed = references.upcast_layer_norm(x, weight.to(x.dtype), bias.to(x.dtype))
        results = (normed if x.dtype == torch.float64 else normed.bfloat16(), x)
        return [results[i] for i in used]

    assert_matches(ours, reference, x)
