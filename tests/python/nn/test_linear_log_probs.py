import functools

import nn_references as references
import pytest
import torch
from nn_cases import head_inputs, token_targets
from nn_oracle import (
    ARGUMENT_ERRORS,
    DTYPES,
    assert_matches,
    assert_reduced_matches,
    assert_same_bits,
    each_dtype,
    each_sampled,
    evaluate,
    leaves,
)
from nn_probes import assert_replays, largest_tensor, matmul_count

from hotops.nn import functional as H

OPTIONS = {
    "plain": {},
    "entropy": {"return_entropy": True, "temperature": 0.7},
    "everything": {
        **{"return_entropy": True, "temperature": 1.5, "softcap": 2.0},
        **{"logit_scale": 1.7, "ignore_index": 3},
    },
}
# Three chunks or more, the last of them short.
MANY_TOKENS = {"cpu": 2301, "cuda": 13001}


def ours(x, weight, target, linear_bias=None, **options):
    return H.linear_log_probs(x, weight, target, linear_bias=linear_bias, **options)


def bind(function, inputs, frozen, **options):
    """A function of all the inputs or, if the head is frozen, of the first."""
    return lambda *tensors: function(*tensors, *(inputs[1:] if frozen else []), **options)


def assert_log_probs_match(inputs, frozen=False, **options):
    bound = [bind(f, inputs, frozen, **options) for f in (ours, references.linear_log_probs)]
    assert_matches(*bound, *inputs[: 1 if frozen else 4])


@each_sampled(
    24,
    shape=[(), (1,), (37,), (3, 19)],
    classes=[2, 7, 19, 128, 989, 4097],
    dtype=DTYPES,
    options=OPTIONS,
    frozen=[False, True],
)
def test_matches(device, shape, classes, dtype, options, frozen):
    options = OPTIONS[options]
    inputs = head_inputs((*shape, 24), classes, device, dtype, options.get("ignore_index", -100))
    assert_log_probs_match(inputs, frozen, **options)


@each_sampled(
    9, classes=[50257, 128256, 262147], dtype=DTYPES, options=OPTIONS, frozen=[False, True]
)
def test_large_vocabularies(device, code_path, classes, dtype, options, frozen):
    if (device, code_path) == ("cpu", "portable"):
        pytest.skip("the CPU has one path")
    options = OPTIONS[options]
    inputs = head_inputs((9, 8), classes, device, dtype, options.get("ignore_index", -100))
    # Rounding larger logits to bfloat16 makes torch's own worst error exceed the oracle's limit.
    inputs[1] /= 2
    inputs[3] /= 2
    assert_log_probs_match(inputs, frozen, **options)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_several_chunks(device, frozen, dtype):
    inputs = head_inputs((MANY_TOKENS[device], 24), 111, device, dtype)
    assert_log_probs_match(inputs, frozen, return_entropy=not frozen)


@each_dtype
@pytest.mark.parametrize("classes", [136, 4097])
def test_kept_logits_of_aligned_and_unaligned_rows(cuda, dtype, classes):
    assert_log_probs_match(head_inputs((601, 300), classes, cuda, dtype))


def test_kept_logits_that_end_inside_a_later_chunk(device):
    features = {"cpu": 1100, "cuda": 4400}[device]
    assert_log_probs_match(head_inputs((MANY_TOKENS[device], features), 19, device))


@each_sampled(
    8, reduction=["sum", "mean"], dtype=DTYPES, options=OPTIONS, frozen=[False, True, False, False]
)
def test_a_reduction_is_that_of_the_tokens_results(device, reduction, dtype, options, frozen):
    options = OPTIONS[options]
    inputs = head_inputs(
        (MANY_TOKENS[device], 8), 19, device, dtype, options.get("ignore_index", -100)
    )
    bound = [
        bind(f, inputs, frozen, reduction=reduction, **options)
        for f in (ours, references.linear_log_probs)
    ]
    assert_reduced_matches(
        *bound, *inputs[: 1 if frozen else 4], loss_scale=8 if reduction == "sum" else 2**12
    )


