"""The fused gate and the fused norm, convolution and SiLU, against float64."""

import sys
from functools import partial
from pathlib import Path

import engram_oracle as oracle
import pytest
import torch

import raw_calls

sys.path.append(str(Path(__file__).parents[1] / "nn"))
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
    widened,
)

ops = torch.ops.hotops
EPS = 1e-5
WIDTHS = [3, 7, 8, 19, 32, 64, 65, 111, 256, 264, 513, 989, 1024]
WIDE = [2047, 2048, 4096, 4104, 7168, 8193, 16384]
LENGTHS = [1, 2, 3, 4, 9, 10, 63, 64, 65, 127, 129, 191, 192, 193, 257, 385, 512, 513, 700]


def our_gate(hidden, key, gain):
    return ops._engram_gate(hidden, key, gain, EPS)


def plain_gate(hidden, key, gain):
    return oracle.gate(hidden, key, gain, EPS)


def with_settings(mix, documents=None, dilation=3):
    return lambda gates, value, taps=None: mix(gates, value, taps, documents, dilation, EPS)


def our_mix(*inputs):
    return with_settings(ops._engram_mix)(*inputs)


def plain_mix(*inputs):
    return with_settings(oracle.mix)(*inputs)


def gate_inputs(device, dtype=torch.float32, leading=(2, 9), branches=2, d=24, hidden_dtype=None):
    randn = partial(torch.randn, device=device)
    hidden = 3 * randn(*leading, branches, d, dtype=hidden_dtype or dtype)
    key = 0.3 * randn(*leading, branches, d, dtype=dtype)
    return [hidden, key, 1 + 0.3 * randn(branches, d, dtype=torch.promote_types(dtype, DTYPES[0]))]


def mix_inputs(device, dtype=torch.float32, leading=(2, 21), branches=2, d=24, kernel=4):
    wide = {"dtype": torch.promote_types(dtype, torch.float32), "device": device}
    gates = 0.05 + 0.9 * torch.rand(*leading, branches, **wide)
    value = torch.randn(*leading, d, dtype=dtype, device=device)
    return [gates, value, 0.5 * torch.randn(branches, d, kernel, **wide)][: 3 if kernel else 2]


def gate_upstream(inputs):
    """Zero near a = 0, where the square root magnifies any rounding without bound."""
    a = oracle.agreement(*widened(inputs), EPS)
    return torch.randn_like(a, dtype=torch.float32) * (a.abs() > 0.2)


def random_documents(shape, rate, device, dtype=torch.int64):
    return (torch.rand(shape, device=device) < rate).cumsum(1).to(dtype)


def check_gate(inputs):
    assert_matches(our_gate, plain_gate, *inputs, upstream=gate_upstream(inputs))


def check_mix(inputs, documents=None, dilation=3):
    ours, plain = (with_settings(f, documents, dilation) for f in (ops._engram_mix, oracle.mix))
    assert_matches(ours, plain, *inputs)


BOTH = {"gate": (our_gate, gate_inputs, check_gate), "mix": (our_mix, mix_inputs, check_mix)}
each_op = pytest.mark.parametrize(("ours", "make", "check"), BOTH.values(), ids=BOTH)


@each_sampled(
    80,
    dtype=DTYPES,
    hidden_dtype=[None, torch.float32],
    leading=[(7,), (1, 33), (3, 5), (2, 3, 4), (2, 67)],
    branches=[1, 2, 3, 4, 5],
    d=WIDTHS + WIDE,
)
def test_gate(device, dtype, hidden_dtype, leading, branches, d):
    check_gate(gate_inputs(device, dtype, leading if d < 2000 else (9,), branches, d, hidden_dtype))


@each_dtype
def test_gate_of_one_token_without_leading_dims(device, dtype):
    inputs = gate_inputs(device, dtype, (), 5)
    check_gate(inputs)


@each_dtype
@pytest.mark.parametrize(("tokens", "branches", "d"), [(20_011, 1, 8), (5_003, 3, 72)])
def test_more_tokens_than_blocks(device, dtype, tokens, branches, d):
    check_gate(gate_inputs(device, dtype, (tokens,), branches, d))
    documents = random_documents((1, tokens), 0.01, device)
    check_mix(mix_inputs(device, dtype, (1, tokens), branches, d), documents)


def test_more_rows_than_a_grid_has_in_y(device):
    check_mix(mix_inputs(device, leading=(66_000, 2), branches=1, d=8), dilation=1)


