import functools

import nn_references as references
import pytest
import torch
import torch.nn.functional as F
from nn_cases import OPS
from nn_oracle import (
    ARGUMENT_ERRORS,
    DTYPES,
    NARROW_WIDTHS,
    WIDE_SHAPES,
    assert_matches,
    assert_same_bits,
    each_dtype,
    each_sampled,
    evaluate,
)

import hotops.nn
from hotops.nn import functional as H

OP = OPS["rms_norm"]


def assert_norm_matches(x, weight, eps=1e-5, **options):
    assert_matches(
        lambda x, weight: H.rms_norm(x, weight.shape, weight, eps, **options),
        functools.partial(references.rms_norm, eps=eps, **options),
        x,
        weight,
    )


@each_dtype
@pytest.mark.parametrize("width", NARROW_WIDTHS)
def test_narrow_rows(device, dtype, width):
    assert_norm_matches(*OP.random_inputs((37, width), device, dtype))


@each_sampled(len(WIDE_SHAPES), shape=WIDE_SHAPES, dtype=DTYPES, weight_offset=[0.0, 1.0])
def test_wide_rows(device, code_path, shape, dtype, weight_offset):
    assert_norm_matches(*OP.random_inputs(shape, device, dtype), weight_offset=weight_offset)


@each_dtype
@pytest.mark.parametrize("width", [16, 32, 64, 80, 96, 128, 256])
def test_a_row_for_each_head(device, dtype, width):
    seq = 4099 if device == "cuda" else 61
    x, weight = OP.random_inputs((3, seq, 11, width), device, dtype)
    assert_norm_matches(x, weight)
    assert_norm_matches(x.transpose(1, 2), weight, weight_offset=1.0)


@each_sampled(
    12,
    shape=[(40009, 19), (9001, 768), (2503, 4096), (2503, 4097), (1201, 16384), (401, 50257)],
    dtype=DTYPES,
)
def test_each_block_takes_many_rows(cuda, code_path, shape, dtype):
    inputs = OP.random_inputs(shape, cuda, dtype)
    assert_norm_matches(*inputs)
    upstream = torch.randn_like(inputs[0])
    assert_same_bits(evaluate(OP.ours, inputs, upstream), evaluate(OP.ours, inputs, upstream))