@pytest.mark.parametrize("tokens", [0, 5])
def test_a_mean_over_no_tokens_is_zero(device, tokens):
    inputs = head_inputs((tokens, 8), 19, device)
    inputs[2].fill_(-100)
    results = evaluate(
        functools.partial(ours, reduction="mean"), inputs, torch.ones((), device=device)
    )
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("learned", [1, 3], ids=["weight", "bias"])
def test_only_one_parameter_learns(device, learned):
    inputs = head_inputs((37, 24), 19, device)

    def bound(function):
        return lambda tensor: function(*inputs[:learned], tensor, *inputs[learned + 1 :])

    assert_matches(bound(ours), bound(references.linear_log_probs), inputs[learned])


@pytest.mark.parametrize("used", [0, 1], ids=["log_probs", "entropy"])
@pytest.mark.parametrize("frozen", [False, True])
def test_only_one_result_is_used(device, used, frozen):
    inputs = head_inputs((37, 24), 19, device)
    learned = 1 if frozen else 4

    def bound(function):
        return lambda *tensors: function(*tensors, *inputs[learned:], return_entropy=True)[used]

    assert_matches(bound(ours), bound(references.linear_log_probs), *inputs[:learned])


@each_dtype
@pytest.mark.parametrize("classes", [5, 50257])
def test_statistics(device, dtype, classes):
    # Small integers give exact logits, and many ties.
    x, weight = (torch.randint(-1, 2, (n, 4), device=device).to(dtype) for n in (38, classes))
    options = {"temperature": 2.0, "softcap": 8.0}
    z = references.head_logits(x.double(), weight, **options)
    last_argmax = classes - 1 - z.flip(1).argmax(1)
    target = torch.where(torch.arange(38, device=device) % 2 == 0, z.argmax(1), last_argmax)
    target[4::5] = -100
    _, statistics = ours(
        x.requires_grad_(), weight, target, reduction="sum", return_statistics=True, **options
    )
    assert_same_bits(statistics.log_probs, ours(x, weight, target, **options))
    assert_same_bits(statistics.is_top1, z.argmax(1) == target)
    expected = z.mean(1), z.softmax(1).square().sum(1).log()
    torch.testing.assert_close(statistics[1:3], [e.float() * (target >= 0) for e in expected])
    assert not any(values.requires_grad for values in statistics)


def test_float32_weights_under_autocast(device):
    x, weight, target, bias = head_inputs((37, 24), 111, device)
    upstream = torch.randn(37, device=device)
    with torch.autocast(device, torch.bfloat16):
        actual = evaluate(ours, [x, weight, target, bias], upstream)
    assert [result.dtype for result in actual] == [torch.float32] * 4
    expected = evaluate(ours, [x.bfloat16(), weight, target, bias], upstream)
    assert_same_bits(actual, [result.float() for result in expected])
    assert_log_probs_match([x.bfloat16(), weight, target, bias])


@pytest.mark.parametrize("frozen", [False, True])
def test_float16_gradients_keep_their_precision_under_a_loss_scale(device, frozen):
    x, weight, target, _ = head_inputs((9, 8), 50257, device, torch.float16)
    head = [] if frozen else [weight]

    def bound(function):
        return lambda x, w=weight: function(x, w, target)

    upstream = torch.full((9,), 1024.0, device=device)
    assert_matches(bound(ours), bound(references.linear_log_probs), x, *head, upstream=upstream)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_classes_with_a_bias_of_minus_infinity_are_left_out(device, dtype):
    x, weight, _, bias = head_inputs((37, 24), 19, device, dtype)
    target = token_targets(x, 12)
    bias[12:] = -torch.inf
    function = functools.partial(ours, return_entropy=True)
    upstream = [*torch.randn(2, 37, device=device)]
    actual = evaluate(function, [x, weight, target, bias], upstream)
    expected = evaluate(function, [x, weight[:12], target, bias[:12]], upstream)
    torch.testing.assert_close(actual[:3], expected[:3])
    torch.testing.assert_close([gradient[:12] for gradient in actual[3:]], expected[3:])
    assert not any(gradient[12:].any() for gradient in actual[3:])


