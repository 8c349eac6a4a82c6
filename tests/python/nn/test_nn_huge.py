"""Tensors of more than 2^31 elements: the last rows are right too."""

import functools

import nn_references as references
import pytest
import torch
from nn_cases import OPS, linear_layer, targets, token_targets
from nn_oracle import assert_accurate, assert_all_accurate, assert_same_bits, evaluate, widened

from hotops.nn import functional as H

pytestmark = pytest.mark.usefixtures("roomy_gpu")
each_width = pytest.mark.parametrize("width", [769, 50257])


def huge(*row_shape):
    rows = 2**31 // torch.Size(row_shape).numel() + 20
    return torch.randn(rows, *row_shape, device="cuda", dtype=torch.bfloat16)


def ends(x, rows=9):
    return torch.cat([x[:rows], x[-rows:]])


def assert_ends_match(results, reference, inputs, upstream, count=2):
    """Checks the first `count` results. `inputs` and `upstream` hold only the end rows."""
    assert_all_accurate(
        [ends(result) for result in results[:count]],
        evaluate(reference, inputs, upstream)[:count],
        evaluate(reference, widened(inputs), upstream)[:count],
    )


@each_width
def test_layer_norm(width):
    op = OPS["layer_norm"]
    x, weight, bias = op.inputs_for(huge(width))
    # The input doubles as the upstream gradient, to save memory.
    results = evaluate(op.ours, [x, weight, bias], x)
    assert_ends_match(results, op.reference, [ends(x), weight, bias], ends(x))
    bias_gradient = sum(rows.sum(0, dtype=torch.float64) for rows in x.chunk(64))
    assert_accurate(results[3], bias_gradient.bfloat16(), bias_gradient)


@pytest.mark.parametrize("width", [128, 50257])
def test_rms_norm(width):
    op = OPS["rms_norm"]
    x, weight = op.inputs_for(huge(width))
    # With the input itself as the upstream gradient, the result would all but cancel.
    upstream = huge(width)
    results = evaluate(op.ours, [x, weight], upstream)
    assert_ends_match(results, op.reference, [ends(x), weight], ends(upstream))


def test_add_rms_norm():
    x = huge(769)
    weight = torch.randn_like(x[0])
    results = evaluate(lambda x, r, w: H.add_rms_norm(x, r, [769], w, 1e-5), [x, x, weight], [x, x])
    reference = functools.partial(references.add_then, references.rms_norm)
    assert_ends_match(results, reference, [ends(x), ends(x), weight], [ends(x)] * 2, count=4)


@pytest.mark.parametrize(("dim", "interleaved"), [(128, False), (38, True)])
def test_rotary(dim, interleaved):
    q = huge(19, 3, dim).transpose(1, 2)
    cos, sin = torch.randn(2, 19, dim, device=q.device)
    ours, reference = (
        functools.partial(function, cos=cos, sin=sin, interleaved=interleaved)
        for function in (H.apply_rotary, references.apply_rotary)
    )
    inputs = [q, q[:, :1]]
    kept = [ends(x) for x in inputs]
    assert_ends_match(evaluate(ours, inputs, inputs), reference, kept, kept, count=4)


