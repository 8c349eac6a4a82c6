"""Half of a transformer layer as one op, against the same steps in plain torch."""

import gc
import weakref

import nn_references as references
import pytest
import torch
import torch.nn.functional as F
from nn_cases import linear_layer
from nn_oracle import DTYPES, assert_accurate, assert_matches, each_dtype, each_sampled, each_shape
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import hotops
from hotops.nn._sublayer import sublayer
from profiled import op_names

ops = torch.ops.hotops
SCALE, EPS = 1.7, 1e-3


def random_layer(like, inputs, outputs, rank, biased, dtype, adapter_dtype=None):
    """The weight; a bias; A and B; B's bias. Each is there only if asked for."""
    shapes = [(outputs, inputs)] + [(outputs,)] * biased
    adapter = [(rank, inputs), (outputs, rank)] + [(outputs,)] * biased if rank else []
    dtypes = [dtype] * len(shapes) + [adapter_dtype or dtype] * len(adapter)
    return [
        (torch.randn(shape, device=like.device) / shape[-1] ** 0.5).to(each)
        for shape, each in zip(shapes + adapter, dtypes, strict=True)
    ]


def as_layers(tensors, ranks, biased, dropout=0.0):
    """The first tensors as a layer for each rank, and the others."""
    tensors, layers = iter(tensors), []
    for rank in ranks:
        weight, bias = next(tensors), next(tensors) if biased else None
        a, b = (next(tensors), next(tensors)) if rank else (None, None)
        lora_bias = next(tensors) if rank and biased else None
        layers.append((weight, bias, (a, b, lora_bias, SCALE, dropout) if rank else None, False))
    return layers, list(tensors)


def plain_linear(x, layer):
    weight, bias, adapter, _ = layer
    y = F.linear(x, weight, bias)
    if adapter is None:
        return y
    a, b, lora_bias, scale, probability = adapter
    if probability:  # The same draw, and so the same mask.
        x = x * ops.dropout(torch.ones_like(x, dtype=torch.float32), probability).to(x.dtype)
    # hotops rounds a float32 adapter as autocast would.
    a, b, lora_bias = (each if each is None else each.to(x.dtype) for each in (a, b, lora_bias))
    return y + F.linear(F.linear(x, a), b, lora_bias) * scale


def plain_rms_norm(x, weight, offset=0.0):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * (wide.square().mean(-1, keepdim=True) + EPS).rsqrt() * (weight + offset)).to(
        x.dtype
    )


def seeded(function):
    def run(*arguments):
        torch.manual_seed(1)
        return function(*arguments)

    return run


@each_dtype
@each_shape([(1, 1), (0, 8), (3, 0), (129, 7), (128, 256), (2049, 264), (70_001, 8), (300, 70_001)])
def test_column_sums(device, dtype, shape):
    matrix = torch.randn(shape, device=device, dtype=dtype)
    for result_dtype in (dtype, torch.float32):
        torchs = matrix.sum(0, dtype=result_dtype)
        assert_accurate(ops._column_sums(matrix, result_dtype), torchs, matrix.double().sum(0))