def test_a_nearly_certain_target_keeps_its_gradient(device):
    x, weight = torch.ones(1, 1, device=device), torch.tensor([[0.0], [-30.0]], device=device)
    target = torch.zeros(1, dtype=torch.int64, device=device)
    gradient = evaluate(ours, [x, weight, target], torch.ones(1, device=device))[2]
    expected = torch.tensor([[1.0], [-1.0]], device=device) * torch.e**-30
    torch.testing.assert_close(gradient, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("frozen", [False, True])
def test_nans_reach_only_their_own_token_and_not_if_it_is_ignored(device, frozen):
    x, weight, target, _ = head_inputs((5, 24), 19, device)
    x[3:] = torch.nan
    log_probs = ours(x.requires_grad_(), weight.requires_grad_(not frozen), target)
    log_probs.backward(torch.tensor([1, 1, 1, 1, torch.nan], device=device))
    for result in (log_probs, x.grad.sum(1)):
        assert result.isnan().tolist() == [False, False, False, True, False]
        assert result[4] == 0


def test_one_class_is_certain(device):
    inputs = head_inputs((5, 24), 1, device)
    upstream = [*torch.randn(2, 5, device=device)]
    results = evaluate(functools.partial(ours, return_entropy=True), inputs, upstream)
    assert not any(result.any() for result in results)


def test_matmuls_and_memory(device):
    tokens, classes = MANY_TOKENS[device], 640
    x, weight, target, _ = leaves(head_inputs((tokens, 256), classes, device))

    def step(weight, **options):
        ours(x, weight, target, return_entropy=True, **options)[0].sum().backward()

    size = tokens * weight.numel()
    assert matmul_count(lambda: step(weight), size) == pytest.approx(4 - 256 / tokens)
    assert matmul_count(lambda: step(weight, reduction="sum"), size) == 3
    assert matmul_count(lambda: step(weight.detach()), size) == 2
    assert matmul_count(torch.no_grad()(lambda: ours(x, weight, target)), size) == 1
    assert largest_tensor(lambda: step(weight)) < tokens * classes / 2


def test_a_frozen_head_replays_in_a_cuda_graph(cuda):
    x, *others = head_inputs((61, 24), 50257, cuda, torch.bfloat16)
    assert_replays(lambda x: ours(x, *others), x, torch.randn(61, device=cuda))


def test_inductor_compiles_once(device):
    def loss(x, weight, target):
        log_probs, entropy, statistics = ours(
            x, weight, target, return_entropy=True, return_statistics=True
        )
        return log_probs.exp().sum(), entropy.detach(), statistics.is_top1

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, options={"fx_graph_cache": False})
    for shape, stance in [((3, 7, 24), "default"), ((5, 19, 24), "fail_on_recompile")]:
        x, weight, target, _ = head_inputs(shape, 111, device)
        learned = [x.requires_grad_(), weight.requires_grad_()]
        with torch.compiler.set_stance(stance):
            results = compiled(x, weight, target), loss(x, weight, target)
        torch.testing.assert_close(*([*r, *torch.autograd.grad(r[0], learned)] for r in results))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": torch.zeros(4, dtype=torch.int64)}, r"target of shape \[5\], but got \[4\]"),
        ({"target": torch.zeros(5)}, "target of class indices"),
        ({"target": torch.full((5,), 19)}, "(?i)target 19"),
        ({"target": torch.full((5,), -1)}, "(?i)target -1"),
        ({"weight": torch.ones(19, 23)}, "linear_weight.*23"),
        ({"linear_bias": torch.ones(18)}, "linear_bias.*18"),
        ({"temperature": 0.0}, "temperature above 0"),
        ({"temperature": 1e-300}, "float32's range"),
        ({"logit_scale": -1.0}, "logit_scale above 0"),
        ({"reduction": "max"}, "reduction.*max"),
        ({"softcap": 0.0}, "softcap"),
    ],
)
def test_bad_arguments(change, message):
    x, weight, target, _ = head_inputs((5, 24), 19, "cpu")
    with pytest.raises(ARGUMENT_ERRORS, match=message):
        ours(**{"x": x, "weight": weight, "target": target, **change})
