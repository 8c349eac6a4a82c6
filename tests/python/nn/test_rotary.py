import functools

import nn_references as references
import pytest
import torch
from nn_oracle import (
    ARGUMENT_ERRORS,
    DTYPES,
    assert_matches,
    assert_same_bits,
    each_dtype,
    each_sampled,
    each_shape,
    leaves,
)

from hotops.nn import RotaryEmbedding
from hotops.nn import functional as H

BATCH, SEQ = 3, 19
each_pairing = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


def _slices_of_qkv(new, heads, dim):
    qkv = new(BATCH, SEQ, heads[0] + 2 * heads[1], dim).transpose(1, 2)
    return qkv.split([*heads, heads[1]], 1)[:2]


def _each(make):
    return lambda new, heads, dim: [make(new, count, dim) for count in heads]


# Each makes q and k from a tensor factory, their head counts and their width.
HEAD_LAYOUTS = {
    "contiguous": _each(lambda new, h, dim: new(BATCH, h, SEQ, dim)),
    "transposed": _each(lambda new, h, dim: new(BATCH, SEQ, h, dim).transpose(1, 2)),
    "seq_first": _each(lambda new, h, dim: new(SEQ, BATCH, h, dim).permute(1, 2, 0, 3)),
    "dim_first": _each(lambda new, h, dim: new(BATCH, h, dim, SEQ).mT),
    "unaligned": _each(lambda new, h, dim: new(BATCH, h, SEQ, dim + 8)[..., 1:-7]),
    "repeated_head": _each(lambda new, h, dim: new(BATCH, 1, SEQ, dim).expand(-1, h, -1, -1)),
    "slices_of_qkv": _slices_of_qkv,
}
TABLE_SHAPES = [(SEQ,), (1, SEQ), (BATCH, SEQ), (1, 1, SEQ), (BATCH, 1, SEQ)]


def q_and_k(device, dtype=torch.float32, layout="transposed", heads=(4, 2), dim=16):
    return HEAD_LAYOUTS[layout](
        functools.partial(torch.randn, device=device, dtype=dtype), heads, dim
    )


def assert_rotary_matches(q, k, cos, sin, interleaved=False, upstream=None):
    """Passes the tables as options: as inputs they would need gradients, and skip the kernel."""
    options = {"cos": cos, "sin": sin, "interleaved": interleaved}
    assert_matches(
        functools.partial(H.apply_rotary, **options),
        functools.partial(references.apply_rotary, **options),
        q,
        k,
        upstream=upstream,
    )


@each_pairing
@each_sampled(
    70,
    widths=[
        *((dim, dim) for dim in (2, 6, 8, 24, 64, 80, 128, 256, 1026)),
        *((19, 18), (64, 16), (80, 20), (96, 72), (128, 64)),
    ],
    heads=[(1, 1), (4, 4), (7, 1), (9, 3), (32, 8), (2, 5)],
    layout=list(HEAD_LAYOUTS),
    table_shape=TABLE_SHAPES,
    dtype=DTYPES,
    float32_tables=[False, True],
)
def test_shapes_and_layouts(
    device, interleaved, widths, heads, layout, table_shape, dtype, float32_tables
):
    q, k = q_and_k(device, dtype, layout, heads, widths[0])
    # Unlike real tables, random ones differ between a pair's two columns.
    tables = torch.randn(2, *table_shape, widths[1], device=device)
    assert_rotary_matches(q, k, *(tables if float32_tables else tables.to(dtype)), interleaved)


@each_pairing
@pytest.mark.parametrize("layout", HEAD_LAYOUTS)
def test_upstream_gradient_and_k_in_other_layouts(device, interleaved, layout):
    q, _ = q_and_k(device, torch.bfloat16, dim=64)
    _, k = q_and_k(device, torch.bfloat16, layout, dim=64)
    upstream = q_and_k(device, torch.bfloat16, layout, dim=64)
    assert_rotary_matches(q, k, *torch.randn(2, SEQ, 64, device=device), interleaved, upstream)


