"""Every op takes any strides, any alignment and any number of rows."""

import pytest
import torch
from nn_cases import LAYOUTS, OPS, each_op
from nn_oracle import assert_matches, each_dtype, each_shape, random_upstream


@each_op
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@each_shape([(19, 111), (19, 768)])
def test_input_layout(device, op, layout, dtype, shape):
    x = LAYOUTS[layout](torch.empty(shape, device=device, dtype=dtype))
    assert_matches(op.ours, op.reference, *op.inputs_for(x))


@pytest.mark.parametrize("name", [name for name in OPS if "cross_entropy" not in name])
@pytest.mark.parametrize("layout", LAYOUTS)
@each_shape([(19, 111), (19, 768)])
def test_upstream_gradient_layout(device, name, layout, shape):
    op = OPS[name]
    inputs = op.random_inputs(shape, device, torch.bfloat16)
    upstream = LAYOUTS[layout](op.reference(*inputs))
    assert_matches(op.ours, op.reference, *inputs, upstream=upstream)


@each_op
def test_wide_rows_that_start_unaligned(device, code_path, op):
    x = LAYOUTS["unaligned"](torch.empty(3, 65536, device=device, dtype=torch.bfloat16))
    assert_matches(op.ours, op.reference, *op.inputs_for(x))


@each_op
def test_stride_zero_gradient_from_sum(device, op):
    inputs = op.random_inputs((19, 111), device)
    ones = torch.ones((), device=device).expand_as(random_upstream(op.reference, inputs))
    if "softmax" not in op.name:
        assert_matches(op.ours, op.reference, *inputs, upstream=ones)
        return
    # Each row sums to 1 for any input, so the gradient of the sum is 0.
    x = inputs[0].requires_grad_()
    op.ours(x).sum().backward()
    torch.testing.assert_close(x.grad, torch.zeros_like(x), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "name",
    ["layer_norm", "add_rms_norm", "rotary", "swiglu", "cross_entropy", "linear_cross_entropy"],
)
@pytest.mark.parametrize("step", [1, 2])
@each_dtype
def test_companions_that_are_unaligned_or_strided(device, name, step, dtype):
    op = OPS[name]
    x, *companions = op.random_inputs((19, 768), device, dtype)
    moved = [c.new_empty(1 + step * c.numel())[1::step].view(c.shape).copy_(c) for c in companions]
    assert_matches(op.ours, op.reference, x, *moved)


@each_op
def test_more_rows_than_a_grid_dimension_holds(device, op):
    shape = (8193, 8, 9) if op.name == "causal_softmax" else (65537, 9)
    assert_matches(op.ours, op.reference, *op.random_inputs(shape, device))


@pytest.mark.parametrize("name", [name for name in OPS if not name.endswith("cross_entropy")])
@each_dtype
def test_no_rows(device, name, dtype):
    op = OPS[name]
    assert_matches(op.ours, op.reference, *op.random_inputs((0, 19), device, dtype))


@pytest.mark.parametrize(
    "name",
    [
        "layer_norm",
        "rms_norm",
        "add_layer_norm",
        "softmax",
        "dropout",
        "gelu",
        "swiglu",
        "geglu_halves",
    ],
)
def test_no_columns(device, name):
    op = OPS[name]
    assert_matches(op.ours, op.reference, *op.random_inputs((3, 0), device))


@each_op
def test_meta_tensors(op):
    inputs = op.random_inputs((5, 19), "cpu", torch.bfloat16)
    expected = op.reference(*inputs)
    output = op.ours(*(x.to("meta") for x in inputs))
    assert (output.shape, output.dtype, output.is_meta) == (expected.shape, expected.dtype, True)