@each_dtype
@pytest.mark.parametrize("weight_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("out_dtype", [None, *DTYPES], ids=str)
def test_every_mix_of_dtypes(device, dtype, weight_dtype, out_dtype):
    for shape in [(37, 128), (37, 769), (3, 16385)]:
        x, weight = OP.random_inputs(shape, device)
        assert_norm_matches(
            x.to(dtype), weight.to(weight_dtype), weight_offset=1.0, out_dtype=out_dtype
        )


def test_the_offset_is_added_in_float32(device):
    """In bfloat16, 1 plus any of these weights is 1."""
    x, weight = OP.random_inputs((19, 111), device, torch.bfloat16)
    assert_norm_matches(x, weight / 4096, weight_offset=1.0, out_dtype=torch.float32)


@pytest.mark.parametrize("width", [111, 768, 16385])
def test_without_a_weight_the_gain_is_one(device, width):
    assert_matches(
        lambda x: H.rms_norm(x, [width], None, 1e-5, weight_offset=1.0),
        lambda x: F.rms_norm(x, [width], None, 1e-5),
        torch.randn(19, width, device=device),
    )


@pytest.mark.parametrize("width", [111, 16385])
def test_only_one_input_needs_a_gradient(device, width):
    x, weight = OP.random_inputs((19, width), device)
    assert_matches(lambda x: OP.ours(x, weight), lambda x: OP.reference(x, weight), x)
    assert_matches(lambda w: OP.ours(x, w), lambda w: OP.reference(x.to(w.dtype), w), weight)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
def test_the_default_eps_is_torchs(device, dtype):
    x = torch.randn(19, 111, device=device, dtype=dtype) * 3e-4
    torch.testing.assert_close(H.rms_norm(x, [111]), F.rms_norm(x, [111]))


@pytest.mark.parametrize(("shape", "dims"), [((111,), 1), ((2, 3, 5, 19), 2), ((3, 5, 19), 3)])
def test_normalized_shape_and_eps(device, shape, dims):
    normalized = shape[-dims:]
    assert_matches(
        lambda x, weight: H.rms_norm(x, normalized, weight, 0.1),
        lambda x, weight: F.rms_norm(x, normalized, weight, 0.1),
        *(torch.randn(size, device=device) for size in (shape, normalized)),
    )


@each_dtype
@pytest.mark.parametrize("width", [513, 768, 3584])
def test_rows_with_a_large_mean(device, dtype, width):
    assert_norm_matches(*OP.inputs_for((torch.randn(37, width, device=device) + 30).to(dtype)))


@each_dtype
@pytest.mark.parametrize("width", [1, 2])
def test_one_or_two_columns(device, dtype, width):
    # With a small eps the true gradient all but cancels.
    assert_norm_matches(*OP.random_inputs((37, width), device, dtype), eps=1.0)


def test_squares_beyond_the_range_of_float16(device):
    x = (1e4 * torch.randn(19, 768, device=device)).clamp(-6e4, 6e4).half()
    assert_matches(OP.ours, OP.reference, *OP.inputs_for(x), upstream=torch.randn_like(x) * 100)


@pytest.mark.parametrize("weight_offset", [0.0, 1.0])
def test_gains_and_rows_of_zero(device, weight_offset):
    x, weight = OP.random_inputs((19, 111), device)
    x[3], weight[::2] = 0, -weight_offset
    assert_norm_matches(x, weight, weight_offset=weight_offset)


@pytest.mark.parametrize("width", [16, 19, 769, 16385])
def test_a_nan_stays_in_its_row(device, width):
    inputs = OP.random_inputs((9, width), device, torch.bfloat16)
    inputs[0][4, 5] = torch.nan
    for result in evaluate(OP.ours, inputs, torch.randn_like(inputs[0]))[:2]:
        assert result[4].isnan().all()
        assert result.isfinite().sum() == 8 * width


@pytest.mark.parametrize("weight_offset", [0.0, 1.0, -0.5])
def test_the_modules_gain_starts_at_one(device, weight_offset):
    module = hotops.nn.RMSNorm(19, 1e-5, device="meta", weight_offset=weight_offset)
    module.to_empty(device=device).reset_parameters()
    fresh = hotops.nn.RMSNorm(19, 1e-5, device=device, weight_offset=weight_offset)
    assert_same_bits(module.state_dict(), fresh.state_dict())
    assert_matches(fresh, lambda x: F.rms_norm(x, [19], eps=1e-5), torch.randn(7, 19).to(device))


def test_torchs_module_may_take_our_class(device):
    module = torch.nn.RMSNorm(19, 1e-5, device=device)
    module.__class__ = hotops.nn.RMSNorm
    assert_matches(module, lambda x: F.rms_norm(x, [19], eps=1e-5), torch.randn(7, 19).to(device))
    assert "weight_offset=0.0" in repr(module)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: H.rms_norm(x, [18]), r"normalized_shape(?s:.*)18"),
        (lambda x: H.rms_norm(x, []), "normalized_shape"),
        (lambda x: H.rms_norm(x, [19], x[0, :18]), r"weight(?s:.*)18"),
        (lambda x: H.rms_norm(x.long(), [19]), "Long|int64"),
        (lambda x: H.rms_norm(x, [19], out_dtype=torch.int32), "out_dtype"),
    ],
    ids=["width", "no_dims", "weight", "integers", "out_dtype"],
)
def test_bad_arguments(device, call, message):
    with pytest.raises(ARGUMENT_ERRORS, match=message):
        call(torch.randn(5, 19, device=device))


def test_weight_on_another_device(cuda):
    with pytest.raises(ARGUMENT_ERRORS, match=r"weight|device"):
        H.rms_norm(torch.randn(5, 19, device=cuda), [19], torch.ones(19))