@pytest.mark.parametrize("columns", [slice(0, 64), slice(1, 65), slice(0, 128, 2)], ids=str)
def test_tables_that_are_views(device, columns):
    cos = torch.randn(BATCH, SEQ + 5, 128, device=device)[:, 5:, columns]
    sin = torch.randn(SEQ, 64, device=device).expand(BATCH, -1, -1)
    assert_rotary_matches(*q_and_k(device, torch.bfloat16, dim=64), cos, sin)


@each_shape(
    [(1, 1, 1, 64), (5, 8, 1, 64), (65537, 1, 2, 8), (1, 65537, 2, 8), (2, 4, 0, 8), (0, 4, 3, 8)]
)
def test_few_and_many_tokens(device, shape):
    q, k = torch.randn(2, *shape, device=device, dtype=torch.bfloat16)
    assert_rotary_matches(q, k, *torch.randn(2, shape[0], *shape[2:], device=device))


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "seq_first", "slices_of_qkv"])
def test_results_keep_the_memory_order(device, layout):
    inputs = q_and_k(device, layout=layout)
    outputs = H.apply_rotary(*inputs, *torch.randn(2, SEQ, 16, device=device))
    assert [y.stride() for y in outputs] == [torch.empty_like(x).stride() for x in inputs]


@each_pairing
def test_columns_past_the_tables_pass_through(device, interleaved):
    q, k = q_and_k(device, torch.bfloat16, dim=64)
    q[..., -1] = torch.inf
    outputs = H.apply_rotary(q, k, *torch.randn(2, SEQ, 16, device=device), interleaved=interleaved)
    assert_same_bits([y[..., 16:] for y in outputs], [q[..., 16:], k[..., 16:]])


@pytest.mark.parametrize("used", [0, 1], ids=["q", "k"])
@pytest.mark.parametrize("other_is_trained", [False, True])
def test_only_one_output_is_used(device, used, other_is_trained):
    inputs = q_and_k(device)
    other = inputs[1 - used].requires_grad_(other_is_trained)
    tables = torch.randn(2, SEQ, 16, device=device)

    def call(function):
        return lambda x: function(*((other, x) if used else (x, other)), *tables)[used]

    assert_matches(call(H.apply_rotary), call(references.apply_rotary), inputs[used])


def test_the_outputs_may_be_changed_in_place(device):
    tables = torch.randn(2, SEQ, 16, device=device)
    assert_matches(
        lambda q, k: [y.mul_(2) for y in H.apply_rotary(q, k, *tables)],
        lambda q, k: [y * 2 for y in references.apply_rotary(q, k, *tables)],
        *q_and_k(device),
    )


def test_changing_a_table_is_noticed(device):
    cos, sin = (torch.randn(SEQ, 16, device=device) for _ in range(2))
    q, _ = H.apply_rotary(*leaves(q_and_k(device)), cos, sin)
    sin.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        q.sum().backward()


@each_pairing
def test_tables_that_need_gradients(device, interleaved):
    assert_matches(
        functools.partial(H.apply_rotary, interleaved=interleaved),
        functools.partial(references.apply_rotary, interleaved=interleaved),
        *q_and_k(device, torch.bfloat16),
        *torch.randn(2, BATCH, SEQ, 12, device=device),
    )


