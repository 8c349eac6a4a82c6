import functools

import nn_references as references
import pytest
import torch
import torch.nn.functional as F
from nn_cases import head_inputs
from nn_oracle import (
    ARGUMENT_ERRORS,
    DTYPES,
    assert_accurate,
    assert_all_accurate,
    assert_matches,
    assert_same_bits,
    each_dtype,
    each_sampled,
    evaluate,
    leaves,
    random_upstream,
    widened,
)

from hotops.nn import LinearCrossEntropyLoss
from hotops.nn import functional as H

REDUCTIONS = ["mean", "sum", "none"]
each_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)

OPTIONS = {
    "plain": {},
    "smoothing": {"label_smoothing": 0.1},
    "z_loss": {"z_loss": 0.05},
    "softcap": {"softcap": 2.0},
    "ignored_class": {"ignore_index": 3},
    "everything": {"label_smoothing": 0.1, "z_loss": 0.05, "softcap": 2.0, "ignore_index": 3},
}
# Three chunks or more, the last of them short.
MANY_TOKENS = {"cpu": 3301, "cuda": 13001}


def ours(x, linear_weight, target, linear_bias=None, **options):
    return H.linear_cross_entropy(x, linear_weight, target, linear_bias=linear_bias, **options)


def class_weights(classes, device):
    weight = torch.rand(classes, device=device) + 0.5
    weight[2::7] = 0
    return weight


def assert_loss_matches(inputs, upstream=None, loss=ours, **options):
    reference = functools.partial(references.linear_cross_entropy, **options)
    if upstream is None:
        upstream = random_upstream(reference, inputs)
    exact = evaluate(reference, widened(inputs), upstream)
    torchs = evaluate(reference, inputs, upstream)
    actual = evaluate(functools.partial(loss, **options), inputs, upstream)
    assert_all_accurate(actual[1:], torchs[1:], exact[1:])
    if actual[0].dim() or actual[0].dtype == inputs[0].dtype:
        assert_accurate(actual[0], torchs[0], exact[0])
        return
    # In a scalar loss, torch's rounding errors may cancel by luck, so allow their expected size.
    noise = torch.finfo(inputs[0].dtype).eps * exact[0] / inputs[2].numel() ** 0.5
    assert actual[0].dtype == torchs[0].dtype
    assert (actual[0] - exact[0]).abs() < 2 * (torchs[0] - exact[0]).abs() + noise


