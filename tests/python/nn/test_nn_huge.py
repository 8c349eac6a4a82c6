"""Tensors of more than 2^31 elements: the last rows are right too."""

import filelock
import pytest
import torch
from nn_cases import OPS, targets
from nn_oracle import assert_accurate, assert_all_accurate, assert_same_bits, evaluate, widened
from nn_references import cross_entropy

from hotops.nn import functional as H

NEEDED_BYTES = 20 << 30
each_width = pytest.mark.parametrize("width", [769, 50257])


@pytest.fixture(autouse=True)
def room_on_the_gpu(cuda, tmp_path_factory):
    """Parallel workers take turns, since each test holds most of NEEDED_BYTES."""
    with filelock.FileLock(tmp_path_factory.getbasetemp().parent / "huge.lock"):
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < NEEDED_BYTES:
            pytest.skip("needs 20 GiB of free GPU memory")
        yield
        torch.cuda.empty_cache()


def huge(*row_shape):
    rows = 2**31 // torch.Size(row_shape).numel() + 20
    return torch.randn(rows, *row_shape, device="cuda", dtype=torch.bfloat16)


def ends(x, rows=9):
    return torch.cat([x[:rows], x[-rows:]])


def assert_ends_match(results, reference, inputs, upstream):
    """Checks the output and the first gradient. `inputs` and `upstream` hold the ends alone."""
    assert_all_accurate(
        [ends(result) for result in results[:2]],
        evaluate(reference, inputs, upstream)[:2],
        evaluate(reference, widened(inputs), upstream)[:2],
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
        results, lambda x, t: cross_entropy(x, t, reduction="none"), kept, ends(upstream)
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
