import nn_references as references
import pytest
import torch
from nn_cases import linear_layer
from nn_oracle import (
    ARGUMENT_ERRORS,
    DTYPES,
    assert_reduced_matches,
    assert_same_bits,
    each_sampled,
    evaluate,
)
from nn_probes import assert_replays, largest_tensor, matmul_count

from hotops.nn import functional as H

BETAS = [0.0, 0.1, 0.5, 1.0]
REDUCTIONS = ["mean", "sum", "none"]
OPTIONS = {
    "plain": {},
    "entropy": {"return_entropy": True, "temperature": 0.7},
    "capped": {"temperature": 2.0, "softcap": 3.0, "logit_scale": 1.7, "teacher_logit_scale": 0.5},
    "capped_teacher": {"teacher_softcap": 2.0, "teacher_logit_scale": 3.0},
}
# Three chunks or more, the last of them short.
MANY_TOKENS = {"cpu": 2301, "cuda": 13001}

each_beta = pytest.mark.parametrize("beta", BETAS)
each_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)


def random_head(tokens, features, classes, device, dtype=torch.float32):
    """The input, the weight and the bias."""
    x = torch.randn(*tokens, features, device=device, dtype=dtype)
    return [x, *linear_layer(x, classes)]


def random_heads(tokens, classes, device, dtype=torch.float32):
    return [random_head(tokens, features, classes, device, dtype) for features in (8, 13)]


def divergence(student, teacher, function=H.linear_kl_div, **options):
    biases = {"linear_bias": student[2], "teacher_bias": teacher[2]}
    return function(*student[:2], *teacher[:2], **biases, **options)


def assert_divergence_matches(student, teacher, frozen=False, loss_scale=3.0, **options):
    learned = 1 if frozen else 3

    def bound(function):
        return lambda *s: divergence([*s, *student[learned:]], teacher, function, **options)

    functions = bound(H.linear_kl_div), bound(references.linear_kl_div)
    assert_reduced_matches(*functions, *student[:learned], loss_scale=loss_scale)


@each_sampled(
    36,
    tokens=[(37,), (3, 19)],
    classes=[7, 19, 128, 989, 4097],
    dtype=DTYPES,
    beta=BETAS,
    reduction=REDUCTIONS,
    options=OPTIONS,
    mask=[None, torch.bool, torch.int64],
    frozen=[False, True],
)
def test_matches(device, tokens, classes, dtype, beta, reduction, options, mask, frozen):
    mask = mask and torch.randint(3, tokens, device=device).to(mask)
    heads = random_heads(tokens, classes, device, dtype)
    settings = {"beta": beta, "reduction": reduction, "mask": mask, **OPTIONS[options]}
    assert_divergence_matches(*heads, frozen, **settings)


@each_sampled(
    6,
    classes=[50257, 128256, 262147],
    dtype=DTYPES,
    beta=BETAS,
    reduction=["sum", "none"],
    options=OPTIONS,
)
def test_large_vocabularies(device, code_path, classes, dtype, beta, reduction, options):
    if (device, code_path) == ("cpu", "portable"):
        pytest.skip("the CPU has one path")
    heads = random_heads((9,), classes, device, dtype)
    assert_divergence_matches(*heads, beta=beta, reduction=reduction, **OPTIONS[options])


@each_reduction
def test_several_chunks(device, reduction):
    tokens = (MANY_TOKENS[device],)
    mask = torch.rand(tokens, device=device) < 0.7
    heads = random_heads(tokens, 111, device, torch.bfloat16)
    assert_divergence_matches(*heads, reduction=reduction, mask=mask)


def test_float16_gradients_keep_their_precision_under_a_loss_scale(device):
    heads = random_heads((37,), 50257, device, torch.float16)
    assert_divergence_matches(*heads, loss_scale=2**15)


def test_the_teacher_runs_in_the_students_dtype(device):
    student, teacher = random_heads((37,), 111, device)
    with torch.autocast(device, torch.bfloat16):
        loss = divergence(student, teacher)
    student[0] = student[0].bfloat16()
    assert_same_bits(loss, divergence(student, teacher))
    assert_divergence_matches(student, teacher)


@each_beta
def test_a_student_that_equals_its_teacher_has_nothing_to_learn(device, beta):
    head = random_head((37,), 8, 989, device)
    results = evaluate(
        lambda *s: divergence(s, head, beta=beta), head, torch.ones((), device=device)
    )
    assert all(result.abs().max() < 1e-6 for result in results)


@each_beta
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_classes_with_a_bias_of_minus_infinity_are_left_out(device, beta, dtype):
    student, teacher = random_heads((37,), 19, device, dtype)
    student[2][12:] = teacher[2][12:] = -torch.inf

    def results(student, teacher):
        upstream = torch.ones((), device=device)
        return evaluate(lambda *s: divergence(s, teacher, beta=beta), student, upstream)

    actual = results(student, teacher)
    expected = results(*([x, w[:12], b[:12]] for x, w, b in (student, teacher)))
    torch.testing.assert_close([*actual[:2], actual[2][:12], actual[3][:12]], expected)
    assert not any(gradient[12:].any() for gradient in actual[2:])