@each_reduction
@pytest.mark.parametrize("weighted", [False, True], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options(device, reduction, weighted, options):
    inputs = head_inputs((37, 24), 111, device, ignore_index=options.get("ignore_index", -100))
    weight = class_weights(111, device) if weighted else None
    assert_loss_matches(inputs, weight=weight, reduction=reduction, **options)


@each_reduction
@each_dtype
@each_sampled(
    4,
    sizes=[(19, 111), (32, 128)],
    extras=[False, True],
    biased=[False, True],
    float32_parameters=[False, True],
)
def test_several_chunks(device, reduction, dtype, sizes, extras, biased, float32_parameters):
    (features, classes), tokens = sizes, MANY_TOKENS[device]
    options = {"weight": class_weights(classes, device), **OPTIONS["everything"]} if extras else {}
    inputs = head_inputs((tokens, features), classes, device, dtype, 3 if extras else -100)
    if float32_parameters:
        inputs[1], inputs[3] = inputs[1].float(), inputs[3].float()
    # float16 needs a loss scale, and a scale far from 1 also exposes a wrong rescaling.
    upstream = torch.tensor({"mean": 3000.0, "sum": 0.3}.get(reduction, 0.0), device=device)
    assert_loss_matches(
        inputs[: 3 + biased],
        None if reduction == "none" else upstream,
        reduction=reduction,
        out_dtype=torch.float32,
        **options,
    )


@each_sampled(12, classes=[2, 7, 64, 65, 769, 4099], dtype=DTYPES, reduction=["sum", "none"])
def test_any_number_of_classes(device, classes, dtype, reduction):
    inputs = head_inputs((37, 19), classes, device, dtype)
    assert_loss_matches(inputs[:3], reduction=reduction, label_smoothing=0.1)


@pytest.mark.parametrize(
    ("tokens", "classes", "dtype", "reduction", "options"),
    [
        (8301, 50257, torch.bfloat16, "mean", "plain"),
        (517, 50257, torch.bfloat16, "none", "everything"),
        (517, 50257, torch.float16, "sum", "smoothing"),
        (517, 50257, torch.float32, "mean", "everything"),
        (301, 128256, torch.bfloat16, "mean", "softcap"),
    ],
    ids=str,
)
def test_real_vocabularies(cuda, tokens, classes, dtype, reduction, options):
    options = OPTIONS[options]
    inputs = head_inputs((tokens, 64), classes, cuda, dtype, options.get("ignore_index", -100))
    upstream = None if reduction == "none" else torch.tensor(3.0, device=cuda)
    assert_loss_matches(inputs, upstream, reduction=reduction, **options)
    assert_loss_matches(inputs[:3], upstream, reduction=reduction, **options)


@pytest.mark.parametrize("tokens", [256, 16384])
@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_new_models_head(cuda, tokens, weight_dtype):
    """Each target's gradient is nearly a power of two, so torch rounds it with no error."""
    x = torch.randn(tokens, 128, device=cuda, dtype=torch.bfloat16)
    weight = (0.02 * torch.randn(32_000, 128, device=cuda)).to(weight_dtype)
    inputs = [x, weight, torch.randint(len(weight), (tokens,), device=cuda)]
    assert_loss_matches(inputs, x.new_ones(()))


@each_dtype
@pytest.mark.parametrize("ignored", [slice(5, 9), slice(None)], ids=["some", "all"])
def test_an_ignored_tokens_nan_stays_out_of_the_inputs_gradient(cuda, dtype, ignored):
    x, weight, target, _ = head_inputs((37, 24), 111, cuda, dtype)
    x[5], x[6, 0], target[ignored] = torch.nan, torch.inf, -100
    ours(x.requires_grad_(), weight, target).backward()
    assert x.grad.isfinite().all() and not x.grad[ignored].any()


def test_padding_the_vocabulary_adds_no_classes(device):
    """The logits are near -20, so a padding column of zeros would get most of the probability."""
    x, weight, target, bias = head_inputs((37, 24), 111, device)
    assert_loss_matches([x, weight, target, bias - 20], label_smoothing=0.1, z_loss=0.05)


@each_reduction
@pytest.mark.parametrize("shape", [(24,), (1, 24), (3, 7, 24), (2, 3, 5, 24)], ids=str)
def test_any_leading_dims(device, reduction, shape):
    assert_loss_matches(head_inputs(shape, 111, device), reduction=reduction)


@each_reduction
def test_shifted_tokens_and_a_transposed_weight(device, reduction):
    x, weight, target, _ = head_inputs((3, 19, 24), 111, device, torch.bfloat16)
    assert_loss_matches(
        [x[:, :-1], weight.t().contiguous().t(), target[:, 1:]], reduction=reduction
    )


@each_reduction
def test_weight_tied_to_the_embedding(device, reduction):
    _, weight, target, _ = head_inputs((37, 24), 111, device)
    ids = torch.randint(111, (37,), device=device)

    def call(function):
        return lambda weight: function(
            F.embedding(ids, weight), weight, target, reduction=reduction
        )

    assert_matches(call(ours), call(references.linear_cross_entropy), weight)


@each_reduction
@pytest.mark.parametrize("trained", [0, 1, 3], ids=["input", "weight", "bias"])
def test_all_but_one_input_frozen(device, reduction, trained):
    inputs = head_inputs((MANY_TOKENS[device], 24), 111, device)

    def call(function):
        def of_leaf(leaf):
            others = widened(inputs) if leaf.dtype == torch.float64 else inputs
            return function(*others[:trained], leaf, *others[trained + 1 :], reduction=reduction)

        return of_leaf

    assert_matches(call(ours), call(references.linear_cross_entropy), inputs[trained])


@each_reduction
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("float32_input", [False, True])
def test_autocast_with_float32_parameters(device, code_path, reduction, dtype, float32_input):
    def under_autocast(x, *rest, out_dtype, **options):
        with torch.autocast(device, dtype):
            return ours(x.float() if float32_input else x, *rest, **options)

    x, *rest = head_inputs((301, 24), 111, device)
    assert_loss_matches(
        [x.to(dtype), *rest],
        None if reduction == "none" else torch.tensor(64.0, device=device),
        under_autocast,
        reduction=reduction,
        out_dtype=torch.float32,
    )


def test_float16_gradients_survive_with_a_loss_scale(device):
    """Unscaled, nearly every logit's gradient is below float16's smallest value."""
    inputs = head_inputs((16384, 16), 769, device, torch.float16)
    assert_loss_matches(inputs, inputs[0].new_full((), 32768))


@each_reduction
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_several_chunks_without_autograd(device, reduction, mode):
    inputs = leaves(head_inputs((MANY_TOKENS[device], 24), 111, device))
    reference = functools.partial(references.linear_cross_entropy, reduction=reduction)
    with mode():
        loss = ours(*inputs, reduction=reduction)
        assert_accurate(loss, reference(*inputs), reference(*widened(inputs)))


@each_reduction
@each_dtype
def test_a_second_backward_takes_its_own_scale(device, reduction, dtype):
    inputs = leaves(head_inputs((37, 24), 111, device, dtype))
    loss = ours(*inputs, reduction=reduction)
    trained = [x for x in inputs if x.requires_grad]
    first = torch.autograd.grad(loss, trained, torch.full_like(loss, 64), retain_graph=True)
    second = torch.autograd.grad(loss, trained, torch.full_like(loss, 3))
    for gradients, scale in [(first, 64), (second, 3)]:
        fresh = evaluate(
            functools.partial(ours, reduction=reduction), inputs, torch.full_like(loss, scale)
        )
        assert_same_bits(list(gradients), fresh[1:])


@each_reduction
@each_dtype
def test_the_backward_pass_keeps_the_parameters_of_the_forward_pass(device, reduction, dtype):
    inputs = x, weight, _, bias = leaves(head_inputs((37, 24), 111, device, dtype))
    loss = ours(*inputs, reduction=reduction).sum()
    expected = torch.autograd.grad(loss, [x, weight, bias], retain_graph=True)
    weight.data, bias.data = 2 * weight.data, 2 * bias.data
    assert_same_bits(list(torch.autograd.grad(loss, [x, weight, bias])), list(expected))


def test_each_token_gets_its_own_upstream_gradient(device):
    mask = (torch.arange(MANY_TOKENS[device], device=device) % 3).float()
    assert_loss_matches(head_inputs((len(mask), 24), 111, device), mask, reduction="none")


def test_whole_chunks_ignored(device):
    inputs = head_inputs((MANY_TOKENS[device], 24), 111, device)
    inputs[2][:-99] = -100
    assert_loss_matches(inputs)


@each_reduction
@each_dtype
@pytest.mark.parametrize("tokens", [0, 5])
def test_every_target_ignored(device, reduction, dtype, tokens):
    x, weight, target, bias = head_inputs((tokens, 24), 111, device, dtype)
    expected = F.cross_entropy(F.linear(x, weight), target.fill_(-100), reduction=reduction)
    value, *gradients = evaluate(
        functools.partial(ours, reduction=reduction, z_loss=0.05),
        [x, weight, target, bias],
        torch.ones_like(expected),
    )
    torch.testing.assert_close(value, expected, equal_nan=True)
    assert_same_bits(gradients, [torch.zeros_like(leaf) for leaf in (x, weight, bias)])


@each_dtype
def test_all_logits_minus_infinity_but_the_targets(device, dtype):
    x, weight, target, bias = head_inputs((37, 24), 111, device, dtype)
    bias.fill_(-torch.inf)[5] = 0
    for result in evaluate(ours, [x, weight, target.fill_(5), bias], x.new_ones(())):
        assert result.abs().max() < 1e-6


def test_a_nan_reaches_its_own_loss_only(device):
    inputs = head_inputs((4, 24), 111, device, torch.bfloat16)
    inputs[0][1, 7] = torch.nan
    assert ours(*inputs, reduction="none").isnan().tolist() == [False, True, False, False]


@each_reduction
def test_probabilities_as_targets(device, reduction):
    x, weight, _, bias = head_inputs((37, 24), 111, device)
    options = {"reduction": reduction, "label_smoothing": 0.1}
    assert_matches(
        functools.partial(ours, **options),
        lambda x, w, target, b: F.cross_entropy(F.linear(x, w, b), target, **options),
        *(x, weight, torch.randn(37, 111, device=device).softmax(1), bias),
    )


def test_int32_targets(device):
    x, weight, target, _ = head_inputs((37, 24), 111, device)
    assert_same_bits(ours(x, weight, target.int()), ours(x, weight, target))


@each_reduction
def test_peak_memory_is_well_under_the_logits(cuda, reduction):
    tokens, classes = 32768, 50257
    inputs = leaves(head_inputs((tokens, 64), classes, cuda, torch.bfloat16))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ours(*inputs, reduction=reduction).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 2 * tokens * classes / 4


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("out_features", [(), (2, 3)], ids=str)
def test_module_passes_its_options_on(device, bias, out_features):
    options = {"weight": class_weights(19, "cpu"), "reduction": "none", **OPTIONS["everything"]}
    module = LinearCrossEntropyLoss(24, 19, out_features=out_features, bias=bias, **options)
    module.to(device)
    options["weight"] = options["weight"].to(device)
    assert list(module.state_dict()) == ["weight", "linear.weight", "linear.bias"][: 2 + bias]
    x = torch.randn(7, 24, device=device)
    target = torch.randint(19, (7, *out_features), device=device)
    logits = module.linear(x).view(7, 19, *out_features)
    losses = [module(x, target), references.cross_entropy(logits, target, **options)]
    torch.testing.assert_close(
        *([loss, *torch.autograd.grad(loss.sum(), list(module.parameters()))] for loss in losses)
    )


@pytest.mark.parametrize("out_dtype", [None, torch.float64], ids=str)
def test_several_targets_a_token(device, out_dtype):
    options = {"weight": class_weights(19, device), "reduction": "none", **OPTIONS["everything"]}
    inputs = [
        torch.randn(shape, device=device, requires_grad=True)
        for shape in [(7, 4), (19, 2, 3, 4), (19, 2, 3)]
    ]
    x, head, bias = inputs
    target = torch.randint(19, (7, 2, 3), device=device)
    loss = H.linear_cross_entropy(x, head, target, linear_bias=bias, out_dtype=out_dtype, **options)
    logits = torch.einsum("tf,cabf->tcab", x.double(), head.double()) + bias
    exact = references.cross_entropy(
        logits, target, **{**options, "weight": options["weight"].double()}
    )
    assert loss.dtype == (out_dtype or torch.float32)
    torch.testing.assert_close(
        *([each.float(), *torch.autograd.grad(each.sum(), inputs)] for each in (loss, exact))
    )


@pytest.mark.parametrize(
    "change, message",
    [
        ({"input": torch.ones(4)}, r"input of shape \[tokens, 4\]"),
        ({"input": torch.ones(7, 5)}, r"input of shape \[tokens, 4\]"),
        ({"linear_bias": torch.ones(2, 19)}, r"linear_bias of shape \[19, 2\]"),
        ({"out_dtype": torch.int64}, "floating-point out_dtype"),
    ],
)
def test_several_targets_a_token_are_checked(change, message):
    arguments = {"input": torch.ones(7, 4), "target": torch.zeros(7, 2, dtype=torch.int64)}
    with pytest.raises(ValueError, match=message):
        H.linear_cross_entropy(linear_weight=torch.ones(19, 2, 4), **{**arguments, **change})


def test_module_defaults_to_a_mean_without_a_bias(device):
    module = LinearCrossEntropyLoss(24, 111, device=device)
    x, _, target, _ = head_inputs((37, 24), 111, device)
    assert list(module.state_dict()) == ["linear.weight"]
    torch.testing.assert_close(module(x, target), F.cross_entropy(module.linear(x), target))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, w, t: {"target": t[:4]}, r"(?s)(?=.*target)(?=.*4)(?=.*5)"),
        (lambda x, w, t: {"target": t.float()}, "target"),
        (lambda x, w, t: {"x": x.long(), "linear_weight": w.long()}, "Long|int64"),
        (lambda x, w, t: {"x": x[0, 0]}, "input"),
        (lambda x, w, t: {"linear_weight": w[:, :23]}, r"linear_weight(?s:.*)23"),
        (lambda x, w, t: {"linear_weight": w[0]}, "linear_weight"),
        (lambda x, w, t: {"linear_bias": w[:18, 0]}, r"linear_bias(?s:.*)18"),
        (lambda x, w, t: {"weight": w[:18, 0].detach()}, r"weight(?s:.*)18"),
        (lambda x, w, t: {"reduction": "median"}, r"(?s)(?=.*reduction)(?=.*median)"),
        (lambda x, w, t: {"label_smoothing": 1.5}, r"label_smoothing(?s:.*)1\.5"),
        (lambda x, w, t: {"softcap": 0.0}, "softcap"),
        (lambda x, w, t: {"out_dtype": torch.int32}, "out_dtype"),
    ],
    ids=[
        *("tokens", "float_target", "integers", "scalar", "features", "rank", "bias"),
        *("weight", "reduction", "smoothing", "softcap", "out_dtype"),
    ],
)
def test_bad_arguments(device, change, message):
    x, weight, target, _ = leaves(head_inputs((5, 24), 19, device))
    with pytest.raises(ARGUMENT_ERRORS, match=message):
        ours(**{"x": x, "linear_weight": weight, "target": target, **change(x, weight, target)})


