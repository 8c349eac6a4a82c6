import functools
import math
import re

import numpy as np
import pytest
import torch
from nn_cases import OPS
from nn_oracle import (
    ARGUMENT_ERRORS,
    assert_matches,
    assert_same_bits,
    each_dtype,
    each_shape,
    evaluate,
)
from torch.utils.checkpoint import checkpoint

from hotops.nn import functional as H

OP = OPS["dropout"]


def mask(shape, device, p=0.5, seed=None, dtype=torch.float32):
    if seed is not None:
        seed = torch.tensor([seed], device=device)
    return H.dropout(torch.ones(shape, device=device, dtype=dtype), p, seed=seed) != 0


def assert_rate(events, rate):
    deviation = math.sqrt(rate * (1 - rate) / events.numel())
    assert events.double().mean().item() == pytest.approx(rate, abs=5 * deviation)


@each_dtype
@each_shape([(), (1,), (7,), (8,), (9,), (19, 111), (2, 3, 4097), (1_000_003,)])
def test_kept_values_are_scaled_and_the_gradient_follows(device, dtype, shape):
    assert_matches(OP.ours, OP.reference, *OP.random_inputs(shape, device, dtype))


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9, 0.999])
def test_rate_and_scale(device, p):
    output = H.dropout(torch.ones(1_000_003, device=device), p)
    assert_rate(output == 0, p)
    assert output.unique().tolist() == pytest.approx([0, 1 / (1 - p)], rel=1e-4)


@pytest.mark.parametrize("p", [7e-6, 1 - 2.2e-5])
def test_rates_finer_than_the_kernels_16_bits(device, p):
    """Rounded to a multiple of 2^-16, the first drops nothing and the second keeps 31% too few."""
    ones = torch.ones(2_000_000, device=device)
    dropped = torch.stack([H.dropout(ones, p, seed=seed) == 0 for seed in range(8)])
    assert_rate(dropped, p)


@each_dtype
@pytest.mark.parametrize("p", [1e-30, 5e-4, 1 - 2**-11])
def test_an_extreme_rate_has_the_usual_scale_gradient_and_seed(device, dtype, p):
    ones = torch.ones(19, 1111, device=device, dtype=dtype)
    dropout = functools.partial(H.dropout, p=p, seed=7)
    kept = mask(30_000, "cpu", p, seed=7)[: ones.numel()].view_as(ones).to(device)
    expected = (kept / (1 - p)).to(dtype)
    for function in (dropout, torch.compile(dropout, backend="aot_eager", fullgraph=True)):
        torch.testing.assert_close(evaluate(function, [ones], ones), [expected, expected])
    torch.compiler.reset()


def test_every_position_in_a_pack_has_the_same_rate(device):
    for column in mask((30_000, 32), device, 0.1).unbind(1):
        assert_rate(column, 0.9)


@pytest.mark.parametrize("lag", [1, 2, 4, 8, 256, 1024, 65536])
def test_neighbours_are_independent(device, lag):
    kept = mask(500_000, device)
    assert_rate(kept[lag:] == kept[:-lag], 0.5)


@pytest.mark.parametrize("other", [1, 1 << 32, 1 << 62, -1])
def test_every_part_of_the_seed_matters(device, other):
    assert_rate(mask(100_000, device, seed=0) == mask(100_000, device, seed=other), 0.5)


def test_the_next_seed_is_not_a_shifted_mask(device):
    first, second = mask(100_000, device, seed=7), mask(100_000, device, seed=8)
    for shift in (1, 4, 8):
        assert_rate(first[shift:] == second[:-shift], 0.5)


@each_dtype
def test_the_mask_depends_only_on_seed_and_index(device, dtype):
    on_cpu = mask(100_003, "cpu", 0.3, seed=7)
    assert_same_bits(mask(100_003, device, 0.3, 7, dtype).cpu(), on_cpu)
    assert_same_bits(mask((19, 111), device, 0.3, 7, dtype).flatten().cpu(), on_cpu[: 19 * 111])


def test_the_seed_may_be_an_int_or_any_tensor_of_one_element(device):
    ones = torch.ones(999, device=device)
    for seed in (7, np.int64(7), torch.tensor(7, device=device), torch.tensor([7])):
        assert_same_bits(H.dropout(ones, 0.5, seed=seed) != 0, mask(999, device, seed=7))


