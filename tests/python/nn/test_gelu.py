import pytest
import torch
import torch.nn.functional as F
from nn_cases import OPS
from nn_oracle import ARGUMENT_ERRORS, assert_matches, each_dtype, each_shape, evaluate

from hotops.nn import functional as H

each_form = pytest.mark.parametrize("op", [OPS["gelu"], OPS["gelu_tanh"]], ids=["exact", "tanh"])


@each_form
@each_dtype
@each_shape([(), (1,), (7,), (8,), (9,), (19, 111), (2, 3, 4097), (1_000_003,)])
def test_any_size(device, op, dtype, shape):
    assert_matches(op.ours, op.reference, *op.random_inputs(shape, device, dtype))


@each_form
@each_dtype
@pytest.mark.parametrize("span", [(-6, -2), (-2, 0), (-1e-3, 1e-3), (0, 2), (2, 12)], ids=str)
def test_each_part_of_the_curve(device, op, dtype, span):
    """Each range is checked separately, so that large values don't hide errors in small ones."""
    x = torch.linspace(*span, 4099, device=device).to(dtype)
    assert_matches(op.ours, op.reference, x)


@each_form
@each_dtype
def test_far_from_zero_it_is_relu(device, op, dtype):
    x = torch.tensor([-6e4, -300, -30, 30, 300, 6e4], device=device, dtype=dtype)
    output, gradient = evaluate(op.ours, [x], torch.ones_like(x))
    torch.testing.assert_close(output, x.relu())
    torch.testing.assert_close(gradient, (x > 0).to(dtype))


@each_form
@each_dtype
def test_nan_propagates(device, op, dtype):
    x = torch.tensor([1, torch.nan, -1], device=device, dtype=dtype)
    for result in evaluate(op.ours, [x], torch.ones_like(x)):
        assert result.isnan().tolist() == [False, True, False]


@each_dtype
def test_squared_relu_at_the_ends(device, dtype):
    x = torch.tensor([-torch.inf, -2, 0, 3, torch.inf, torch.nan], device=device, dtype=dtype)
    output, gradient = evaluate(OPS["squared_relu"].ours, [x], torch.ones_like(x))
    torch.testing.assert_close(output, x.relu().square(), equal_nan=True)
    torch.testing.assert_close(gradient, 2 * x.relu(), equal_nan=True)


def test_channels_last(device):
    x = torch.randn(2, 3, 5, 7, device=device).to(memory_format=torch.channels_last)
    assert_matches(H.gelu, F.gelu, x)


def test_bad_arguments(device):
    with pytest.raises(ARGUMENT_ERRORS, match=r"approximate(?s:.*)sigmoid"):
        H.gelu(torch.ones(3, device=device), approximate="sigmoid")
    with pytest.raises(ARGUMENT_ERRORS, match=r"Long|int64"):
        H.gelu(torch.ones(3, device=device, dtype=torch.int64))