@pytest.mark.parametrize("moved", [1, 2, 3], ids=["weight", "target", "bias"])
def test_an_input_on_another_device(cuda, moved):
    inputs = head_inputs((5, 24), 19, cuda)
    inputs[moved] = inputs[moved].cpu()
    with pytest.raises(ARGUMENT_ERRORS, match=r"cpu|device"):
        ours(*inputs)


@pytest.mark.parametrize("target", [19, -1])
def test_target_out_of_range_raises_on_the_cpu(target):
    x, weight, _, _ = head_inputs((2, 24), 19, "cpu")
    with pytest.raises(ARGUMENT_ERRORS, match=rf"(?is)target.*{target}"):
        ours(x, weight, torch.tensor([0, target]))


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("change", ["adapter", "hook"])
@pytest.mark.parametrize("tokens", [(), (5,), (2, 5)])
@pytest.mark.parametrize("soft", [False, True])
def test_module_calls_a_layer_that_does_more_than_its_matmul(device, change, tokens, soft):
    module = LinearCrossEntropyLoss(8, 7, reduction="none", device=device)
    if change == "adapter":
        module.linear = Doubled(8, 7, bias=False, device=device)
    else:
        module.linear.register_forward_hook(lambda layer, inputs, output: 2 * output)
    x = torch.randn(*tokens, 8, device=device)
    labels = torch.randint(7, tokens, device=device)
    probabilities = torch.rand(*tokens, 7, device=device) if soft else F.one_hot(labels, 7)
    logits = 2 * F.linear(x, module.linear.weight)
    expected = -(probabilities * logits.log_softmax(-1)).sum(-1)
    torch.testing.assert_close(module(x, probabilities if soft else labels), expected)
