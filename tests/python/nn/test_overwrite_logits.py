"""What `overwrite_logits` does to memory, and that it never gives a wrong gradient."""

import functools

import nn_references as references
import pytest
import torch
import torch.nn.functional as F
from nn_cases import LAYOUTS, targets
from nn_oracle import assert_accurate, assert_matches, assert_same_bits, each_dtype, evaluate
from torch.utils.checkpoint import checkpoint

from hotops.nn import functional as H

overwriting_loss = functools.partial(H.cross_entropy, overwrite_logits=True)


def assert_gradient_is_right(gradient, logits, target, scale=1.0):
    upstream = logits.new_full((), scale)
    torchs = evaluate(references.cross_entropy, [logits, target], upstream)[1]
    exact = evaluate(references.cross_entropy, [logits.double(), target], upstream)[1]
    assert_accurate(gradient, torchs, exact)


@each_dtype
@pytest.mark.parametrize("scale", [1.0, 0.25, -3.0, 0.0])
@pytest.mark.parametrize("width", [111, 50257])
def test_a_leafs_gradient_lives_in_its_memory(device, dtype, scale, width):
    original = torch.randn(9, width, device=device, dtype=dtype)
    logits, target = original.clone().requires_grad_(), targets(original)
    (scale * overwriting_loss(logits, target)).backward()
    assert logits.grad.data_ptr() == logits.data_ptr()
    assert_gradient_is_right(logits.grad, original, target, scale)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_overwritten_without_autograd(device, mode):
    original = torch.randn(9, 111, device=device)
    logits, target = original.clone().requires_grad_(), targets(original)
    with mode():
        torch.testing.assert_close(
            overwriting_loss(logits, target), F.cross_entropy(original, target)
        )
    assert_same_bits(logits, original)


