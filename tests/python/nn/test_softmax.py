import pytest
import torch
import torch.nn.functional as F
from nn_cases import OPS
from nn_oracle import (
    ARGUMENT_ERRORS,
    NARROW_WIDTHS,
    WIDE_SHAPES,
    assert_matches,
    assert_same_bits,
    each_dtype,
    each_shape,
    evaluate,
)
from nn_references import causal_softmax

from hotops.nn import functional as H

OP = OPS["softmax"]
CAUSAL = OPS["causal_softmax"]


@each_dtype
@pytest.mark.parametrize("width", [2, *NARROW_WIDTHS])
def test_narrow_rows(device, dtype, width):
    assert_matches(OP.ours, OP.reference, *OP.random_inputs((37, width), device, dtype))


@each_dtype
@each_shape(WIDE_SHAPES)
def test_wide_rows(device, code_path, dtype, shape):
    assert_matches(OP.ours, OP.reference, *OP.random_inputs(shape, device, dtype))


@each_shape([(9001, 769), (1201, 16385), (301, 131071)])
def test_more_rows_than_run_at_once(cuda, code_path, shape):
    assert_matches(OP.ours, OP.reference, *OP.random_inputs(shape, cuda, torch.bfloat16))


@each_dtype
@each_shape([(), (1,), (37, 1)])
def test_one_value_gets_all_the_probability(device, dtype, shape):
    x = torch.randn(shape, device=device, dtype=dtype)
    output, gradient = evaluate(OP.ours, [x], torch.randn_like(x))
    torch.testing.assert_close(output, torch.ones_like(x), rtol=0, atol=1e-6)
    torch.testing.assert_close(gradient, torch.zeros_like(x), rtol=0, atol=1e-6)


@each_dtype
@pytest.mark.parametrize("dim", [0, 1, 2, 3, -1, -3])
@pytest.mark.parametrize("scale", [1.0, 0.3])
def test_any_dim(device, dtype, dim, scale):
    assert_matches(
        lambda x: H.softmax(x, dim, scale=scale),
        lambda x: F.softmax(x * scale, dim),
        torch.randn(5, 19, 7, 9, device=device, dtype=dtype),
    )


@each_dtype
@each_shape(
    [(1, 262144, 2), (1, 70001, 3), (3, 9001, 5), (1, 5003, 33), (2, 513, 70), (4099, 3, 2)]
)
def test_long_or_few_columns(device, dtype, shape):
    """With few columns, several blocks share each."""
    x = 3 * torch.randn(shape, device=device, dtype=dtype)
    assert_matches(
        lambda x: H.softmax(x, 1, scale=0.7),
        lambda x: F.softmax(x.to(torch.promote_types(x.dtype, torch.float32)) * 0.7, 1).to(x.dtype),
        x,
    )


@each_dtype
@pytest.mark.parametrize("width", [2, 3, 8, 15, 16, 17, 31, 32])
def test_short_rows(device, dtype, width):
    assert_matches(OP.ours, OP.reference, *OP.random_inputs((1031, width), device, dtype))


def test_masked_stretches_of_columns(device):
    """Whole blocks see nothing but the mask."""
    x = torch.randn(70001, 4, device=device)
    x[:-9, 0] = x[9:, 1] = x[:, 2] = -torch.inf
    x[-1, 3] = torch.nan
    torch.testing.assert_close(H.softmax(x, 0), F.softmax(x, 0), equal_nan=True)


@each_shape([(19,), (5, 19), (5, 7, 19), (5, 7, 3, 19)])
@pytest.mark.filterwarnings("ignore:Implicit dimension")
def test_implicit_dim_is_torchs(device, shape):
    assert_matches(H.softmax, F.softmax, torch.randn(shape, device=device))


@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [
        (torch.bfloat16, torch.float32),
        (torch.float16, torch.float32),
        (torch.float32, torch.bfloat16),
        (torch.float16, torch.bfloat16),
    ],
    ids=str,
)
@pytest.mark.parametrize("width", [19, 768, 769, 50257])
def test_dtype_argument(device, dtype, out_dtype, width):
    def reference(x):
        return F.softmax(x, -1, dtype=None if x.dtype == torch.float64 else out_dtype)

    x = torch.randn(9, width, device=device, dtype=dtype)
    assert_matches(lambda x: H.softmax(x, -1, dtype=out_dtype), reference, x)