def test_copy_matrices(device):
    shapes = [(1, 1), (7, 19), (16, 64), (300, 264), (3, 0), (2049, 8), (40,), (111,)]
    targets, sources, scales, expected = [], [], [], []
    for index in range(61):  # More than one launch holds.
        shape = shapes[index % len(shapes)]
        margin, start = (0, 8, 3)[index % 3], (0, 8, 0, 1, 0)[index % 5]
        wider = torch.randn(*shape[:-1], shape[-1] + start, device=device)
        sources.append(wider.to(DTYPES[index // 3 % 3])[..., start:])
        scales.append((1.0, -0.3)[index % 2])
        whole = torch.full([size + margin + 8 for size in shape], 7.0, device=device)
        whole = whole.to(DTYPES[index // 9 % 3])
        corner = tuple(slice(size + margin) for size in shape)
        targets.append(whole[corner])
        expected.append((whole, wanted := whole.clone()))
        wanted[corner] = 0
        wanted[tuple(map(slice, shape))] = sources[-1].float() * scales[-1]
    ops._copy_matrices(targets, sources, scales)
    for whole, wanted in expected:
        assert torch.equal(whole, wanted)


@pytest.mark.parametrize("shape", [(5, 4), (4, 5), (4,)], ids=str)
def test_a_source_must_fit_its_target(device, shape):
    with pytest.raises(RuntimeError, match="fits in a target"):
        ops._copy_matrices([torch.ones(4, 4).to(device)], [torch.ones(shape).to(device)], [1.0])


@each_sampled(
    36,
    # The last two are tall enough for the adapter to share the base layer's matmul.
    shape=[(24,), (19, 111), (3, 7, 64), (2, 130, 16), (300, 200)],
    outputs=[((37, 0),), ((16, 0), (8, 3), (8, 16)), ((200, 5), (200, 8)), ((16, 4),)],
    dtype=DTYPES,
    biased=[False, True],
    dropout=[0.0, 0.0, 0.25],
    autocast=[None, torch.bfloat16, torch.float16],
)
def test_linear_layers(device, code_path, shape, outputs, dtype, biased, dropout, autocast):
    x = torch.randn(shape, device=device, dtype=dtype)
    base = torch.float32 if autocast else dtype
    adapter = base if base == torch.float16 else torch.float32
    tensors = [
        t for n, r in outputs for t in random_layer(x, shape[-1], n, r, biased, base, adapter)
    ]
    ranks = [rank for _, rank in outputs]

    def ours(x, *tensors):
        return sublayer(x, as_layers(tensors, ranks, biased, dropout)[0])

    def reference(x, *tensors):
        x = x.to(autocast) if autocast and x.dtype != torch.float64 else x
        return [plain_linear(x, layer) for layer in as_layers(tensors, ranks, biased, dropout)[0]]

    mode = torch.autocast(device, autocast, enabled=autocast is not None)
    assert_matches(seeded(mode(ours)), seeded(mode(reference)), x, *tensors)


def feed_forward(
    device, dtype, ranks, biased=False, layer_norm=False, shape=(2, 70, 16), inner=200
):
    """hotops's function, the plain one, and their arguments."""
    x, branch = torch.randn(2, *shape, device=device, dtype=dtype)
    width = shape[-1]
    sizes = [(width, inner)] * 2 if len(ranks) == 3 else [(width, 2 * inner)]
    layers = zip([*sizes, (inner, width)], ranks, strict=True)
    tensors = [t for size, rank in layers for t in random_layer(x, *size, rank, biased, dtype)]
    gains = list(torch.randn(1 + layer_norm, width, device=device, dtype=dtype))

    def ours(x, branch, *tensors):
        (*layers, down), (gain, *bias) = as_layers(tensors, ranks, biased)
        norm = gain, bias[0] if bias else None, layer_norm, EPS, 0.0 if layer_norm else 1.0
        return sublayer(x, layers, norm=norm, branch=branch, gating=("silu", down))

    def reference(x, branch, *tensors):
        (*layers, down), gains = as_layers(tensors, ranks, biased)
        x = x + branch
        y = F.layer_norm(x, [width], *gains, EPS) if layer_norm else plain_rms_norm(x, *gains, 1.0)
        gate, up = torch.cat([plain_linear(y, layer) for layer in layers], -1).chunk(2, -1)
        return [plain_linear(F.silu(gate) * up, down), x]

    return ours, reference, [x, branch, *tensors, *gains]


@each_sampled(
    12,
    dtype=DTYPES,
    ranks=[(0, 0, 0), (8, 3, 5), (0, 4, 0), (6, 6)],
    biased=[False, True],
    layer_norm=[False, False, True],
)
def test_feed_forward(device, dtype, ranks, biased, layer_norm):
    ours, reference, arguments = feed_forward(device, dtype, ranks, biased, layer_norm)
    assert_matches(ours, reference, *arguments)
    checkpointed = lambda *given: checkpoint(ours, *given, use_reentrant=False)  # noqa: E731
    assert_matches(checkpointed, reference, *arguments)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("ranks", [(0, 0, 0), (0, 0), (8, 3, 5), (0, 4, 0)], ids=str)
@pytest.mark.parametrize("biased", [False, True])
def test_the_activation_as_the_matmuls_epilogue(cuda, dtype, ranks, biased):
    """The layers are wide enough for that, and for the adapters to share their matmuls."""
    ours, reference, arguments = feed_forward(
        cuda, dtype, ranks, biased, shape=(2, 1051, 520), inner=1400
    )
    assert_matches(ours, reference, *arguments)
    with torch.no_grad():
        unsaved = ours(*arguments)[0]
    assert torch.equal(unsaved, ours(*(each.requires_grad_() for each in arguments))[0])


def attention_input(device, dtype, dim, normed=True, rotation="halves", rows=2, gain_dtype=None):
    x = torch.randn(2, 37, 24, device=device, dtype=dtype)
    ranks = 4, 0, 8
    layers = zip((5, 2, 2), ranks, strict=True)
    tensors = [t for n, rank in layers for t in random_layer(x, 24, n * dim, rank, False, dtype)]
    widths = [24] + [dim] * 2 * normed
    gains = [torch.randn(width, device=device, dtype=gain_dtype or dtype) for width in widths]
    # Not those of real angles, so that each half's columns are told apart.
    cos, sin = torch.randn(2, rows, 37, dim // 2 if rotation == "partial" else dim).to(x)
    tables = (cos, sin, rotation == "interleaved") if rotation else (None, None, False)

    def ours(x, *tensors):
        layers, (gain, *gains) = as_layers(tensors, ranks, False)
        heads = dim, *(gains or (None, None)), EPS, 0.5, *tables
        return sublayer(x, layers, norm=(gain, None, False, EPS, 0.0), heads=heads)

    def reference(x, *tensors):
        layers, (gain, *gains) = as_layers(tensors, ranks, False)
        y = plain_rms_norm(x, gain)
        q, k, v = (
            plain_linear(y, each).unflatten(-1, (-1, dim)).transpose(1, 2) for each in layers
        )
        if normed:
            q, k = plain_rms_norm(q, gains[0], 0.5), plain_rms_norm(k, gains[1], 0.5)
        if rotation:
            q, k = references.apply_rotary(
                q, k, cos.to(x.dtype), sin.to(x.dtype), interleaved=tables[2]
            )
        return [q, k, v, x * 1]

    return ours, reference, [x, *tensors, *gains]


@each_sampled(
    30,
    dtype=DTYPES,
    dim=[12, 16, 64, 80, 128, 256, 512],
    normed=[True, True, True, False],
    rotation=["halves"] * 4 + ["interleaved", "partial", None],
    rows=[1, 2],
    gain_dtype=[None, torch.float32],
)
def test_attention_input(device, dtype, dim, normed, rotation, rows, gain_dtype):
    ours, reference, arguments = attention_input(
        device, dtype, dim, normed, rotation, rows, gain_dtype
    )
    assert_matches(ours, reference, *arguments)


@each_dtype
def test_norm_and_rotation_of_many_heads(device, dtype):
    """More than the backward kernel's blocks take at once."""
    length = 20_011 if device == "cuda" else 67
    q, k, grad_q, grad_k = (torch.randn(1, length, n, 64).to(device, dtype) for n in (3, 1, 3, 1))
    gains, (cos, sin) = torch.randn(2, 64).to(q), torch.randn(2, 1, length, 64).to(q)

    def reference(q, k, *gains):
        heads = (plain_rms_norm(*each).transpose(1, 2) for each in zip((q, k), gains, strict=True))
        rotated = references.apply_rotary(*heads, cos.to(q.dtype), sin.to(q.dtype))
        return [each.transpose(1, 2) for each in rotated]

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(context, *tensors):
            context.operands = *tensors, EPS, 0.0, cos, sin, False
            return ops._norm_rotary_forward(*context.operands)

        @staticmethod
        def backward(context, *gradients):
            return ops._norm_rotary_backward(*gradients, *context.operands, True)

    assert_matches(Fused.apply, reference, q, k, *gains, upstream=[grad_q, grad_k])


CASES = {
    "feed_forward": lambda device: feed_forward(device, torch.float32, (0, 3, 5), True),
    "attention": lambda device: attention_input(device, torch.float32, 16),
}
each_case = pytest.mark.parametrize("case", CASES)


def gradients(function, arguments, trained, used=slice(None), **options):
    leaves = [each.detach().requires_grad_(at in trained) for at, each in enumerate(arguments)]
    loss = sum(each.sin().sum() for each in function(*leaves)[used])
    wanted = [leaves[at] for at in trained]
    return wanted, torch.autograd.grad(loss, wanted, allow_unused=True, **options)


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@each_case
def test_any_one_tensor_may_be_the_only_trained_one(device, case):
    ours, reference, arguments = CASES[case](device)
    for at in range(len(arguments)):
        assert_close(*(gradients(each, arguments, [at])[1] for each in (ours, reference)))


@each_case
@pytest.mark.parametrize("used", [slice(1), slice(-1, None)], ids=["first", "stream"])
def test_results_may_go_unused(device, case, used):
    ours, reference, arguments = CASES[case](device)
    found = (
        gradients(each, arguments, range(len(arguments)), used)[1] for each in (ours, reference)
    )
    for actual, expected in zip(*found, strict=True):
        if expected is None:
            assert actual is None or not actual.any()
        else:
            assert_close([actual], [expected])


@each_case
def test_second_derivatives(device, case):
    *functions, arguments = CASES[case](device)

    def second(function):
        leaves, first = gradients(function, arguments, range(len(arguments)), create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    assert_close(*map(second, functions))


@each_case
def test_batched_gradients(case):
    *functions, (x, *others) = CASES[case]("cpu")
    x.requires_grad_()
    upstream = torch.randn(3, *functions[1](x, *others)[0].shape)
    results = (each(x, *others)[0] for each in functions)
    assert_close(*(torch.autograd.grad(y, x, upstream, is_grads_batched=True) for y in results))


@pytest.mark.parametrize("ranks", [(0, 0, 0), (4, 4, 4)])
def test_a_checkpoint_does_not_repeat_the_last_matmul(ranks):
    ours, _, arguments = feed_forward("cpu", torch.float32, ranks, shape=(6, 16))
    leaves = [each.requires_grad_() for each in arguments]

    def flops(function):
        y = function(*leaves)[0]
        with torch.profiler.profile(with_flops=True, record_shapes=True) as profile:
            y.sum().backward()
        matmuls = [each for each in profile.events() if each.name.endswith(("mm", "mm_"))]
        return sum([200, 16] in each.input_shapes for each in matmuls)

    # The transpose of the last weight, which only the forward pass multiplies by, has this shape.
    # So have the first two weights, and their gradients.
    assert flops(lambda *given: checkpoint(ours, *given, use_reentrant=False)) == flops(ours) > 0


@pytest.mark.parametrize("base_dtype", [torch.bfloat16, torch.float32])
def test_an_adapter_beside_another_matmul(device, base_dtype):
    x, base = torch.randn(2, 3, 7, 24, device=device, dtype=base_dtype)
    _, a, b = random_layer(x, 24, 24, 5, False, torch.float32)
    mode = torch.autocast(device, torch.bfloat16)

    def ours(x, base, a, b):
        return sublayer(x, [(None, None, (a, b, None, SCALE, 0.0), False)], base_output=base)[0]

    def reference(x, base, a, b):
        return base + F.linear(F.linear(x, a), b) * SCALE

    assert_matches(mode(ours), mode(reference), x, base, a, b)


@pytest.mark.parametrize("by_columns", [False, True])
def test_a_weights_gradient_has_its_strides(device, by_columns):
    weight = torch.randn(24, 24, device=device)
    weight = (weight.t() if by_columns else weight).requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        y, _ = sublayer(torch.randn(5, 24, device=device), [(weight, None, None, False)] * 2)
    assert torch.autograd.grad(y.sum(), weight)[0].stride() == weight.stride()


def test_frozen_layers_do_not_keep_their_input(device):
    x = torch.randn(5, 24, device=device, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        sublayer(x, [(linear_layer(x, 37)[0], None, None, False)])
    assert [tensor.numel() for tensor in saved] == [37 * 24]


@pytest.mark.parametrize("count", [1, 2])
def test_calls_in_one_autocast_region_share_a_copy_of_each_weight(device, count):
    x = torch.randn(5, 24, device=device, dtype=torch.bfloat16, requires_grad=True)
    weights = [linear_layer(x, 37, torch.float32)[0].requires_grad_() for _ in range(count)]
    saved, results = [], []
    for _ in range(2):
        keeping = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None)
        with keeping, torch.autocast(device, torch.bfloat16):
            for _ in range(3):
                results.append(sublayer(x, [(each, None, None, False) for each in weights])[0])
        weights[0].data.mul_(2)
    assert len({tensor.data_ptr() for tensor in saved if tensor.numel() == 37 * 24}) == 2 * count
    assert torch.equal(results[-1], 2 * results[0])


def test_only_the_gradients_asked_for_are_computed():
    x = torch.randn(5, 24, requires_grad=True)
    weight, bias = (parameter.requires_grad_() for parameter in linear_layer(x, 37))
    (y,) = sublayer(x, [(weight, bias, None, False)])
    with FlopCounterMode(display=False) as counter:
        torch.autograd.grad(y.sum(), x)
    assert counter.get_total_flops() == 2 * 5 * 24 * 37
    (y,) = sublayer(x, [(weight, bias, None, False)])
    with FlopCounterMode(display=False) as counter:
        y.sum().backward()
    assert counter.get_total_flops() == 2 * 2 * 5 * 24 * 37


@pytest.mark.parametrize("used", [0, 1])
def test_an_unused_layer_gets_no_gradient(device, used):
    x = torch.randn(2, 5, 24, device=device, requires_grad=True)
    tensors = [random_layer(x, 24, 37, 3, True, x.dtype) for _ in range(2)]
    layers, _ = as_layers([t.requires_grad_() for each in tensors for t in each], (3, 3), True)
    sublayer(x, layers)[used].square().sum().backward()
    assert [each.grad for each in tensors[1 - used]] == [None] * 5
    expected = torch.autograd.grad(
        plain_linear(x, layers[used]).square().sum(), [x, *tensors[used]]
    )
    assert_close([each.grad for each in (x, *tensors[used])], expected)


@pytest.mark.parametrize("twice", [False, True], ids=["backward", "double-backward"])
def test_the_norm_before_may_run_again(device, twice):
    x = torch.randn(3, 7, 64, device=device, requires_grad=True)
    gain = torch.randn_like(x[0, 0], requires_grad=True)
    weight = linear_layer(x, 37)[0].requires_grad_()

    def derivatives(**source):
        (y,) = sublayer(
            ops.rms_norm(x, [64], gain, 0.25, 1.0), [(weight, None, None, False)], **source
        )
        first = torch.autograd.grad(y.square().sum(), [x, gain, weight], create_graph=twice)
        return torch.autograd.grad(first[2].square().mean(), [x, gain]) if twice else first

    assert_close(derivatives(norm=(gain, None, False, 0.25, 1.0), norm_input=x), derivatives())


def test_a_large_norm_runs_again_on_the_weight_that_it_had(device):
    x = torch.randn(2**15 + 1, 64, device=device)
    gain, weight = torch.randn_like(x[0]), linear_layer(x, 8)[0].requires_grad_()
    (expected,) = torch.autograd.grad(F.linear(plain_rms_norm(x, gain), weight).sin().sum(), weight)
    y, _ = sublayer(x, [(weight, None, None, False)], norm=(gain, None, False, EPS, 0.0))
    gain.data.zero_()
    assert "hotops::_norm_forward" in op_names(y.sin().sum().backward)
    assert_close([weight.grad], [expected])


@pytest.mark.parametrize(
    "last_op",
    [
        lambda x, w: sublayer(
            x, [(w, None, None, False)], norm=(None, None, False, EPS, 0.0), branch=x
        )[0],
        lambda x, w: ops.add_rms_norm(x, x, [8], w[0])[0],
        lambda x, w: hotops.nn.functional.softmax(x, -1),
    ],
    ids=["sublayer", "add_rms_norm", "softmax"],
)
def test_a_checkpoint_that_ends_in_a_saved_output_leaks_nothing(last_op):
    x, weight = (torch.randn(8, 8, requires_grad=True) for _ in range(2))
    copies = []

    def function(x):
        # Only the graph refers to this leaf.
        copies.append(weakref.ref(leaf := x.detach().clone().requires_grad_()))
        return last_op(x + leaf, weight)

    checkpoint(function, x, use_reentrant=False).sum().backward()
    gc.collect()
    assert [each() for each in copies] == [None, None]


def test_what_does_not_suit_the_kernels_is_declined(device):
    x = torch.randn(5, 24, device=device)
    weight, a, b = random_layer(x, 24, 37, 3, False, x.dtype)
    layer = weight, None, None, False
    assert sublayer(x, [layer]) != []
    for input, layers, options in [
        (x.double(), [(weight.double(), None, None, False)], {}),
        (x[:0], [layer], {}),
        (x[:, :23], [layer], {}),
        (x.bfloat16(), [layer], {}),
        (x, [(weight, weight[0], None, False)], {}),
        (x, [(weight, None, (a, b[:, :2], None, 1.0, 0.0), False)], {}),
        (x, [(None, None, (a, b, None, 1.0, 0.0), False)], {}),
        (x, [(None, None, (a, b, None, 1.0, 0.0), False)], {"base_output": x}),
        (x.half(), [(weight.half(), None, (a, b, None, 1.0, 0.0), False)], {}),
        (x, [layer], {"norm": (weight[:, 0], None, False, EPS, 0.0)}),
        (x, [layer], {"norm": (None, None, False, EPS, 0.0), "branch": x[:4]}),
        (x, [layer], {"gating": ("silu", layer)}),
        (x[None], [layer] * 3, {"heads": (8, None, None, 0.0, 0.0, None, None, False)}),
    ]:
        assert sublayer(input, layers, **options) == []
