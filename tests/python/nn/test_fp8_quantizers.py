"""Each FP8 quantiser gives the bytes and the scales of a reference in plain torch."""

import pytest
import torch
from nn_oracle import DTYPES, each_dtype, each_shape

import fp8_reference as reference
from fp8_reference import assert_same_bytes
from hotops._native import _C

fp8, ops = _C.fp8, torch.ops.hotops

# The last rows are too long for shared memory.
SHAPES = [(1, 16), (19, 48), (111, 1040), (130, 2048), (5, 14336), (3, 60016)]
ACTIVATIONS = ["silu", "gelu", "gelu_tanh", "squared_relu"]


def uneven(shape, device, dtype=torch.bfloat16):
    """Rows of unlike sizes, whose values reach into FP8's subnormals."""
    rows = torch.randn(shape[0], 1, device=device).mul(2).exp2()
    return (torch.randn(shape, device=device) ** 3 * rows).to(dtype)


def quantized(x):
    return fp8.joined([x])


@each_dtype
@each_shape(SHAPES)
def test_rows(device, dtype, shape):
    x = uneven(shape, device, dtype)
    assert_same_bytes(quantized(x), reference.quantize(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value(device, dtype):
    values = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    # Each as the largest of its row, and each beside 448.
    alone = values[:, None] * torch.linspace(-1, 1, 16, device=device).to(dtype)
    beside = values.view(-1, 16).nan_to_num(0).clamp(-448, 448)
    for x in alone, torch.cat([beside, torch.full_like(beside, 448)], 1):
        assert_same_bytes(quantized(x), reference.quantize(x))


@each_dtype
def test_any_layout(device, dtype):
    wide = uneven((48, 211), device, dtype)
    for x in wide[:, 3:35], wide[:, :64:2], wide.t(), wide[:1, :32].expand(7, 32), wide[:1, :16]:
        assert_same_bytes(quantized(x), reference.quantize(x))


@pytest.mark.parametrize("sizes", [(32, 16), (2048, 512, 528), (16, 48, 16, 32)], ids=str)
@pytest.mark.parametrize("dtypes", [[torch.bfloat16] * 4, [torch.float32] * 4, DTYPES * 2])
def test_several_matrices(device, sizes, dtypes):
    parts = [uneven((48, n), device, dtype) for n, dtype in zip(sizes, dtypes, strict=False)]
    joined = torch.cat(parts, 1)
    assert_same_bytes(fp8.joined(parts), reference.quantize(joined))
    stacked = fp8.transposed([quantized(each.t()) for each in parts])
    assert_same_bytes(stacked, reference.transposed(*reference.quantize(joined.t())))


@each_shape(SHAPES)
@pytest.mark.parametrize(("adds", "offset"), [(False, 1.0), (True, 0.0)])
def test_rms_norm(device, shape, adds, offset):
    x, residual, weight = (uneven(shape, device) for _ in range(3))
    arguments = x, residual if adds else None, weight[0], 1e-3, offset
    output, total, moments, _ = fp8.rms_norm(*arguments, False)
    if adds:
        x = x + residual
        assert torch.equal(total, x)
    rstd = moments[:, 1:]
    exact = (x.double().square().mean(1, keepdim=True) + 1e-3).rsqrt()
    torch.testing.assert_close(rstd.double(), exact, rtol=2e-6, atol=0)
    normed = (x.float() * rstd * (weight[0].float() + offset)).bfloat16()
    assert_same_bytes(output, reference.quantize(normed))
    again, _, _, unquantized = fp8.rms_norm(*arguments, True)
    assert torch.equal(again.values, output.values) and torch.equal(unquantized, normed)


@pytest.mark.parametrize(
    ("shape", "activation"),
    [(shape, "silu") for shape in SHAPES] + [((19, 1040), each) for each in ACTIVATIONS],
    ids=str,
)
def test_gated_activation(device, shape, activation):
    """The unquantised kernels give the values, as torch's exponentials differ in the last bit."""
    gate, up, dy = (uneven(shape, device) for _ in range(3))
    joined = torch.cat([gate, up], 1)
    for inputs, count in ((gate, up), 2), ((joined, None), 1):
        product = ops._gated_forward(*inputs, activation)
        gradients = torch.cat(ops._gated_backward(dy, *inputs, activation, False)[:count], 1)
        product8, gate_up, _ = fp8.gated(*inputs, activation, False)
        assert_same_bytes(product8, reference.quantize(product))
        assert_same_bytes(gate_up, reference.quantize(joined))
        again, _, unquantized = fp8.gated(*inputs, activation, True)
        assert torch.equal(again.values, product8.values) and torch.equal(unquantized, product)
        recompute = count == 2
        quantized, *parts, again = fp8.gated_backward_with_fp8(dy, *inputs, activation, recompute)
        assert_same_bytes(quantized, reference.quantize(gradients))
        assert torch.equal(torch.cat(parts[:count], 1), gradients)
        assert torch.equal(again, product) if recompute else again is None
    saved = reference.dequantize(*reference.quantize(joined)).bfloat16()
    expected, _, product = ops._gated_backward(dy, saved, None, activation, True)
    for recompute in False, True:
        gradients, product8 = fp8.gated_backward(dy, gate_up, activation, recompute)
        assert_same_bytes(gradients, reference.quantize(expected))
    assert_same_bytes(product8, reference.quantize(product))


@each_shape([(1, 16), (19, 48), (128, 128), (1111, 272), (144, 1040)])
def test_transposes(device, shape):
    a, b = uneven(shape, device) ** 3, uneven((shape[0], 80), device) * 1e-20
    a[1:2], b[2:3], a[3:4, 0], b[4:5, 0] = 0, 0, torch.inf, torch.nan
    a8, b8 = reference.quantize(a), reference.quantize(b)
    assert_same_bytes(fp8.transposed([quantized(a)]), reference.transposed(*a8))
    pair = fp8.transposed_pair(quantized(a), quantized(b))
    for actual, expected in zip(pair, reference.transposed_pair(a8, b8), strict=True):
        assert_same_bytes(actual, expected)


def test_more_elements_than_32_bits_count(device, limit):
    x = uneven((64, 1024), device).repeat(limit // 2**16 + 1, 1)
    x8 = quantized(x)
    assert torch.equal(x8.values[-64:], x8.values[:64]) and x8.values[-64:].any()
    values = fp8.transposed([x8]).values
    assert torch.equal(values[:, -64:], fp8.transposed([quantized(x[:64])]).values)
    ops._fp8_linear(x[:16], x, None)
    x[-1] = x[0]
    cached = fp8.weight(x).values
    assert torch.equal(cached[-1], cached[0]) and torch.equal(cached[:-1], x8.values[:-1])