def test_dtype_argument_converts_integers(device):
    x = torch.randint(5, (5, 19), device=device)
    expected = F.softmax(x, -1, dtype=torch.float32)
    torch.testing.assert_close(H.softmax(x, -1, dtype=torch.float32), expected)


@pytest.mark.parametrize("offset", [-1e4, 1e4])
@pytest.mark.parametrize("width", [111, 50257, 300_007])
def test_large_scores(device, offset, width):
    assert_matches(OP.ours, OP.reference, torch.randn(3, width, device=device) + offset)


@each_dtype
@pytest.mark.parametrize("width", [111, 4097, 50257, 600_011])
@pytest.mark.parametrize("mask", ["minus_inf", "lowest"])
def test_masked_stretches(device, code_path, dtype, width, mask):
    """Some threads, and some whole blocks, read only masked scores."""
    x = torch.randn(2, width, device=device, dtype=dtype)
    x[0, :-9] = x[1, 9:] = -torch.inf if mask == "minus_inf" else torch.finfo(dtype).min
    assert_matches(OP.ours, OP.reference, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_row_of_the_lowest_value_is_uniform(device, dtype):
    x = torch.full((3, 111), torch.finfo(dtype).min, device=device, dtype=dtype)
    assert_matches(OP.ours, OP.reference, x)


@pytest.mark.parametrize("width", [19, 769, 50257])
def test_rows_without_an_answer_are_nan_as_in_torch(device, width):
    x = torch.randn(7, width, device=device)
    x[1], x[3, -1], x[5, 0] = -torch.inf, torch.nan, torch.inf
    assert_same_bits(OP.ours(x).isnan(), OP.reference(x).isnan())


@each_dtype
@each_shape(
    [
        (5, 2, 2),
        (2, 3, 19, 19),
        (3, 64, 64),
        (3, 111, 111),
        (513, 513),
        (3, 1, 111),
        (2, 3, 7, 19),
        (2, 64, 1024),
        (2, 37, 4097),
    ]
)
def test_causal(device, dtype, shape):
    assert_matches(CAUSAL.ours, CAUSAL.reference, *CAUSAL.random_inputs(shape, device, dtype))


@each_dtype
@each_shape([(2, 5, 16385), (9, 50257), (3, 131072), (2, 600_011)])
def test_causal_wide_rows(device, code_path, dtype, shape):
    assert_matches(CAUSAL.ours, CAUSAL.reference, *CAUSAL.random_inputs(shape, device, dtype))


@pytest.mark.parametrize(
    ("length", "dtype"),
    [(2047, torch.bfloat16), (2048, torch.bfloat16), (4099, torch.float16), (8209, torch.float32)],
    ids=str,
)
def test_causal_long_sequences(cuda, length, dtype):
    inputs = CAUSAL.random_inputs((length, length), cuda, dtype)
    assert_matches(CAUSAL.ours, CAUSAL.reference, *inputs)


@pytest.mark.parametrize("scale", [1.0, 0.125, 3.0, -0.5, 0.0])
def test_causal_scale(device, scale):
    assert_matches(
        lambda x: H.softmax(x, -1, is_causal=True, scale=scale),
        lambda x: causal_softmax(x, scale),
        torch.randn(3, 19, 111, device=device),
    )


@each_shape([(3, 19, 19), (3, 7, 111), (2, 9, 50257)])
def test_the_future_is_exactly_zero_and_has_no_effect(device, shape):
    x = torch.randn(shape, device=device, dtype=torch.bfloat16)
    future = torch.ones_like(x, dtype=torch.bool).triu(shape[-1] - shape[-2] + 1)
    upstream = torch.randn_like(x)
    results = evaluate(CAUSAL.ours, [x], upstream)
    assert not any(result[future].any() for result in results)
    assert_same_bits(evaluate(CAUSAL.ours, [x.masked_fill(future, torch.nan)], upstream), results)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: H.softmax(x, 2), "(?i)dim"),
        (lambda x: H.softmax(x.long(), -1), "Long|int64"),
        (lambda x: H.softmax(x, 0, is_causal=True), "is_causal"),
        (lambda x: H.softmax(x[0], -1, is_causal=True), "is_causal"),
        (lambda x: H.softmax(x.t(), -1, is_causal=True), r"(?s)(?=.*queries)(?=.*19)(?=.*5)"),
    ],
    ids=["dim", "integers", "causal_dim", "causal_vector", "more_queries_than_keys"],
)
def test_bad_arguments(device, call, message):
    with pytest.raises(ARGUMENT_ERRORS, match=message):
        call(torch.randn(5, 19, device=device))
