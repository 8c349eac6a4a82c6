"""The loss's values and gradients, which are the same whether or not it overwrites the logits."""

import functools
import subprocess
import sys

import nn_references as references
import pytest
import torch
import torch.nn.functional as F
from nn_cases import targets
from nn_oracle import (
    ARGUMENT_ERRORS,
    NARROW_WIDTHS,
    WIDE_SHAPES,
    assert_matches,
    assert_same_bits,
    each_dtype,
    each_shape,
    evaluate,
)

from hotops.nn import functional as H

each_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])

OPTIONS = {
    "plain": {},
    "smoothing": {"label_smoothing": 0.1},
    "only_smoothing": {"label_smoothing": 1.0},
    "z_loss": {"z_loss": 0.05},
    "softcap": {"softcap": 5.0},
    "loose_softcap": {"softcap": 50.0},
    "ignored_class": {"ignore_index": 3},
    "everything": {"label_smoothing": 0.1, "z_loss": 0.05, "softcap": 5.0, "ignore_index": 3},
}


@pytest.fixture(params=[False, True], ids=["keep", "overwrite"])
def loss(request):
    return functools.partial(H.cross_entropy, overwrite_logits=request.param)


def assert_loss_matches(loss, logits, target=None, upstream=None, **options):
    if target is None:
        target = targets(logits, options.get("ignore_index", -100))
    assert_matches(
        functools.partial(loss, **options),
        functools.partial(references.cross_entropy, **options),
        logits,
        target,
        upstream=upstream,
    )


def class_weights(logits):
    weight = torch.rand(logits.shape[1], device=logits.device, dtype=logits.dtype) + 0.5
    weight[2::7] = 0
    return weight


@each_dtype
@pytest.mark.parametrize("width", [2, *NARROW_WIDTHS])
def test_narrow_rows(device, loss, dtype, width):
    assert_loss_matches(loss, torch.randn(37, width, device=device, dtype=dtype), reduction="none")


@each_dtype
@each_shape(WIDE_SHAPES)
def test_wide_rows(device, code_path, loss, dtype, shape):
    assert_loss_matches(loss, torch.randn(shape, device=device, dtype=dtype), reduction="none")


@each_shape([(9001, 769), (1201, 50257), (301, 128256)])
def test_more_rows_than_run_at_once(cuda, code_path, loss, shape):
    logits = torch.randn(shape, device=cuda, dtype=torch.bfloat16)
    assert_loss_matches(loss, logits, upstream=logits.new_ones(()))


@pytest.mark.parametrize("rows", [16384, 16385, 100_003])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_every_one_of_many_rows_counts(device, loss, reduction, rows):
    logits = torch.randn(rows, 5, device=device)
    logits[[0, -1]] *= 1000
    target = logits.argmin(1)
    weight = torch.rand(5, device=device) + 0.5
    assert_loss_matches(loss, logits, target, weight=weight, reduction=reduction)