HEADS = {
    "flattened": lambda logits: logits.view(-1, 128),
    "shifted": lambda logits: logits[:, :-1].reshape(-1, 128),
    "padded_vocabulary": lambda logits: logits.view(-1, 128)[:, :111],
    "later_rows": lambda logits: logits.view(-1, 128)[3:],
    "classes_second": lambda logits: logits.transpose(1, 2),
}


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_logits_from_a_linear_layer(device, head):
    hidden, weight = torch.randn(3, 7, 16, device=device), torch.randn(128, 16, device=device) / 4
    assert_matches(
        lambda hidden, weight, target: overwriting_loss(head(F.linear(hidden, weight)), target),
        lambda hidden, weight, target: F.cross_entropy(head(F.linear(hidden, weight)), target),
        hidden,
        weight,
        targets(head(F.linear(hidden, weight))),
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@each_dtype
def test_any_layout(device, layout, dtype):
    logits = LAYOUTS[layout](torch.empty(19, 111, device=device, dtype=dtype))
    assert_matches(overwriting_loss, references.cross_entropy, logits, targets(logits))


@pytest.mark.parametrize("width", [19, 111, 50257])
def test_memory_around_the_logits_is_untouched(device, code_path, width):
    memory = torch.randn(9 * width + 6, device=device, dtype=torch.bfloat16)
    original = memory.clone()
    logits = memory[3:-3].view(9, width)
    evaluate(overwriting_loss, [logits, targets(logits)], logits.new_full((), 0.5))
    assert_same_bits([memory[:3], memory[-3:]], [original[:3], original[-3:]])


def test_float64(device):
    logits = torch.randn(9, 111, device=device, dtype=torch.float64)
    inputs, upstream = [logits, targets(logits)], logits.new_full((), 0.3)
    expected = evaluate(F.cross_entropy, inputs, upstream)
    actual = evaluate(overwriting_loss, inputs, upstream)
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-14)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def test_logits_that_an_earlier_op_saved(device):
    x = torch.randn(9, 111, device=device, requires_grad=True)
    target = targets(x)
    (expected,) = torch.autograd.grad(F.cross_entropy(x.tanh(), target), x)
    try:
        overwriting_loss(x.tanh(), target).backward()
    except RuntimeError as error:
        assert "inplace operation" in str(error) or "overwrite_logits" in str(error)
    else:
        torch.testing.assert_close(x.grad, expected, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("viewed", [True, False], ids=["viewed_inside", "viewed_outside"])
def test_logits_whose_alias_a_compiled_graph_saved(device, viewed):
    def head(hidden, weight):
        logits = hidden.view(2, 2, 6) @ weight
        return logits.view(4, 19) if viewed else logits, logits.logsumexp(-1)

    def loss(head, cross_entropy, hidden, weight, target):
        logits, normaliser = head(hidden, weight)
        return cross_entropy(logits.flatten(0, -2), target) + normaliser.square().mean()

    assert_matches(
        functools.partial(loss, compiled(head), overwriting_loss),
        functools.partial(loss, head, F.cross_entropy),
        torch.randn(4, 6, device=device),
        torch.randn(6, 19, device=device),
        torch.randint(19, (4,), device=device),
    )


@pytest.mark.parametrize("tokens", [(21,), (3, 7)], ids=str)
def test_a_compiled_linear_layers_output_is_overwritten(device, tokens):
    hidden = torch.randn(*tokens, 16, device=device)
    weight = torch.randn(111, 16, device=device, requires_grad=True)
    logits = compiled(lambda x, w: F.linear(x, w))(hidden, weight)
    original = logits.detach().flatten(0, -2).clone()
    target = targets(original)
    (gradient,) = torch.autograd.grad(overwriting_loss(logits.flatten(0, -2), target), logits)
    assert gradient.data_ptr() == logits.data_ptr()
    assert_gradient_is_right(gradient.flatten(0, -2), original, target)


def on_cpu(function, *inputs):
    with torch.autograd.graph.save_on_cpu():
        return function(*inputs)


HOOKS = {"checkpoint": functools.partial(checkpoint, use_reentrant=False), "save_on_cpu": on_cpu}


@pytest.mark.parametrize("hooked", HOOKS.values(), ids=HOOKS)
def test_logits_that_an_earlier_op_saved_under_hooks(device, hooked):
    x = torch.randn(9, 111, device=device)
    assert_matches(
        lambda x, target: hooked(lambda x: overwriting_loss(x.tanh(), target), x),
        lambda x, target: F.cross_entropy(x.tanh(), target),
        x,
        targets(x),
    )


def test_logits_that_a_finished_checkpoint_recomputes(device):
    x = torch.randn(9, 111, device=device)
    assert_matches(
        lambda x, target: overwriting_loss(checkpoint(torch.tanh, x, use_reentrant=False), target),
        lambda x, target: F.cross_entropy(x.tanh(), target),
        x,
        targets(x),
    )


@each_dtype
@pytest.mark.parametrize("scales", [(1.0, 1.0), (0.5, 3.0), (3.0, 1.0), (0.0, 1.0)], ids=str)
def test_a_second_backward_is_right_and_spares_the_first(device, dtype, scales):
    original = torch.randn(9, 111, device=device, dtype=dtype)
    logits, target = original.clone().requires_grad_(), targets(original)
    loss = overwriting_loss(logits, target)
    gradients = [torch.autograd.grad(scale * loss, logits, retain_graph=True) for scale in scales]
    for (gradient,), scale in zip(gradients, scales, strict=True):
        assert_gradient_is_right(gradient, original, target, scale)


@pytest.mark.parametrize("scales", [(1.0, 1.0), (0.5, 3.0), (1.0, 1.0, 2.0)], ids=str)
def test_repeated_backwards_accumulate_in_a_leaf(device, scales):
    original = torch.randn(9, 111, device=device)
    logits, target = original.clone().requires_grad_(), targets(original)
    loss = overwriting_loss(logits, target)
    for remaining, scale in reversed(list(enumerate(scales))):
        (scale * loss).backward(retain_graph=remaining > 0)
    assert_gradient_is_right(logits.grad, original, target, sum(scales))


def test_create_graph_is_an_error(device):
    logits = torch.randn(9, 111, device=device, requires_grad=True)
    loss = overwriting_loss(logits, targets(logits))
    with pytest.raises(RuntimeError, match="overwrite_logits"):
        torch.autograd.grad(loss, logits, create_graph=True)


def test_inside_activation_checkpointing(device):
    x = torch.randn(9, 111, device=device)
    assert_matches(
        lambda x, target: checkpoint(
            lambda x: overwriting_loss(2 * x, target), x, use_reentrant=False
        ),
        lambda x, target: F.cross_entropy(2 * x, target),
        x,
        targets(x),
    )


@each_dtype
@pytest.mark.parametrize("scale", [1.0, 0.25])
@pytest.mark.parametrize("autocast", [False, True])
def test_extra_memory_is_under_one_percent(cuda, dtype, scale, autocast):
    logits = torch.randn(512, 50257, device=cuda, dtype=dtype, requires_grad=True)
    target = targets(logits)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.autocast(cuda, torch.bfloat16, enabled=autocast):
        loss = overwriting_loss(logits, target)
    (scale * loss).backward()
    assert torch.cuda.max_memory_allocated() - before < 0.01 * logits.nbytes


PARTS = {"split": lambda x: x.flatten(0, 1).split(7), "indexed": lambda x: [x[0], x[1]]}


@pytest.mark.parametrize("parts", PARTS.values(), ids=PARTS)
def test_a_loss_for_each_part_of_one_tensor(device, parts):
    def total(loss, x, target):
        return sum(loss(part, target[: len(part)]) for part in parts(2 * x))

    assert_matches(
        functools.partial(total, overwriting_loss),
        functools.partial(total, F.cross_entropy),
        torch.randn(2, 5, 19, device=device),
        torch.randint(19, (7,), device=device),
    )
