import pytest
import torch
import torch.nn.functional as F
from nn_cases import OPS, weight_and_bias
from nn_oracle import (
    ARGUMENT_ERRORS,
    NARROW_WIDTHS,
    WIDE_SHAPES,
    assert_accurate,
    assert_matches,
    assert_same_bits,
    each_dtype,
    each_shape,
    evaluate,
    widened,
)
from nn_references import upcast_layer_norm

from hotops.nn import functional as H

OP = OPS["layer_norm"]


@each_dtype
@pytest.mark.parametrize("width", NARROW_WIDTHS)
def test_narrow_rows(device, dtype, width):
    assert_matches(OP.ours, OP.reference, *OP.random_inputs((37, width), device, dtype))


@each_dtype
@each_shape(WIDE_SHAPES)
def test_wide_rows(device, code_path, dtype, shape):
    assert_matches(OP.ours, OP.reference, *OP.random_inputs(shape, device, dtype))


@each_dtype
@pytest.mark.parametrize("width", [64, 769, 4096])
def test_rows_whose_start_is_far_from_their_mean(device, dtype, width):
    """The 16-bit kernel centres a row on the mean of its first quarter, and then corrects that."""
    x, *parameters = OP.random_inputs((9, width), device, dtype)
    step = 100 * (torch.arange(width, device=device) < width // 4).to(dtype)
    assert_matches(OP.ours, OP.reference, x + step, *parameters)


@each_dtype
@each_shape([(1, 111), (1, 4097), (2, 768), (4099, 111)])
def test_few_and_many_rows(device, dtype, shape):
    assert_matches(OP.ours, OP.reference, *OP.random_inputs(shape, device, dtype))


@each_dtype
@each_shape(
    [
        (1201, 3001),
        (601, 5120),
        (5003, 1000),
        (40009, 19),
        (9001, 768),
        (9001, 769),
        (4099, 2047),
        (2503, 4096),
        (2503, 4097),
        (1201, 8191),
        (1201, 12289),
        (1201, 16384),
        (1201, 16385),
        (401, 50257),
        (151, 131071),
    ]
)
def test_each_block_takes_many_rows(cuda, code_path, dtype, shape):
    inputs = OP.random_inputs(shape, cuda, dtype)
    assert_matches(OP.ours, OP.reference, *inputs)
    upstream = torch.randn_like(inputs[0])
    assert_same_bits(evaluate(OP.ours, inputs, upstream), evaluate(OP.ours, inputs, upstream))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@each_shape([(37, 19), (37, 768), (1031, 769), (9, 4097), (9, 16385), (3, 131071)])
def test_float32_parameters_beside_16_bit_input(device, dtype, shape):
    x = torch.randn(shape, device=device, dtype=dtype)
    assert_matches(OP.ours, upcast_layer_norm, x, *weight_and_bias(x, torch.float32))


@pytest.mark.parametrize(
    ("dtype", "parameter_dtype", "out_dtype"),
    [
        (torch.float32, torch.float32, torch.bfloat16),
        (torch.float32, torch.float32, torch.float16),
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.bfloat16, torch.bfloat16, torch.float32),
        (torch.float16, torch.float32, torch.float32),
        (torch.float16, torch.float16, torch.bfloat16),
    ],
    ids=str,
)
@each_shape([(37, 19), (37, 768), (1031, 769), (9, 16385)])
def test_out_dtype(device, dtype, parameter_dtype, out_dtype, shape):
    x = torch.randn(shape, device=device, dtype=dtype)
    assert_matches(
        lambda x, weight, bias: H.layer_norm(x, weight.shape, weight, bias, out_dtype=out_dtype),
        lambda x, weight, bias: upcast_layer_norm(x, weight, bias, out_dtype),
        x,
        *weight_and_bias(x, parameter_dtype),
    )


@pytest.mark.parametrize("names", [(), ("weight",), ("bias",)], ids=str)
@pytest.mark.parametrize("width", [111, 768, 16385])
def test_absent_parameters(device, names, width):
    def call(function):
        return lambda x, *rest: function(x, [width], **dict(zip(names, rest, strict=True)))

    x = torch.randn(19, width, device=device)
    assert_matches(call(H.layer_norm), call(F.layer_norm), x, *weight_and_bias(x)[: len(names)])


@pytest.mark.parametrize("trained", [0, 1, 2], ids=["input", "weight", "bias"])
@pytest.mark.parametrize("width", [111, 16385])
def test_only_one_input_needs_a_gradient(device, trained, width):
    inputs = OP.random_inputs((19, width), device)

    def call(function):
        return lambda leaf: function(
            *(leaf if index == trained else x.to(leaf.dtype) for index, x in enumerate(inputs))
        )

    assert_matches(call(OP.ours), call(OP.reference), inputs[trained])


