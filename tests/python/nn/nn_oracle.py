"""Judges a result against float64, allowing about twice the error that torch itself makes."""

import itertools
import math
import random

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# Widths just below and above each one at which the kernels give a row more threads.
NARROW_WIDTHS = [3, 7, 8, 9, 19, 64, 65, 111, 256, 513, 768, 769, 989, 1024, 2047, 4096, 4097, 8191]
# Rows that are split over a cluster or streamed, depending on the dtype and the code path.
WIDE_SHAPES = [
    (9, 8193),
    (9, 12288),
    (9, 12289),
    (9, 16384),
    (9, 16385),
    (9, 32769),
    (9, 50257),
    (3, 65536),
    (3, 131071),
    (2, 262147),
    (2, 524288),
    (2, 1_000_003),
]
ARGUMENT_ERRORS = (RuntimeError, ValueError, TypeError, IndexError)

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype).split(".")[1])


def each_shape(shapes):
    return pytest.mark.parametrize("shape", shapes, ids=lambda shape: "x".join(map(str, shape)))


def each_sampled(count, **choices):
    """Parametrizes over `count` seeded combinations, in which each choice comes about equally."""
    generator = random.Random(0)

    def column(values):
        picks = list(itertools.islice(itertools.cycle(values), count))
        return generator.sample(picks, count)

    rows = list(zip(*map(column, choices.values()), strict=True))
    return pytest.mark.parametrize(tuple(choices), rows, ids=str)


def leaves(inputs):
    """The same memory, strides and offsets, as the start of a new graph."""
    return [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]


def widened(inputs):
    return [x.double() if x.is_floating_point() else x for x in inputs]


def evaluate(function, inputs, upstream):
    """The output or outputs, then the gradient of each floating-point input."""
    inputs = leaves(inputs)
    outputs = tree_leaves(function(*inputs))
    upstreams = [u.to(y.dtype) for u, y in zip(tree_leaves(upstream), outputs, strict=True)]
    differentiable = [x for x in inputs if x.requires_grad]
    gradients = torch.autograd.grad(outputs, differentiable, upstreams)
    return [*(output.detach() for output in outputs), *gradients]


def random_upstream(function, inputs):
    with torch.no_grad():
        output = function(*inputs)
    return tree_map(lambda y: torch.randn(y.shape, dtype=y.dtype, device=y.device), output)


def assert_matches(ours, reference, *inputs, upstream=None):
    """Checks the output and gradients of `ours`, which runs last and so may overwrite inputs."""
    if upstream is None:
        upstream = random_upstream(reference, inputs)
    exact = evaluate(reference, widened(inputs), upstream)
    torchs = evaluate(reference, inputs, upstream)
    assert_all_accurate(evaluate(ours, inputs, upstream), torchs, exact)


def assert_reduced_matches(ours, reference, *inputs, loss_scale=0.3):
    """The same, where the first output may be a float32 scalar made from 16-bit logits.

    In one number torch's rounding errors may cancel by luck, so ours is compared with torch's.
    """
    upstream = tree_leaves(random_upstream(reference, inputs))
    is_scalar = upstream[0].dim() == 0
    if is_scalar:
        upstream[0].fill_(loss_scale)
    exact = evaluate(reference, widened(inputs), upstream)
    torchs = evaluate(reference, inputs, upstream)
    actual = evaluate(ours, inputs, upstream)
    if is_scalar:
        torch.testing.assert_close(actual.pop(0), torchs.pop(0), rtol=1e-4, atol=0)
        del exact[0]
    assert_all_accurate(actual, torchs, exact)


def assert_all_accurate(actual, torchs, exact):
    for index, results in enumerate(zip(actual, torchs, exact, strict=True)):
        assert_accurate(*results, name=f"result {index} of the outputs and gradients")


def assert_accurate(actual, torchs, exact, name="result"):
    assert (actual.shape, actual.dtype, actual.device) == (
        torchs.shape,
        torchs.dtype,
        torchs.device,
    ), f"{name}: {actual.dtype} {actual.shape}, but torch gives {torchs.dtype} {torchs.shape}"
    assert exact.isfinite().all(), f"{name}: the oracle is not finite"
    assert actual.isfinite().all(), f"{name} is not finite"
    if actual.numel() == 0:
        return

    our_rms, our_worst = _relative_errors(actual, exact)
    torch_rms, torch_worst = _relative_errors(torchs, exact)
    # On a few values torch's error can be 0 by luck, so the limit has a floor. It is higher in
    # float32, where the error of exp and the order of a sum also show.
    floor = torch.finfo(actual.dtype).eps * (1 if actual.element_size() == 2 else 8)
    rms_limit = min(2 * torch_rms + floor, 0.05)
    # The largest error is the noisier statistic. It is here to catch a single bad element.
    worst_limit = min(4 * (torch_worst + floor), 0.25)
    assert our_rms <= rms_limit, f"{name}: error {our_rms:.3g}, torch's {torch_rms:.3g}"
    assert our_worst <= worst_limit, f"{name}: worst {our_worst:.3g}, torch's {torch_worst:.3g}"


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def _relative_errors(actual, exact):
    """RMS and largest error, relative to each value plus its row's mean size: values may be 0."""
    size = torch.atleast_1d(exact).abs()
    typical = size.mean(-1, keepdim=True).clamp(min=size.mean())
    errors = (actual.double() - exact).abs() / (size + typical + torch.finfo(actual.dtype).tiny)
    errors = errors.nan_to_num(0, 0)  # An overflow in torch must not loosen our limit.
    return errors.norm().item() / math.sqrt(errors.numel()), errors.max().item()