@each_reduction
@pytest.mark.parametrize("weighted", [False, True], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options(device, loss, reduction, weighted, options):
    logits = 3 * torch.randn(37, 111, device=device)
    weight = class_weights(logits) if weighted else None
    assert_loss_matches(loss, logits, weight=weight, reduction=reduction, **options)


@each_dtype
@each_shape([(37, 768), (9, 50257), (2, 600_011)])
def test_all_options_at_each_size(device, code_path, loss, dtype, shape):
    logits = 3 * torch.randn(shape, device=device, dtype=dtype)
    options = {"weight": class_weights(logits), **OPTIONS["everything"]}
    assert_loss_matches(loss, logits, upstream=logits.new_ones(()), **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_float32_weights_beside_16_bit_logits(device, loss, dtype):
    logits = torch.randn(37, 111, device=device)
    assert_loss_matches(loss, logits.to(dtype), weight=class_weights(logits), label_smoothing=0.1)


@each_reduction
@each_shape([(5, 19, 7), (3, 19, 4, 5)])
def test_classes_in_the_second_of_many_dims(device, loss, reduction, shape):
    logits = torch.randn(shape, device=device)
    options = {"weight": class_weights(logits), **OPTIONS["everything"]}
    assert_loss_matches(loss, logits, reduction=reduction, **options)


@each_reduction
def test_one_token_without_a_batch(device, loss, reduction):
    assert_matches(
        functools.partial(loss, reduction=reduction),
        functools.partial(F.cross_entropy, reduction=reduction),
        torch.randn(19, device=device),
        torch.tensor(3, device=device),
    )


@each_reduction
def test_probabilities_as_targets(device, loss, reduction):
    logits, scores = torch.randn(2, 7, 19, device=device)
    options = {"reduction": reduction, "label_smoothing": 0.1}
    assert_matches(
        functools.partial(loss, softcap=2.0, **options),
        lambda x, target: F.cross_entropy(2 * torch.tanh(x / 2), target, **options),
        logits,
        scores.softmax(1),
    )


def test_uint8_targets(device, loss):
    logits = torch.randn(7, 19, device=device)
    target = torch.randint(19, (7,), device=device, dtype=torch.uint8)
    assert_matches(loss, lambda x, target: F.cross_entropy(x, target.long()), logits, target)


@pytest.mark.parametrize("arguments", [(None, False, 3), (None, None, 3, False)], ids=str)
@pytest.mark.filterwarnings("ignore:size_average")
def test_legacy_positional_arguments(device, arguments):
    logits = torch.randn(7, 19, device=device)
    assert_matches(
        lambda x, target: H.cross_entropy(x, target, *arguments),
        lambda x, target: F.cross_entropy(x, target, *arguments),
        logits,
        targets(logits, 3),
    )


@pytest.mark.parametrize("offset", [-1000, 1000])
@pytest.mark.parametrize("width", [111, 50257])
def test_large_logits(device, loss, offset, width):
    assert_loss_matches(loss, torch.randn(9, width, device=device) + offset, reduction="none")


@each_dtype
@pytest.mark.parametrize("width", [1, 111, 50257, 600_011])
def test_all_logits_minus_infinity_but_the_targets(device, code_path, loss, dtype, width):
    target = torch.tensor([0, width // 2, width - 1], device=device)
    logits = torch.full((3, width), -torch.inf, device=device, dtype=dtype)
    logits.scatter_(1, target[:, None], 1.5)
    value, gradient = evaluate(loss, [logits, target], logits.new_ones(()))
    assert value.abs() < 1e-6
    assert gradient.abs().max() < 1e-6


@pytest.mark.parametrize("options", [{}, {"z_loss": 0.05}, {"softcap": 2.0}], ids=str)
def test_padded_vocabulary_masked_with_minus_infinity(device, loss, options):
    logits = torch.randn(9, 128, device=device)
    logits[:, 111:] = -torch.inf
    assert_loss_matches(loss, logits, targets(logits[:, :111]), **options)


@pytest.mark.parametrize("width", [19, 50257])
def test_a_nan_logit_reaches_its_own_loss_only(device, loss, width):
    logits = torch.randn(3, width, device=device, dtype=torch.bfloat16)
    logits[1, width // 2] = torch.nan
    results = evaluate(
        functools.partial(loss, reduction="none"), [logits, targets(logits)], logits.new_ones(3)
    )
    for result in results:
        assert result.reshape(3, -1).isnan().any(1).tolist() == [False, True, False]


@each_reduction
@each_dtype
@pytest.mark.parametrize("tokens", [0, 5])
def test_every_target_ignored(device, loss, reduction, dtype, tokens):
    logits = torch.randn(tokens, 19, device=device, dtype=dtype)
    target = torch.full((tokens,), -100, device=device)
    expected = F.cross_entropy(logits, target, reduction=reduction)
    value, gradient = evaluate(
        functools.partial(loss, reduction=reduction, z_loss=0.05),
        [logits, target],
        torch.ones_like(expected),
    )
    torch.testing.assert_close(value, expected, equal_nan=True)
    assert_same_bits(gradient, torch.zeros_like(logits))


def test_each_token_gets_its_own_upstream_gradient(device, loss):
    logits = torch.randn(37, 111, device=device)
    mask = (torch.arange(37, device=device) % 3).float()
    assert_loss_matches(loss, logits, upstream=mask, reduction="none")


def test_float16_gradients_survive_with_a_loss_scale(device, loss):
    """Unscaled, nearly every gradient is below float16's smallest value."""
    logits = torch.randn(16384, 257, device=device, dtype=torch.float16)
    assert_loss_matches(loss, logits, upstream=logits.new_full((), 32768))


def test_float16_gradients_survive_a_large_vocabulary(device, loss):
    logits = 3 * torch.randn(9, 50257, device=device, dtype=torch.float16)
    assert_loss_matches(loss, logits, upstream=logits.new_full((), 32768))


def test_float16_with_large_class_weights(device, loss):
    logits = torch.randn(37, 111, device=device, dtype=torch.float16)
    assert_loss_matches(loss, logits, weight=100 * class_weights(logits), z_loss=0.5)


def test_logits_used_again_after_the_loss(device):
    logits = torch.randn(37, 111, device=device)
    assert_matches(
        lambda x, target: H.cross_entropy(x, target) + x.square().mean(),
        lambda x, target: F.cross_entropy(x, target) + x.square().mean(),
        logits,
        targets(logits),
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, t: {"target": t[:4]}, r"(?s)(?=.*target)(?=.*4)(?=.*5)"),
        (lambda x, t: {"target": t.float()}, "target|Long"),
        (lambda x, t: {"input": x.long()}, "Long|int64"),
        (lambda x, t: {"weight": x[0, :18].detach()}, r"weight(?s:.*)18"),
        (lambda x, t: {"reduction": "median"}, r"(?s)(?=.*reduction)(?=.*median)"),
        (lambda x, t: {"label_smoothing": 1.5}, r"label_smoothing(?s:.*)1\.5"),
        (lambda x, t: {"softcap": 0.0}, "softcap"),
    ],
    ids=["tokens", "float_target", "integers", "weight", "reduction", "smoothing", "softcap"],
)
def test_bad_arguments(device, loss, change, message):
    logits = torch.randn(5, 19, device=device, requires_grad=True)
    target = targets(logits)
    with pytest.raises(ARGUMENT_ERRORS, match=message):
        loss(**{"input": logits, "target": target, **change(logits, target)})


def test_target_on_another_device(cuda, loss):
    with pytest.raises(ARGUMENT_ERRORS, match=r"target|device"):
        loss(torch.randn(5, 19, device=cuda), torch.zeros(5, dtype=torch.int64))


@pytest.mark.parametrize("target", [19, -1])
def test_target_out_of_range_raises_on_the_cpu(loss, target):
    with pytest.raises(ARGUMENT_ERRORS, match=rf"(?is)target.*{target}"):
        loss(torch.randn(2, 19, requires_grad=True), torch.tensor([0, target]))


@pytest.mark.parametrize(("target", "overwrite_logits"), [(19, False), (-1, True)])
def test_target_out_of_range_trips_a_device_assertion(cuda, target, overwrite_logits):
    # The assertion leaves its process without a usable GPU.
    script = f"""
import torch
from hotops.nn.functional import cross_entropy
logits = torch.randn(2, 19, device="cuda", requires_grad=True)
target = torch.tensor([0, {target}], device="cuda")
cross_entropy(logits, target, overwrite_logits={overwrite_logits})
torch.cuda.synchronize()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode != 0
    assert "device-side assert" in result.stderr
    lines = (result.stdout + result.stderr).splitlines()
    assert any("Assertion" in line and "target" in line for line in lines)


def test_the_aten_route_also_computes_in_float32(device):
    logits = torch.randn(4096, 100, device=device).half()
    target = torch.randint(100, (4096,), device=device)
    weight = torch.rand(100, device=device)
    expected = H.cross_entropy(logits.double(), target, weight.double(), z_loss=1e-4).half()
    _, loss = torch.func.grad_and_value(H.cross_entropy)(logits, target, weight, z_loss=1e-4)
    torch.testing.assert_close(loss, expected)
    probabilities = torch.eye(100, device=device)[target].half()
    total = H.cross_entropy(logits, probabilities, z_loss=1e-4, reduction="sum")
    exact = H.cross_entropy(logits.double(), target, z_loss=1e-4, reduction="sum")
    torch.testing.assert_close(total, exact.half())


@pytest.mark.filterwarnings("ignore:Implicit dimension", "ignore:size_average", "ignore:reduction=")
@pytest.mark.parametrize("legacy", [{"size_average": False}, {"reduction": "elementwise_mean"}])
def test_torchs_old_spellings_compile(legacy):
    def loss(functional, x, target):
        return functional.cross_entropy(functional.softmax(x), target, **legacy)

    x, target = torch.randn(5, 19), torch.randint(19, (5,))
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(H, x, target), loss(torch.nn.functional, x, target))
