"""Every op under each of torch's ways to differentiate."""

import pytest
import torch
from nn_cases import OPS, each_op
from nn_oracle import (
    assert_accurate,
    assert_matches,
    assert_same_bits,
    each_dtype,
    each_shape,
    evaluate,
    leaves,
    random_upstream,
    widened,
)
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

SHAPE = (7, 19)


def assert_transform_matches(transform, op, inputs):
    """`transform` takes a function of the first input alone, and that input."""

    def apply(function, tensors):
        return transform(lambda x: function(x, *tensors[1:]), tensors[0])

    exact = apply(op.reference, widened(inputs))
    assert_accurate(apply(op.ours, inputs), apply(op.reference, inputs), exact)


@each_op
@each_dtype
def test_nothing_is_overwritten(device, op, dtype):
    inputs = leaves(op.random_inputs((19, 111), device, dtype))
    originals = [x.detach().clone() for x in inputs]
    upstream = random_upstream(op.reference, inputs)
    output = op.ours(*inputs)
    originals += [upstream.clone(), output.detach().clone()]
    output.backward(upstream)
    assert_same_bits([*inputs, upstream, output], originals)


@each_op
def test_second_backward_with_retain_graph(device, op):
    inputs = leaves(op.random_inputs((19, 111), device))
    upstream = random_upstream(op.reference, inputs)
    output = op.ours(*inputs)
    output.backward(upstream, retain_graph=True)
    first = inputs[0].grad.clone()
    output.backward(upstream)
    assert_same_bits(inputs[0].grad, 2 * first)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "swiglu"])
def test_residual_branch_shares_the_upstream_gradient(device, name):
    op = OPS[name]
    inputs = op.random_inputs((19, 111), device)
    assert_matches(
        lambda residual, *rest: op.ours(*rest) + residual,
        lambda residual, *rest: op.reference(*rest) + residual,
        torch.randn_like(inputs[0]),
        *inputs,
    )


@each_op
@each_shape([(61, 769), (5, 50257)])
def test_results_repeat_bit_for_bit(device, op, shape):
    inputs = op.random_inputs(shape, device)
    upstream = random_upstream(op.reference, inputs)
    first = evaluate(op.ours, inputs, upstream)
    for _ in range(3):
        assert_same_bits(evaluate(op.ours, inputs, upstream), first)


@each_op
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd(device, op, mode):
    inputs = leaves(op.random_inputs(SHAPE, device))
    with mode():
        output = op.ours(*inputs)
        assert_accurate(output, op.reference(*inputs), op.reference(*widened(inputs)))
    assert not output.requires_grad


@pytest.mark.parametrize(
    "name",
    [
        "layer_norm",
        "rms_norm",
        "gelu",
        "swiglu",
        "gated_linear",
        "cross_entropy",
        "linear_cross_entropy_extras",
    ],
)
def test_changing_a_saved_input_is_noticed(device, name):
    x, *companions = leaves(OPS[name].random_inputs(SHAPE, device))
    saved = x.clone()
    output = OPS[name].ours(saved, *companions)
    saved.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize(
    "name",
    [
        "layer_norm",
        "rms_norm",
        "dropout",
        "gelu",
        "swiglu",
        "gated_linear",
        "cross_entropy",
        "linear_cross_entropy",
    ],
)
def test_the_output_may_be_changed_in_place(device, name):
    op = OPS[name]
    assert_matches(
        lambda *inputs: op.ours(*inputs).mul_(2),
        lambda *inputs: op.reference(*inputs) * 2,
        *op.random_inputs(SHAPE, device),
    )


@each_op
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(device, op, use_reentrant):
    inputs = op.random_inputs(SHAPE, device)
    upstream = random_upstream(op.reference, inputs)
    checkpointed = leaves(inputs)
    checkpoint(op.ours, *checkpointed, use_reentrant=use_reentrant).backward(upstream)
    assert_same_bits(checkpointed[0].grad, evaluate(op.ours, inputs, upstream)[1])


@each_op
def test_float64(device, op):
    inputs = leaves(op.random_inputs((3, 5), device, torch.float64))
    torch.testing.assert_close(op.ours(*inputs), op.reference(*inputs), rtol=1e-12, atol=1e-12)
    assert torch.autograd.gradcheck(op.ours, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(op.ours, inputs, fast_mode=True)


@each_op
def test_double_backward(device, op):
    def gradient_of(function):
        def gradient(*inputs):
            # Through sin, the upstream gradient depends on the inputs too.
            loss = function(*inputs).sin().sum()
            return torch.autograd.grad(loss, inputs[0], create_graph=True)[0]

        return gradient

    inputs = op.random_inputs(SHAPE, device)
    upstream = torch.randn_like(inputs[0])
    actual = evaluate(gradient_of(op.ours), inputs, upstream)
    exact = evaluate(gradient_of(op.reference), widened(inputs), upstream)
    for ours, expected in zip(actual, exact, strict=True):
        assert (ours - expected).norm() <= 1e-4 * expected.norm()


@each_op
def test_forward_mode(device, op):
    inputs = op.random_inputs(SHAPE, device)
    direction = torch.randn_like(inputs[0])

    def tangent(function, x):
        with forward_ad.dual_level():
            output = function(forward_ad.make_dual(x, direction.to(x.dtype)))
            return forward_ad.unpack_dual(output).tangent

    assert_transform_matches(tangent, op, inputs)


FUNCTION_TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).square().sum())(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.flip(0),))[1],
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "vmap": lambda f, x: torch.func.vmap(f, randomness="same")(torch.stack([x, 2 * x])),
    "per_sample_grad": lambda f, x: torch.func.vmap(
        torch.func.grad(lambda x: f(x).square().sum()), randomness="same"
    )(torch.stack([x, 2 * x])),
}


@each_op
@pytest.mark.parametrize("transform", FUNCTION_TRANSFORMS)
def test_torch_func(device, op, transform):
    assert_transform_matches(FUNCTION_TRANSFORMS[transform], op, op.random_inputs(SHAPE, device))


@each_op
def test_batched_upstream_gradients(device, op):
    inputs = op.random_inputs(SHAPE, device)
    upstreams = torch.stack([random_upstream(op.reference, inputs) for _ in range(3)])

    def gradients(function, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x), x, upstreams.to(x.dtype), is_grads_batched=True)[0]

    assert_transform_matches(gradients, op, inputs)
