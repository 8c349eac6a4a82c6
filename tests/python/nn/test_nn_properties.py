"""Every op on seeded random shapes, with each operand and the upstream gradient laid out apart."""

import random

import torch
from nn_cases import each_op
from nn_oracle import assert_matches, each_dtype, random_upstream

TRIALS = 8
WIDE_TRIALS = 2


def random_shape(op, generator):
    """Avoids tiny widths, at which a norm's gradient cancels and only rounding error is left."""
    width = generator.choice([generator.randint(7, 300), 8 * generator.randint(1, 40)])
    if "rotary" in op.name:
        return [generator.randint(1, 9), width]
    sizes = [generator.randint(1, 6) for _ in range(generator.randint(0, 3))]
    if op.name.startswith("cross_entropy"):
        return [generator.randint(1, 9), width, *sizes[1:]]
    return [*sizes, random_rows(op, generator, 1, 7), width]


def random_wide_shape(op, generator):
    return [random_rows(op, generator, 2, 4), 2 * round(2 ** generator.uniform(8, 15))]


def random_rows(op, generator, least, most):
    # A row has one divergence, and in a few of them torch's rounding errors may cancel by luck.
    return generator.randint(least, most) + (16 if op.name == "linear_kl_div" else 0)


def randomly_laid_out(x, device, generator, may_repeat):
    """`x` on the device, with random strides and offset, and sometimes with torch's neg bit."""
    strides, size = [0] * x.dim(), generator.choice([1, 1, 2])
    dims = list(reversed(range(x.dim())))
    for dim in generator.choice([dims, generator.sample(dims, len(dims))]):
        strides[dim] = size
        size = size * x.size(dim) + generator.choice([0, 0, 1, 8])
    start = generator.choice([0, 0, 1, 3, 8])
    # A read from a gap spoils the result.
    memory = x.new_full([start + size], torch.nan if x.is_floating_point() else -1, device=device)
    view = memory.as_strided(x.shape, strides, start)
    if x.is_floating_point() and generator.random() < 0.15:
        return torch._neg_view(view.copy_(-x))
    view.copy_(x)
    if may_repeat and x.is_floating_point() and x.dim() > 1 and generator.random() < 0.15:
        return view[:1].expand(x.shape)
    return view


@each_op
@each_dtype
def test_random_shapes_and_strides(device, op, dtype):
    generator = random.Random(f"{op.name} {dtype}")
    # If all classes share one row of weights, the input's gradient is only rounding error.
    may_repeat = not op.name.startswith(("linear_cross_entropy", "linear_kl_div"))
    for trial in range(TRIALS + WIDE_TRIALS):
        shape = (random_shape if trial < TRIALS else random_wide_shape)(op, generator)
        values = op.random_inputs(shape, "cpu", dtype)
        upstream, *inputs = (
            randomly_laid_out(x, device, generator, may_repeat)
            for x in (random_upstream(op.reference, values), *values)
        )
        print([(x.shape, x.stride(), x.storage_offset(), x.is_neg()) for x in (*inputs, upstream)])
        assert_matches(op.ours, op.reference, *inputs, upstream=upstream)