@pytest.mark.parametrize("beta", [0.0, 0.5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_teacher_may_rule_classes_out(device, beta, dtype):
    student, teacher = random_heads((37,), 19, device, dtype)

    def results(bias):
        teacher[2][12:] = bias
        upstream = torch.ones((), device=device)
        return evaluate(lambda *s: divergence(s, teacher, beta=beta), student, upstream)

    torch.testing.assert_close(results(-torch.inf), results(-60.0))


@each_reduction
@pytest.mark.parametrize("tokens", [0, 5])
def test_no_counted_token_gives_zeros(device, reduction, tokens):
    student, teacher = random_heads((tokens,), 19, device)
    teacher[0].fill_(torch.nan)
    mask = torch.zeros(tokens, dtype=torch.bool, device=device)
    upstream = torch.ones((tokens,) if reduction == "none" else (), device=device)
    results = evaluate(
        lambda *s: divergence(s, teacher, mask=mask, reduction=reduction), student, upstream
    )
    assert not any(result.any() for result in results)


def test_a_masked_tokens_nan_stays_out_of_the_inputs_gradient(device):
    (x, *head), teacher = random_heads((3,), 19, device)
    x[1] = torch.nan
    mask = torch.tensor([1, 0, 1], device=device)
    divergence([x.requires_grad_(), *head], teacher, mask=mask).backward()
    assert x.grad.isfinite().all()
    assert not x.grad[1].any()


@each_beta
@pytest.mark.parametrize("model", [0, 1], ids=["student", "teacher"])
def test_a_nan_reaches_its_tokens_loss(device, beta, model):
    heads = random_heads((3,), 19, device)
    heads[model][0][1, 0] = torch.nan
    assert divergence(*heads, beta=beta, reduction="none").isnan().tolist() == [False, True, False]


@each_reduction
def test_the_teacher_gets_no_gradient_and_may_run_in_inference_mode(device, reduction):
    student, teacher = random_heads((5,), 19, device)
    with torch.inference_mode():
        inferred = [tensor.clone() for tensor in teacher]
    x = student[0].requires_grad_()
    teacher = [tensor.requires_grad_() for tensor in teacher]
    losses = [divergence(student, t, reduction=reduction).sum() for t in (teacher, inferred)]
    gradient, *unused = torch.autograd.grad(losses[0], [x, *teacher], allow_unused=True)
    assert unused == [None] * 3
    assert_same_bits(torch.autograd.grad(losses[1], x)[0], gradient)


@each_reduction
def test_double_backward(device, reduction):
    student, teacher = random_heads((5,), 19, device)

    def results(function):
        def gradient(*student):
            loss = divergence(student, teacher, function, reduction=reduction).sin().sum()
            return torch.autograd.grad(loss, student[0], create_graph=True)[0]

        return evaluate(gradient, student, student[0])

    torch.testing.assert_close(results(H.linear_kl_div), results(references.linear_kl_div))


@pytest.mark.parametrize(
    ("reduction", "frozen", "matmuls"),
    [("mean", False, 4), ("mean", True, 3), ("none", False, 6), ("none", True, 3)],
)
def test_matmuls_and_memory(device, reduction, frozen, matmuls):
    tokens = MANY_TOKENS[device]
    student, teacher = (random_head((tokens,), 8, 128, device)[:2] for _ in range(2))
    student[0].requires_grad_()
    student[1].requires_grad_(not frozen)

    def forward():
        return H.linear_kl_div(*student, *teacher, reduction=reduction, return_entropy=True)[0]

    size = tokens * student[1].numel()
    assert matmul_count(lambda: forward().sum().backward(), size) == matmuls
    assert matmul_count(torch.no_grad()(forward), size) == 2
    assert largest_tensor(lambda: forward().sum().backward()) < tokens * 128 / 2


def test_a_mean_replays_in_a_cuda_graph(cuda):
    (x, *head), teacher = random_heads((61,), 50257, cuda, torch.bfloat16)
    mask = torch.rand(61, device=cuda) < 0.7
    upstream = torch.ones((), device=cuda)
    assert_replays(lambda x: divergence([x, *head], teacher, mask=mask), x, upstream)


def test_a_mean_compiles_once(device):
    torch.compiler.reset()
    compiled = torch.compile(divergence, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in [((3, 7), "default"), ((2, 19), "fail_on_recompile")]:
        student, teacher = random_heads(tokens, 111, device)
        student = [tensor.requires_grad_() for tensor in student]
        mask = torch.randint(2, tokens, device=device)
        with torch.compiler.set_stance(stance):
            losses = [loss(student, teacher, mask=mask) / 3 for loss in (compiled, divergence)]
        torch.testing.assert_close(*([y, *torch.autograd.grad(y, student)] for y in losses))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"teacher_input": torch.ones(4, 13)}, r"teacher_input.*\[5\].*\[4, 13\]"),
        ({"teacher_weight": torch.ones(19, 8)}, r"teacher_weight.*\[19, 8\]"),
        ({"teacher_weight": torch.ones(18, 13)}, "teacher_weight.*19 classes.*18"),
        ({"teacher_bias": torch.ones(18)}, "teacher_bias.*18"),
        ({"mask": torch.ones(5)}, "boolean or integer mask"),
        ({"mask": torch.ones(4, dtype=torch.bool)}, r"mask of shape \[5\]"),
        ({"beta": 1.5}, "beta.*1.5"),
        ({"reduction": "batchmean"}, "reduction.*batchmean"),
        ({"teacher_softcap": -1.0}, "teacher_softcap"),
        ({"teacher_logit_scale": 0.0}, "teacher_logit_scale"),
    ],
)
def test_bad_arguments(change, message):
    student, (x, weight, _) = random_heads((5,), 19, "cpu")
    with pytest.raises(ARGUMENT_ERRORS, match=message):
        H.linear_kl_div(*student[:2], **{"teacher_input": x, "teacher_weight": weight, **change})