def rotated_as_complex_numbers(x, positions, dim, base, interleaved):
    pairs = torch.arange(dim // 2, device=x.device)
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + dim // 2)
    angles = positions.view(-1, 1, x.shape[2], 1) / base ** (2 * pairs.double() / dim)
    result = x.to(torch.float64, copy=True)
    turn = torch.polar(torch.ones_like(angles), angles)
    rotated = torch.complex(result[..., real], result[..., imaginary]) * turn
    result[..., real], result[..., imaginary] = rotated.real, rotated.imag
    return result


@each_pairing
@each_sampled(
    16,
    dtype=[*DTYPES, torch.float64],
    dim=[2, 24, 64],
    base=[10_000.0, 500_000],
    position_shape=[None, (SEQ,), (1, SEQ), (BATCH, SEQ)],
)
def test_module_rotates_each_pair_by_its_angle(
    device, interleaved, dtype, dim, base, position_shape
):
    """Neither the cast nor autocast may round positions above 256."""
    module = RotaryEmbedding(dim, base=base, interleaved=interleaved).to(device, dtype)
    inputs = q_and_k(device, dtype, dim=64)
    given = position_shape and torch.randint(257, 4096, position_shape, device=device)
    positions = torch.arange(SEQ, device=device) if given is None else given
    with torch.autocast(device, torch.bfloat16):
        outputs = module(*inputs, given)
    angle_error = positions.max() * torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    for x, output in zip(inputs, outputs, strict=True):
        exact = rotated_as_complex_numbers(x, positions, dim, base, interleaved)
        assert output.dtype == dtype
        assert (output - exact).norm() < (angle_error + torch.finfo(dtype).eps) * exact.norm()


@each_dtype
def test_module_built_on_the_meta_device_has_nothing_to_load(device, dtype):
    with torch.device("meta"):
        module = RotaryEmbedding(16)
    inputs = q_and_k(device, dtype)
    assert module.state_dict() == {}
    assert_same_bits(module(*inputs), RotaryEmbedding(16)(*inputs))


def test_module_never_waits_for_the_gpu(cuda):
    inputs = q_and_k(cuda)
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = RotaryEmbedding(16)(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits([y[:, :, 0] for y in outputs], [x[:, :, 0] for x in inputs])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q, k, t: H.apply_rotary(q[0], k[0], t, t), r"\bq\b"),
        (lambda q, k, t: H.apply_rotary(q, k[:2], t, t), r"\bk\b"),
        (lambda q, k, t: H.apply_rotary(q, k[:, :, :18], t, t), r"\bk\b(?s:.*)18"),
        (lambda q, k, t: H.apply_rotary(q, k[..., :8], t, t), r"\bk\b(?s:.*)8"),
        (lambda q, k, t: H.apply_rotary(q, k, t[:18], t[:18]), r"cos(?s:.*)18"),
        (lambda q, k, t: H.apply_rotary(q, k, t[:, :15], t[:, :15]), r"cos(?s:.*)15"),
        (lambda q, k, t: H.apply_rotary(q, k, t.repeat(1, 2), t.repeat(1, 2)), r"cos(?s:.*)32"),
        (lambda q, k, t: H.apply_rotary(q, k, *t.expand(2, 2, -1, -1)), "cos"),
        (lambda q, k, t: H.apply_rotary(q, k, t, t[:, :8]), r"sin(?s:.*)8"),
        (lambda q, k, t: H.apply_rotary(q.long(), k.long(), t, t), "Long|int64"),
        (lambda q, k, t: RotaryEmbedding(15), r"dim.*15"),
        (lambda q, k, t: RotaryEmbedding(16, base=-1.0), r"base.*-1"),
        (lambda q, k, t: RotaryEmbedding(32)(q, k), r"RotaryEmbedding.*32.*16"),
        (lambda q, k, t: RotaryEmbedding(16)(q, k, t[:18, 0].long()), r"position_ids.*18"),
    ],
    ids=[
        *("rank", "k_batch", "k_seq", "k_width", "table_seq", "odd_width", "too_wide"),
        *("table_batch", "sin", "integers", "module_dim", "base", "narrow_head", "positions"),
    ],
)
def test_bad_arguments(device, call, message):
    with pytest.raises(ARGUMENT_ERRORS, match=message):
        call(*q_and_k(device), torch.randn(SEQ, 16, device=device))


def test_tables_on_another_device(cuda):
    with pytest.raises(ARGUMENT_ERRORS, match=r"cos|device"):
        H.apply_rotary(*q_and_k(cuda), *torch.randn(2, SEQ, 16))