@each_dtype
def test_gate_is_flat_around_zero(device, dtype):
    hidden = torch.tensor([[0, 0], [1, 0], [1, 1], [-1, -1]], dtype=dtype, device=device)
    key = torch.tensor([[1, 1], [0, 1], [1, 1], [1, 1]], dtype=dtype, device=device)
    gain = torch.full((1, 2), 1e-8, device=device)
    inputs = [hidden[:, None], key[:, None], gain]
    gates, *gradients = evaluate(our_gate, inputs, torch.ones(4, 1, device=device))
    expected = torch.tensor([0, 0, 1e-3, -1e-3]).sigmoid()
    torch.testing.assert_close(gates.flatten().cpu(), expected, rtol=0, atol=3e-7)
    assert all((gradient == 0).all() for gradient in gradients)


@each_sampled(
    152,
    dtype=DTYPES,
    length=LENGTHS,
    branches=[1, 2, 3, 4, 5],
    d=WIDTHS,
    kernel=[0, 1, 2, 3, 4, 4, 4, 5],
    dilation=[1, 2, 3, 4, 5, 6, 7, 8],
    boundary_rate=[None, None, 0.01, 0.1, 0.6],
    documents_dtype=[torch.int32, torch.int64],
)
def test_mix(device, dtype, length, branches, d, kernel, dilation, boundary_rate, documents_dtype):
    leading = (9 if length < 10 else 3 if length * d < 20_000 else 1, length)
    documents = boundary_rate and random_documents(leading, boundary_rate, device, documents_dtype)
    check_mix(mix_inputs(device, dtype, leading, branches, d, kernel), documents, dilation)


@each_sampled(14, dtype=DTYPES, d=WIDE, branches=[1, 2, 5], kernel=[0, 2, 4, 4], dilation=[1, 3])
def test_wide_mix(device, dtype, d, branches, kernel, dilation):
    check_mix(mix_inputs(device, dtype, (2, 13), branches, d, kernel), dilation=dilation)


def test_mix_of_one_channel(device):
    gates, value, taps = mix_inputs(device, d=1)
    check_mix([gates, value + value.sign(), taps])  # Near zero, the norm magnifies rounding.


@pytest.mark.parametrize(("kernel", "dilation"), [(2, 1), (3, 2), (4, 1), (4, 3)])
def test_a_document_boundary_at_every_position(device, kernel, dilation):
    length = 70 * dilation
    documents = torch.ones(length, length, dtype=torch.int64, device=device).triu()
    check_mix(mix_inputs(device, leading=(length, length), d=8, kernel=kernel), documents, dilation)


@pytest.mark.parametrize("first", [-9, 2**32 - 9, 2**40])
def test_documents_may_start_anywhere_and_skip_numbers(device, first):
    check_mix(mix_inputs(device), first + 3 * random_documents((2, 21), 0.3, device))


@each_dtype
def test_closed_gates_and_zero_values(device, dtype):
    gates, value, taps = mix_inputs(device, dtype, (2, 80))
    gates[:, :7], gates[0, 30:33, 1], value[1, 50:60] = 0, 0, 0
    check_mix([gates, value, taps])
    assert (our_mix(gates, value, taps)[:, :7] == 0).all()