@pytest.mark.parametrize(
    ("shape", "dims"), [((111,), 1), ((2, 3, 5, 19), 1), ((2, 3, 5, 19), 2), ((3, 5, 19), 3)]
)
def test_normalized_shape_and_eps(device, shape, dims):
    normalized = shape[-dims:]
    assert_matches(
        lambda x, weight, bias: H.layer_norm(x, normalized, weight, bias, 0.1),
        lambda x, weight, bias: F.layer_norm(x, normalized, weight, bias, 0.1),
        *(torch.randn(size, device=device) for size in (shape, normalized, normalized)),
    )


@each_dtype
@pytest.mark.parametrize("width", [513, 768, 3584, 50257])
def test_rows_with_a_large_mean(device, dtype, width):
    x = (torch.randn(37, width, device=device) + 30).to(dtype)
    assert_matches(OP.ours, OP.reference, *OP.inputs_for(x))


def test_variance_does_not_cancel(device):
    x = torch.tensor([[40000.0, 40001.0, 40002.0, 40003.0]], device=device)
    upstream = torch.tensor([[1.0, -2.0, 0.5, 3.0]], device=device)
    actual = evaluate(lambda x: H.layer_norm(x, [4]), [x], upstream)
    exact = evaluate(lambda x: F.layer_norm(x, [4]), widened([x]), upstream)
    torch.testing.assert_close(widened(actual), exact, rtol=0, atol=1e-2)


def test_squares_beyond_the_range_of_float16(device):
    x = (1e4 * torch.randn(19, 768, device=device)).clamp(-6e4, 6e4).half()
    assert_matches(OP.ours, OP.reference, *OP.inputs_for(x), upstream=torch.randn_like(x) * 100)


@each_dtype
def test_width_one_gives_the_bias(device, dtype):
    inputs = OP.random_inputs((37, 1), device, dtype)
    upstream = torch.randn_like(inputs[0])
    output, grad_input, grad_weight, grad_bias = evaluate(OP.ours, inputs, upstream)
    # Any rounding is magnified by 1 / sqrt(eps).
    torch.testing.assert_close(output, inputs[2].expand(37, 1), rtol=0, atol=1e-3)
    assert grad_input.abs().max() < 1e-3
    assert grad_weight.abs().max() < 1e-3
    assert_accurate(grad_bias, upstream.sum(0), upstream.double().sum(0))


def test_width_two(device):
    # With a small eps the true gradient all but cancels.
    assert_matches(
        lambda x, weight, bias: H.layer_norm(x, [2], weight, bias, 1.0),
        lambda x, weight, bias: F.layer_norm(x, [2], weight, bias, 1.0),
        *OP.random_inputs((37, 2), device),
    )


@pytest.mark.parametrize("step", [1, 2], ids=["all", "half"])
def test_weights_of_zero(device, step):
    x, weight, bias = OP.random_inputs((19, 111), device)
    weight[::step] = 0
    assert_matches(OP.ours, OP.reference, x, weight, bias)


@pytest.mark.parametrize("width", [19, 769, 16385])
def test_a_nan_stays_in_its_row(device, width):
    inputs = OP.random_inputs((9, width), device, torch.bfloat16)
    inputs[0][4] = torch.nan
    for result in evaluate(OP.ours, inputs, torch.randn_like(inputs[0]))[:2]:
        assert result[4].isnan().all()
        assert result.isfinite().sum() == 8 * width


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: H.layer_norm(x, [18]), r"normalized_shape(?s:.*)18"),
        (lambda x: H.layer_norm(x, [2, 5, 19]), "normalized_shape"),
        (lambda x: H.layer_norm(x, []), "normalized_shape"),
        (lambda x: H.layer_norm(x, [19], x[0, :18]), r"weight(?s:.*)18"),
        (lambda x: H.layer_norm(x, [19], x[0], x[0, :18]), r"bias(?s:.*)18"),
        (lambda x: H.layer_norm(x.long(), [19]), "Long|int64"),
        (lambda x: H.layer_norm(x, [19], out_dtype=torch.int32), "out_dtype"),
    ],
    ids=["width", "rank", "no_dims", "weight", "bias", "integers", "out_dtype"],
)
def test_bad_arguments(device, call, message):
    with pytest.raises(ARGUMENT_ERRORS, match=message):
        call(torch.randn(5, 19, device=device))


def test_weight_on_another_device(cuda):
    with pytest.raises(ARGUMENT_ERRORS, match=r"weight|device"):
        H.layer_norm(torch.randn(5, 19, device=cuda), [19], torch.ones(19))