def test_rotary_of_more_packs_than_32_bits_index():
    one = torch.randn(1, 2, 19, 128, device="cuda", dtype=torch.bfloat16)
    cos, sin = torch.randn(2, 19, 128, device="cuda")
    # Expanded, so that only the results take memory: together, 2^31 vectors of 8 elements.
    q = one.expand(2**33 // one.numel() + 20, -1, -1, -1)
    results = H.apply_rotary(q, q, cos=cos, sin=sin)
    expected, exact = (
        references.apply_rotary(x, x, cos=cos, sin=sin, interleaved=False)
        for x in (ends(q), ends(q).double())
    )
    assert_all_accurate([ends(result) for result in results], expected, exact)


@pytest.mark.parametrize("width", [768, 769])
def test_swiglu(width):
    op, x = OPS["swiglu"], huge(width)
    assert_ends_match(evaluate(op.ours, [x, x], x), op.reference, [ends(x)] * 2, ends(x), count=3)


def test_swiglu_of_halves():
    x = huge(2 * 768)
    upstream = x[:, :768]
    results = evaluate(H.swiglu, [x], upstream)
    assert_ends_match(results, OPS["swiglu"].reference, [ends(x)], ends(upstream))


@pytest.mark.parametrize(("tokens", "classes"), [(45_001, 50257), (8193, 600_011)])
def test_linear_cross_entropy(tokens, classes):
    x = torch.randn(tokens, 32, device="cuda", dtype=torch.bfloat16)
    weight, target = linear_layer(x, classes)[0], token_targets(x, classes)
    ours, reference = (
        functools.partial(function, reduction="none")
        for function in (H.linear_cross_entropy, references.linear_cross_entropy)
    )
    results = evaluate(ours, [x, weight, target], x[:, 0])
    assert_ends_match(results, reference, [ends(x), weight, ends(target)], ends(x[:, 0]))


def test_linear_log_probs():
    """Each of two chunks has more than 2^31 logits, and the last rows are at the end of one."""
    classes = 1_100_003
    x = torch.randn(4224, 32, device="cuda", dtype=torch.bfloat16)
    weight, target = linear_layer(x, classes)[0], token_targets(x, classes)
    results = evaluate(H.linear_log_probs, [x, weight, target], x[:, 0])
    kept = [ends(x), weight, ends(target)]
    assert_ends_match(results, references.linear_log_probs, kept, ends(x[:, 0]))


def test_linear_kl_div():
    x = torch.randn(4224, 32, device="cuda", dtype=torch.bfloat16)
    weight, teacher_weight = (linear_layer(x, 1_100_003)[0] for _ in range(2))

    def loss(function):
        return lambda x, w: function(x, w, x.detach(), teacher_weight, beta=0.5, reduction="none")

    results = evaluate(loss(H.linear_kl_div), [x, weight], x[:, 0])
    assert_ends_match(results, loss(references.linear_kl_div), [ends(x), weight], ends(x[:, 0]))


@pytest.mark.parametrize(
    ("name", "row_shape"),
    [
        ("softmax", (769,)),
        ("softmax", (50257,)),
        ("causal_softmax", (511, 511)),
        ("gelu", (769,)),
    ],
    ids=str,
)
def test_ops_of_one_input(name, row_shape):
    op, x = OPS[name], huge(*row_shape)
    assert_ends_match(evaluate(op.ours, [x], x), op.reference, [ends(x)], ends(x))


def test_softmax_along_a_strided_axis():
    x = huge(111, 77)
    ours, reference = (functools.partial(softmax, dim=1) for softmax in (H.softmax, torch.softmax))
    assert_ends_match(evaluate(ours, [x], x), reference, [ends(x)], ends(x))


@each_width
@pytest.mark.parametrize("overwrite_logits", [False, True])
def test_cross_entropy(width, overwrite_logits):
    x = huge(width)
    target = targets(x)
    upstream = torch.randn(len(x), device=x.device, dtype=x.dtype)
    kept = [ends(x), ends(target)]
    results = evaluate(
        lambda x, t: H.cross_entropy(x, t, reduction="none", overwrite_logits=overwrite_logits),
        [x, target],
        upstream,
    )
    assert_ends_match(
        results, lambda x, t: references.cross_entropy(x, t, reduction="none"), kept, ends(upstream)
    )


def test_dropout():
    span = 1 << 20
    ones = torch.ones(2**31 + span, device="cuda", dtype=torch.bfloat16)
    output, gradient = evaluate(lambda x: H.dropout(x, 0.5), [ones], ones)
    first, last = output[:span], output[-span:]
    assert last.float().unique().tolist() == [0, 2]
    assert last.float().mean().item() == pytest.approx(1, abs=0.01)
    # An index that wrapped around would repeat the mask.
    assert (first == last).float().mean().item() == pytest.approx(0.5, abs=0.01)
    assert_same_bits(gradient[-span:], last)


@pytest.mark.parametrize("width", [768, 769])
def test_column_sums(width):
    x = huge(width)
    exact = sum(rows.sum(0, dtype=torch.float64) for rows in x.chunk(64))
    sums = torch.ops.hotops._column_sums(x, torch.float32)
    assert_accurate(sums, x.sum(0, dtype=torch.float32), exact)
