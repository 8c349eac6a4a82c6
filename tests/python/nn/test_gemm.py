"""Our GEMMs, plain, grouped and with their epilogues. Small integers make every sum exact."""

import functools

import nn_references as references
import pytest
import torch
from nn_cases import expert_inputs, head_inputs, moe
from nn_oracle import assert_matches, assert_same_bits, each_dtype, evaluate, widened

from hotops.nn.functional import linear_cross_entropy

each_16_bit_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
each_layout = pytest.mark.parametrize("layout", ["nt", "nn", "tn"])


@pytest.fixture
def hopper(cuda):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return cuda


def integers(*shape, dtype, transposed=False):
    """The stored rows end before their stride does, and NaNs surround them."""
    rows, columns = reversed(shape) if transposed else shape
    stored = torch.full((rows + 2, columns + 16), torch.nan, dtype=dtype, device="cuda")
    matrix = stored[1:-1, 8:-8].random_(-2, 3)
    return matrix.T if transposed else matrix


def operands(m, k, n, dtype, layout):
    return (
        integers(m, k, dtype=dtype, transposed=layout[0] == "t"),
        integers(k, n, dtype=dtype, transposed=layout[1] == "t"),
    )


@each_16_bit_dtype
@each_layout
def test_sizes_on_both_sides_of_every_tile_edge(hopper, dtype, layout):
    sizes = [(8, 8, 8), (128, 64, 192), (136, 72, 200), (376, 328, 584), (3208, 200, 2312)]
    for m, k, n in [*sizes, (648, 4104, 264), (2048, 8192, 2048), (5000, 4160, 2056)]:
        a, b = operands(m - 3 * (layout != "tn"), k - 3 * (layout == "tn"), n, dtype, layout)
        expected = (a.double() @ b.double()).to(dtype)
        assert torch.equal(torch.ops.hotops._gemm(a, b), expected), (m, k, n)


def test_what_it_cannot_take(hopper):
    a, b = operands(16, 16, 16, torch.bfloat16, "nn")
    for wrong in [(a.float(), b.float()), (a, b.half()), (a[:, 1:], b[1:]), (a.T, b.T), (a[:0], b)]:
        with pytest.raises(RuntimeError, match="_gemm: expected"):
            torch.ops.hotops._gemm(*wrong)


@each_layout
def test_more_than_2_31_elements(hopper, roomy_gpu, layout):
    rows = 2**21 + 136
    m, k = (1032, rows) if layout == "tn" else (rows, 1032)
    a, b = operands(m, k, 1032, torch.bfloat16, layout)
    expected = torch.mm(a, b, out_dtype=torch.float32).bfloat16()
    assert torch.equal(torch.ops.hotops._gemm(a, b), expected)


def skewed_inputs(dtype, gated=True, tokens=700):
    """Experts of many tiles and of none, some skipped pairs, and ragged tiles in every dim."""
    x = torch.randn(tokens, 328, device="cuda", dtype=dtype)
    inputs = [x, *expert_inputs(x, experts=9, intermediate=216, gated=gated)]
    inputs[3] = (10 * torch.rand(inputs[3].shape, device="cuda") ** 3).long()
    inputs[3][inputs[3] == 4] = 5
    return inputs


@each_dtype
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "form",
    [
        {},
        {"activation": "gelu", "interleaved": True},
        {"interleaved": True, "limit": 1e3, "alpha": 1.702, "up_offset": 1.0},
        {"activation": "gelu_tanh", "up_offset": 0.5},
        {"activation": "squared_relu", "gated": False},
    ],
    ids=str,
)
def test_experts_of_many_tiles(cuda, code_path, dtype, transposed, form):
    inputs = skewed_inputs(dtype, form.get("gated", True))
    if transposed:
        inputs[1:3] = [each.mT.contiguous().mT for each in inputs[1:3]]
    assert_matches(*(functools.partial(f, **form) for f in (moe, references.moe)), *inputs)


@pytest.mark.parametrize("shape", [(40, 16_392), (40_000, 24)], ids=str)
def test_long_sums_in_float32(cuda, shape):
    x = torch.randn(shape, device=cuda)
    assert_matches(moe, references.moe, x, *expert_inputs(x, intermediate=16))


@pytest.mark.parametrize("transposed", [False, True])
def test_float32_experts_use_tf32_where_torch_does(cuda, monkeypatch, transposed):
    inputs = skewed_inputs(torch.float32)
    if transposed:
        inputs[1:3] = [each.mT.contiguous().mT for each in inputs[1:3]]
    full = moe(*inputs)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert_matches(moe, references.moe, *inputs)
    assert torch.equal(moe(*inputs), full) != torch.cuda.is_tf32_supported()


@each_dtype
def test_experts_repeat_bit_for_bit(cuda, code_path, dtype):
    inputs = skewed_inputs(dtype, tokens=20_000)
    first = evaluate(moe, inputs, inputs[0])
    for _ in range(5):
        assert_same_bits(evaluate(moe, inputs, inputs[0]), first)


def test_experts_with_more_than_2_31_elements(roomy_gpu, code_path):
    """The last tokens give the same bits in a small batch. Only they have a gradient."""
    x = torch.randn(2**20 + 300, 1024, device="cuda", dtype=torch.bfloat16)
    inputs = [x, *expert_inputs(x, experts=4, choices=2, intermediate=1024)]
    last = [each[-200:] if at in (0, 3, 4) else each for at, each in enumerate(inputs)]
    upstream = torch.zeros_like(x)
    upstream[-200:].normal_()
    whole, part = evaluate(moe, inputs, upstream), evaluate(moe, last, upstream[-200:])
    for at, (actual, expected) in enumerate(zip(whole, part, strict=True)):
        if at in (0, 1):
            assert torch.equal(actual[-200:], expected)
        else:
            difference = (actual[-len(expected) :] - expected).float()
            assert difference.norm() < 1e-3 * expected.float().norm()


@pytest.mark.parametrize("options", [{}, {"z_loss": 0.05}, {"ignore_index": 3}], ids=str)
@pytest.mark.parametrize("logits", ["small", "far_below_zero", "near_32", "spread", "confident"])
def test_the_heads_exponentials(hopper, logits, options):
    """Each tile shifts its logits by a multiple of 64. They are never rounded, as torch's are."""
    options = options | {"weight": torch.rand(1003, device=hopper), "reduction": "sum"}
    x, weight, target, _ = head_inputs(
        (333, 72), 1003, hopper, torch.bfloat16, options.get("ignore_index", -100)
    )
    # The first feature acts as a bias.
    x[:, 0], weight[:, 0] = 1, {"far_below_zero": -300, "near_32": 29}.get(logits, 0)
    if logits == "spread":
        weight *= 60
    if logits == "confident":
        rows = weight[target.clamp(min=0), 1:]
        x[:, 1:] = 14 * rows / rows.square().sum(1, keepdim=True)
    ours = functools.partial(linear_cross_entropy, **options, out_dtype=torch.float32)
    reference = functools.partial(references.linear_cross_entropy, **options)
    inputs, upstream = [x, weight, target], torch.ones((), device=hopper)
    loss, *gradients = evaluate(ours, inputs, upstream)
    exact_loss, *exact_gradients = evaluate(reference, widened(inputs), upstream)
    assert (loss - exact_loss).abs() < 1e-4 * exact_loss
    for actual, exact in zip(gradients, exact_gradients, strict=True):
        assert (actual - exact)[:, 1:].norm() < 2**-7 * exact[:, 1:].norm()
