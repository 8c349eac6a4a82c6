"""Every op stays on the current stream, never waits for the GPU, and replays in a CUDA graph."""

import pytest
import torch
from nn_cases import OPS, Op, targets
from nn_oracle import assert_same_bits, each_shape, evaluate, random_upstream
from nn_probes import capture

from hotops.nn import functional as H

OVERWRITING_LOSS = Op(
    "cross_entropy_overwrite",
    lambda x, target: H.cross_entropy(x.clone(), target, overwrite_logits=True),
    OPS["cross_entropy"].reference,
    lambda x: [targets(x)],
)
each_op = pytest.mark.parametrize("op", [*OPS.values(), OVERWRITING_LOSS], ids=lambda op: op.name)
each_size = each_shape([(61, 769), (5, 50257)])


@each_op
@each_size
def test_side_stream(cuda, op, shape):
    x, *companions = op.random_inputs(shape, cuda, torch.bfloat16)
    upstream = random_upstream(op.reference, [x, *companions])
    expected = evaluate(op.ours, [x, *companions], upstream)
    late = torch.full_like(x, torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would run early and read NaN.
        torch.cuda._sleep(20_000_000)
        actual = evaluate(op.ours, [late.copy_(x), *companions], upstream)
    torch.cuda.synchronize()
    assert_same_bits(actual, expected)


@each_op
@each_size
def test_graph_replays_with_new_data(cuda, op, shape):
    """A capture also fails if the op waits for the GPU."""
    inputs = op.random_inputs(shape, cuda, torch.bfloat16)
    upstream = random_upstream(op.reference, inputs)
    graph, results = capture(lambda: evaluate(op.ours, inputs, upstream))
    for scale in (1.0, 0.3):
        for static, new in zip(inputs, op.random_inputs(shape, cuda, torch.bfloat16), strict=True):
            static.copy_(new)
        if upstream.dim() == 0:
            upstream.fill_(scale)
        graph.replay()
        assert_same_bits(results, evaluate(op.ours, inputs, upstream))


def test_each_replay_draws_a_new_dropout_mask(cuda):
    ones = torch.ones(4099, device=cuda)
    graph, (output, gradient) = capture(lambda: evaluate(lambda x: H.dropout(x, 0.5), [ones], ones))
    graph.replay()
    first = output.clone()
    graph.replay()
    assert not torch.equal(output, first)
    assert_same_bits(gradient, output)


@pytest.mark.parametrize("seed", [None, 7])
def test_dropout_never_waits_for_its_seed(cuda, seed):
    ones = torch.ones(4099, device=cuda)
    torch.cuda.set_sync_debug_mode("error")
    try:
        output, gradient = evaluate(lambda x: H.dropout(x, 0.5, seed=seed), [ones], ones)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(gradient, output)


@each_op
def test_tensors_on_another_gpu(cuda, op):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = op.random_inputs((5, 50257), "cuda:1")
    upstream = random_upstream(op.reference, inputs)
    with torch.cuda.device(1):
        expected = evaluate(op.ours, inputs, upstream)
    assert_same_bits(evaluate(op.ours, inputs, upstream), expected)
