"""What a call does besides returning its results: its matmuls, its memory and its CUDA graph."""

import math

import torch
from nn_oracle import assert_same_bits, evaluate


def _events(function):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        function()
    return profile.events()


def matmul_count(function, size):
    """The call's multiply-adds, in matmuls that have `size` of them."""
    first_operand = {"aten::mm": 0, "aten::addmm": 1, "aten::addmm_": 1}
    total = 0
    for event in _events(function):
        if event.name in first_operand:
            a, b = event.input_shapes[first_operand[event.name] :][:2]
            total += math.prod(a) * b[1]
    return total / size


def largest_tensor(function):
    """The most elements of any tensor that the call passes to an op."""
    return max(math.prod(shape) for event in _events(function) for shape in event.input_shapes)


def capture(step):
    """A CUDA graph of `step`, and the tensors that each replay fills."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    return graph, results


def assert_replays(function, x, upstream):
    graph, results = capture(lambda: evaluate(function, [x], upstream))
    x.normal_()
    upstream.normal_()
    graph.replay()
    assert_same_bits(results, evaluate(function, [x], upstream))