@pytest.mark.parametrize("dilation", [1, 3])
def test_a_nan_stays_in_its_document(device, dilation):
    documents = (torch.arange(300, device=device) // 100)[None]
    ours = with_settings(ops._engram_mix, documents, dilation)
    inputs = mix_inputs(device, leading=(1, 300))
    upstream = torch.randn(1, 300, 2, 24, device=device)
    clean = evaluate(ours, inputs, upstream)
    for tensor in (*inputs[:2], upstream):
        tensor[:, 100:200] = torch.nan
    for actual, expected in zip(evaluate(ours, inputs, upstream)[:3], clean, strict=False):
        assert_same_bits(actual[documents != 1], expected[documents != 1])


def test_float16_squares_do_not_overflow(device):
    hidden, key, gain = gate_inputs(device, torch.float16)
    inputs = [hidden * 1000, key * 10_000, gain]
    assert_accurate(our_gate(*inputs), plain_gate(*inputs), plain_gate(*widened(inputs)))
    gates, value, taps = mix_inputs(device, torch.float16)
    inputs = [gates, value * 3000, taps]
    assert_accurate(our_mix(*inputs), plain_mix(*inputs), plain_mix(*widened(inputs)))


@each_op
@pytest.mark.parametrize("leading", [(0, 5), (2, 0), (0, 0)])
def test_empty(device, ours, make, check, leading):
    inputs = make(device, torch.bfloat16, leading)
    output = ours(*inputs)
    assert output.shape == (*leading, 2, 24)[: 3 if ours is our_gate else 4]
    _, *gradients = evaluate(ours, inputs, output)
    assert [g.shape for g in gradients] == [x.shape for x in inputs]
    assert (gradients[2] == 0).all()


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def transposed(x):
    return x.transpose(0, -1).contiguous().transpose(0, -1)


def sliced(x):
    return torch.cat([x, x], -1)[..., : x.shape[-1]]


def broadcast(x):
    return x[:1].expand_as(x)


@each_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", [misaligned, transposed, sliced, broadcast])
@pytest.mark.parametrize("index", range(3))
def test_strided_inputs(device, ours, make, check, dtype, layout, index):
    inputs = make(device, dtype)
    inputs[index] = layout(inputs[index])
    check(inputs)


@each_op
@pytest.mark.parametrize("seed", range(20))
def test_random_shapes_and_strides(device, ours, make, check, seed):
    rng = raw_calls.seeded(seed)
    sizes = (rng.randint(1, 4), rng.randint(1, 70)), rng.randint(1, 5), rng.randint(7, 300)
    check([raw_calls.restrided(x, rng, device) for x in make(device, rng.choice(DTYPES), *sizes)])


@pytest.mark.parametrize("layout", [misaligned, transposed, sliced, broadcast])
def test_strided_documents(device, layout):
    check_mix(mix_inputs(device), layout(random_documents((2, 21), 0.2, device, torch.int32)))


@each_op
@each_dtype
@pytest.mark.parametrize(
    "layout", [misaligned, transposed, broadcast, lambda x: x.flatten()[0].expand_as(x)]
)
def test_strided_gradients(device, ours, make, check, dtype, layout):
    inputs = make(device, dtype)
    upstream = layout(torch.randn_like(ours(*inputs)))
    dense = upstream.clone(memory_format=torch.contiguous_format)
    torch.testing.assert_close(evaluate(ours, inputs, upstream), evaluate(ours, inputs, dense))


@each_op
@pytest.mark.parametrize("index", range(3))
def test_one_input_needs_a_gradient(device, ours, make, check, index):
    inputs = make(device)
    upstream = torch.randn_like(ours(*inputs))
    expected = evaluate(ours, inputs, upstream)[1 + index]
    inputs[index].requires_grad_()
    torch.testing.assert_close(
        torch.autograd.grad(ours(*inputs), inputs[index], upstream)[0], expected
    )


@each_op
def test_nothing_is_overwritten_and_the_bits_repeat(device, ours, make, check):
    inputs = make(device, torch.bfloat16, (3, 700), 3, 136)
    upstream = torch.randn_like(ours(*inputs))
    before = [x.clone() for x in (*inputs, upstream)]
    first = evaluate(ours, inputs, upstream)
    for _ in range(2):
        assert_same_bits(evaluate(ours, inputs, upstream), first)
    assert_same_bits([*inputs, upstream], before)


@each_op
def test_float64_derivatives(device, ours, make, check):
    inputs = leaves(make(device, torch.float64, (1, 8), 2, 5))
    plain = plain_gate if ours is our_gate else plain_mix
    torch.testing.assert_close(ours(*inputs), plain(*inputs), rtol=1e-12, atol=1e-12)
    assert torch.autograd.gradcheck(ours, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(ours, inputs, fast_mode=True)


@each_op
def test_double_backward(device, ours, make, check):
    inputs = make(device)
    plain = plain_gate if ours is our_gate else plain_mix
    upstream = gate_upstream(inputs) if ours is our_gate else torch.randn_like(ours(*inputs))

    def penalty_gradients(function, inputs):
        inputs = leaves(inputs)
        output = function(*inputs)
        first = torch.autograd.grad(output, inputs, upstream.to(output.dtype), create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), inputs)

    exact = penalty_gradients(plain, widened(inputs))
    assert_all_accurate(penalty_gradients(ours, inputs), penalty_gradients(plain, inputs), exact)


@each_op
def test_torch_func(device, ours, make, check):
    inputs = make(device)
    upstream = gate_upstream(inputs) if ours is our_gate else torch.randn_like(ours(*inputs))
    gradients = torch.func.vjp(ours, *inputs)[1](upstream)
    expected = evaluate(ours, inputs, upstream)[1:]
    torch.testing.assert_close(list(gradients), expected, rtol=1e-4, atol=1e-4)


@each_op
def test_autocast_changes_nothing(device, ours, make, check):
    inputs = make(device, torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        output = ours(*inputs)
    assert_same_bits(output, ours(*inputs))


def test_opcheck_gate(device):
    inputs = gate_inputs(device, torch.bfloat16, hidden_dtype=torch.float32)
    torch.library.opcheck(ops._engram_gate.default, (*leaves(inputs), EPS))


@pytest.mark.parametrize("kernel", [0, 4])
def test_opcheck_mix(device, kernel):
    gates, value, taps, *_ = *leaves(mix_inputs(device, kernel=kernel)), None
    documents = random_documents((2, 21), 0.2, device) if kernel else None
    torch.library.opcheck(ops._engram_mix.default, (gates, value, taps, documents, 3, EPS))


@each_op
def test_cuda_graph(cuda, ours, make, check):
    inputs = make(cuda, torch.bfloat16, (2, 200))
    upstream = torch.randn_like(ours(*inputs))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        evaluate(ours, inputs, upstream)
    with torch.cuda.graph(graph, stream=stream):
        captured = evaluate(ours, inputs, upstream)
    for tensor, fresh in zip(inputs, make(cuda, torch.bfloat16, (2, 200)), strict=True):
        tensor.copy_(fresh)
    graph.replay()
    assert_same_bits(captured, evaluate(ours, inputs, upstream))


@pytest.mark.parametrize(
    ("ours", "plain", "make", "branches"),
    [
        (our_gate, plain_gate, gate_inputs, 4),
        (our_mix, plain_mix, mix_inputs, 4),
        (our_mix, plain_mix, mix_inputs, 1),
    ],
)
def test_past_two_to_the_31_elements(cuda, roomy_gpu, ours, plain, make, branches):
    inputs = make(cuda, torch.bfloat16, (4096 // branches + 2, 512), branches, 1024)
    ends = [0, -1]
    small = [inputs[0][ends], inputs[1][ends], inputs[2]]
    upstream = gate_upstream(small) if ours is our_gate else torch.randn_like(plain(*small))
    all_upstream = upstream.new_zeros(len(inputs[0]), *upstream.shape[1:])
    all_upstream[ends] = upstream
    *by_row, shared = evaluate(ours, inputs, all_upstream)
    exact = evaluate(plain, widened(small), upstream)
    actual = [*(x[ends] for x in by_row), shared]
    assert_all_accurate(actual, evaluate(plain, small, upstream), exact)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("key", lambda x: x[:, :3]),
        ("key", lambda x: x[..., :5]),
        ("key", lambda x: x.long()),
        ("hidden", lambda x: x.long()),
        ("gain", lambda x: x[:1]),
        ("gain", lambda x: x[:, :5]),
        ("gain", lambda x: x.flatten()),
    ],
)
def test_gate_names_a_bad_argument(device, name, spoil):
    arguments = dict(zip(("hidden", "key", "gain"), gate_inputs(device), strict=True))
    arguments[name] = spoil(arguments[name])
    with pytest.raises(ARGUMENT_ERRORS, match=name):
        ops._engram_gate(**arguments, eps=EPS)


def mix_arguments(device):
    arguments = dict(zip(("gates", "value", "taps"), mix_inputs(device), strict=True))
    documents = random_documents((2, 21), 0.2, device)
    return {**arguments, "documents": documents, "dilation": 3, "eps": EPS}


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("gates", lambda x: x[:, :3]),
        ("gates", lambda x: x[..., 0]),
        ("value", lambda x: x[0]),
        ("value", lambda x: x.long()),
        ("taps", lambda x: x[:1]),
        ("taps", lambda x: x[:, :5]),
        ("taps", lambda x: x[..., :0]),
        ("taps", lambda x: x[..., 0]),
        ("documents", lambda x: x[:, :3]),
        ("documents", lambda x: x.float()),
        ("dilation", lambda x: 0),
        ("dilation", lambda x: -3),
    ],
)
def test_mix_names_a_bad_argument(device, name, spoil):
    arguments = mix_arguments(device)
    arguments[name] = spoil(arguments[name])
    with pytest.raises(ARGUMENT_ERRORS, match=name):
        ops._engram_mix(**arguments)


def test_tensors_on_two_devices_are_refused(cuda):
    for name in ("gates", "value", "taps", "documents"):
        arguments = mix_arguments(cuda)
        with pytest.raises(ARGUMENT_ERRORS, match="device"):
            ops._engram_mix(**{**arguments, name: arguments[name].cpu()})
    for index in range(3):
        inputs = gate_inputs(cuda)
        inputs[index] = inputs[index].cpu()
        with pytest.raises(ARGUMENT_ERRORS, match="device"):
            our_gate(*inputs)