def test_an_int_seed_may_vary_under_compile(device):
    ones = torch.ones(999, device=device)
    compiled = torch.compile(
        lambda x, seed: H.dropout(x, 0.5, seed=seed), backend="aot_eager", fullgraph=True
    )
    for seed in (7, 8, 9):
        assert_same_bits(compiled(ones, seed) != 0, mask(999, device, seed=seed))


def test_torchs_generator_decides(device):
    torch.manual_seed(1)
    first, second = mask(100_000, device), mask(100_000, device)
    torch.manual_seed(1)
    assert_same_bits([mask(100_000, device), mask(100_000, device)], [first, second])
    assert_rate(first == second, 0.5)


def test_an_explicit_seed_leaves_the_generator_alone(device):
    expected = torch.rand(3, device=device)
    torch.manual_seed(0)
    mask(999, device, seed=7)
    assert_same_bits(torch.rand(3, device=device), expected)


def test_backward_repeats_the_drawn_mask(device):
    x = torch.ones(19, 111, device=device, requires_grad=True)
    output = H.dropout(x, 0.5)
    H.dropout(x, 0.5)
    output.sum().backward()
    assert_same_bits(x.grad, output)


def test_backward_stores_no_mask(device):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        H.dropout(torch.ones(999, device=device, requires_grad=True), 0.5)
    assert sum(tensor.numel() for tensor in saved) <= 2


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_repeats_the_mask(device, use_reentrant):
    def block(x):
        return H.dropout(H.dropout(x, 0.5).sin(), 0.5).square()

    def gradient(function):
        torch.manual_seed(1)
        x = torch.randn(19, 111, device=device, requires_grad=True)
        function(x).sum().backward()
        return x.grad

    checkpointed = gradient(lambda x: checkpoint(block, x, use_reentrant=use_reentrant))
    assert_same_bits(checkpointed, gradient(block))


@pytest.mark.parametrize("options", [{"p": 0.0}, {"p": 0.5, "training": False}], ids=str)
def test_identity(device, options):
    x, upstream = torch.randn(2, 300_000, device=device)
    assert_same_bits(evaluate(lambda x: H.dropout(x, **options), [x], upstream), [x, upstream])


def test_rate_one_drops_everything(device):
    x, upstream = torch.randn(2, 300_000, device=device)
    assert_same_bits(evaluate(lambda x: H.dropout(x, 1.0), [x], upstream), [0 * x, 0 * x])


def test_inplace(device):
    x = torch.ones(19, 111, device=device, requires_grad=True)
    hidden = x.clone()
    assert H.dropout(hidden, 0.5, inplace=True) is hidden
    hidden.sum().backward()
    assert hidden.unique().tolist() == [0, 2]
    assert_same_bits(x.grad, hidden)


def test_vmap_can_draw_a_mask_for_each_sample(device):
    dropout = torch.func.vmap(lambda x: H.dropout(x, 0.5), randomness="different")
    first, second = dropout(torch.ones(2, 10_000, device=device))
    assert_rate(first == second, 0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: H.dropout(x, 1.5), r"1\.5"),
        (lambda x: H.dropout(x, -0.5), r"-0\.5"),
        (lambda x: H.dropout(x, math.nan), "nan"),
        (lambda x: H.dropout(x, 1.5, training=False), r"1\.5"),
        (lambda x: H.dropout(x, 0.5, seed=x.long()), "seed"),
        (lambda x: H.dropout(x, 0.5, seed=x[:1]), "seed"),
    ],
    ids=["above_one", "negative", "nan", "not_training", "long_seed", "float_seed"],
)
def test_bad_arguments(device, call, message):
    with pytest.raises(ARGUMENT_ERRORS, match=message):
        call(torch.ones(3, device=device))


@pytest.mark.parametrize(
    ("seed", "error"),
    [("a", TypeError), (1.5, TypeError), ([7], TypeError), (2**64, ValueError)],
    ids=["str", "float", "list", "too_large"],
)
def test_a_bad_seed_is_named(device, seed, error):
    with pytest.raises(error, match=f"expected seed .* but got {re.escape(repr(seed))}"):
        H.dropout(torch.ones(3, device=device), 0.5, seed=seed)
