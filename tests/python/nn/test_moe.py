"""A mixture's experts. The entry in nn_cases.py adds layouts, autograd, streams and compilation."""

import functools
import json

import nn_references as references
import pytest
import torch
from nn_cases import expert_inputs, moe
from nn_oracle import (
    assert_all_accurate,
    assert_matches,
    assert_same_bits,
    each_dtype,
    evaluate,
    leaves,
    widened,
)

import hotops.nn
from profiled import op_counts

GPT_OSS = {"interleaved": True, "limit": 1.5, "alpha": 1.702, "up_offset": 1.0}
FORMS = {
    "swiglu": {},
    "geglu": {"activation": "gelu"},
    "interleaved_geglu": {"activation": "gelu_tanh", "interleaved": True},
    "gpt_oss": GPT_OSS,
    "clamped": {"limit": 1.5},
    "ungated": {"activation": "squared_relu", "gated": False},
}
NAMES = "input gate_up_weight down_weight expert_ids expert_weights gate_up_bias down_bias".split()  # noqa: SIM905


def inputs_of(device, dtype=torch.float32, shape=(37, 24), **sizes):
    x = torch.randn(shape, device=device, dtype=dtype)
    return [x, *expert_inputs(x, **{"intermediate": 16} | sizes)]


def check(inputs, **options):
    ours, reference = (functools.partial(f, **options) for f in (moe, references.moe))
    assert_matches(ours, reference, *inputs)


@pytest.fixture
def dirty_memory():
    """Fills each new tensor with NaN, which shows if an unwritten row is read."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@each_dtype
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("has_biases", [False, True])
def test_forms(device, dtype, form, has_biases):
    inputs = inputs_of(device, dtype, gated=form != "ungated")
    if "limit" in FORMS[form]:
        # On this grid the first projection is exact, so that every dtype clamps the same values.
        inputs[0], inputs[1], inputs[5] = (
            (scale * inputs[at]).round().clamp(-2, 2) / scale
            for at, scale in [(0, 1), (1, 4), (5, 4)]
        )
    check(inputs if has_biases else inputs[:5], **FORMS[form])


@pytest.mark.parametrize(("size", "upstream_size"), [(0.05, 0.003), (30, 300)])
def test_float16s_range_does_not_limit_the_routing_weights_gradient(device, size, upstream_size):
    x, gate_up, down, ids, weights, *_ = inputs_of(device, torch.float16)
    upstream = torch.randn_like(x) * upstream_size

    def gradient(function, dtype, weights):
        operands = (each.to(dtype) for each in (x * size, gate_up, down))
        output = function(*operands, ids, weights.requires_grad_())
        return torch.autograd.grad(output, weights, upstream.to(dtype))[0]

    expected = gradient(references.moe, torch.float64, weights.double())
    actual = gradient(moe, torch.float16, weights.float())
    assert (actual - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("form", FORMS)
def test_forms_in_float64(device, form):
    inputs = inputs_of(device, torch.float64, gated=form != "ungated")
    inputs[3][::3, 1] = 4
    upstream = torch.randn_like(inputs[0])
    ours, reference = (functools.partial(f, **FORMS[form]) for f in (moe, references.moe))
    torch.testing.assert_close(
        evaluate(ours, inputs, upstream), evaluate(reference, inputs, upstream)
    )


ROUTINGS = {
    "one_expert_gets_all": lambda ids: torch.full_like(ids, 2),
    "empty_experts": lambda ids: ids % 2 * 2 + 1,
    "repeated": lambda ids: ids[:, :1].expand_as(ids),
    "some_skipped": lambda ids: ids.masked_fill(ids == 1, 6),
    "one_skipped": lambda ids: ids.flatten().index_fill(0, ids[0, :1], 6).view_as(ids),
    "all_skipped": lambda ids: torch.full_like(ids, 6),
    "int32": lambda ids: ids.int(),
}


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.filterwarnings("ignore:.*deterministic")
def test_routings(device, code_path, dirty_memory, dtype, routing):
    inputs = inputs_of(device, dtype, experts=6)
    inputs[3] = ROUTINGS[routing](inputs[3])
    check(inputs)
    gradients = evaluate(moe, inputs, torch.randn_like(inputs[0]))
    is_empty = torch.bincount(inputs[3].flatten(), minlength=7)[:6] == 0
    assert not any(gradients[at][is_empty].any() for at in (2, 3, 5, 6))
    assert not gradients[4][inputs[3] == 6].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_a_nan_stays_with_its_token_and_experts(device, code_path, dtype):
    x, gate_up, down, ids, weights, *_ = inputs_of(device, dtype)
    ids = ids % 3 + 1
    ids[0], ids[1, 0] = 0, 4
    inputs, upstream = [x, gate_up, down, ids, weights], torch.randn_like(x)
    clean = evaluate(moe, inputs, upstream)
    x[0] = gate_up[0] = weights[1, 0] = torch.nan
    dirty = evaluate(moe, inputs, upstream)
    assert dirty[0][0].isnan().all()
    assert_same_bits([each[1:] for each in dirty], [each[1:] for each in clean])


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        ((1, 8), {"experts": 1, "choices": 1, "intermediate": 8}),
        ((9, 1), {"intermediate": 1}),
        ((19,), {}),
        ((2, 3, 5, 19), {"intermediate": 13, "outputs": 5, "choices": 9}),
        ((40, 8), {"experts": 2100, "intermediate": 2}),
        ((0, 8), {}),
        ((5, 0), {}),
        ((5, 8), {"choices": 0}),
        ((5, 8), {"intermediate": 0}),
    ],
    ids=str,
)
def test_sizes(device, shape, sizes):
    check(inputs_of(device, shape=shape, **sizes))


def test_an_expert_of_many_tiles(device, code_path):
    inputs = inputs_of(device, shape=(700, 8))
    inputs[3][50:] = 2
    check(inputs)


def test_experts_beyond_the_first_thousand_may_all_be_empty(device):
    inputs = inputs_of(device, torch.bfloat16, (9, 8), experts=1024, intermediate=8)
    inputs[3] %= 5
    inputs[3][0, 0] = 1024
    ours, wide = (evaluate(moe, each, inputs[0]) for each in (inputs, widened(inputs)))
    for actual, exact in zip(ours, wide, strict=True):
        assert (actual - exact).norm() < 0.02 * exact.norm()


def _stored_as(tensor, layout):
    if layout == "transposed":
        return tensor.mT.contiguous().mT
    if layout == "unaligned":
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
    return torch.stack([tensor, tensor], -1)[..., 0] if layout == "spread" else tensor


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "unaligned", "spread"])
@pytest.mark.parametrize("features", [24, 19])
def test_weight_layouts(device, layout, features):
    inputs = inputs_of(device, torch.bfloat16, (37, features))
    inputs[1:] = [_stored_as(each, layout) for each in inputs[1:]]
    check(inputs)
    if layout in ("contiguous", "transposed"):
        gradients = evaluate(moe, inputs, inputs[0])
        assert [each.stride() for each in gradients[2:4]] == [each.stride() for each in inputs[1:3]]


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("shape", [(1, 8), (37, 24), (5, 19)], ids=str)
def test_the_grouped_matmuls_are_those_that_a_gpu_takes(layout, shape, tmp_path):
    """Its kernel asserts on a group of unaligned size, unless the groups cut the outer dims."""
    inputs = inputs_of("cpu", torch.bfloat16, shape, choices=1, intermediate=shape[1])
    inputs[1:3] = [_stored_as(each, layout) for each in inputs[1:3]]
    with torch.profiler.profile(record_shapes=True) as profile:
        evaluate(moe, inputs, inputs[0])
    profile.export_chrome_trace(str(tmp_path / "trace.json"))  # Only this has the strides.
    events = json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]
    calls = [each["args"] for each in events if each["name"] == "aten::_grouped_mm"]
    assert len(calls) == 8
    for call in calls:
        a, b = (
            torch.empty_strided(shape, strides, dtype=torch.bfloat16, device="meta")
            for shape, strides in zip(call["Input Dims"][:2], call["Input Strides"], strict=False)
        )
        result = torch._grouped_mm(a, b, torch.empty(4, dtype=torch.int32, device="meta"))
        assert result.shape[-1] % 8 == 0
        if b.dim() == 3:
            assert a.stride() == (a.shape[1], 1) and a.shape[1] % 8 == 0
            assert b.is_contiguous() or b.mT.is_contiguous()
        else:
            assert (a.stride(), b.stride()) == ((1, a.shape[0]), (b.shape[1], 1))


# The grouped matmuls of each gradient. "hidden" is the one that leads to the activation.
MATMULS = {
    "input": {"hidden", "input"},
    "gate_up_weight": {"hidden", "gate_up_weight"},
    "down_weight": {"down_weight"},
    "expert_weights": {"hidden"},
    "gate_up_bias": {"hidden", "gate_up_bias"},
    "down_bias": {"down_bias"},
}


@pytest.mark.parametrize("trained", [*zip(MATMULS), ("input", "expert_weights")], ids=str)
@pytest.mark.parametrize("form", ["gpt_oss", "ungated"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_only_the_wanted_gradients_are_computed(device, dtype, trained, form):
    inputs = inputs_of(device, dtype, gated=form != "ungated")
    function = functools.partial(moe, **FORMS[form])
    expected = dict(zip(MATMULS, evaluate(function, inputs, inputs[0])[1:], strict=True))
    named = {n: x.detach().requires_grad_(n in trained) for n, x in zip(NAMES, inputs, strict=True)}
    output = function(*named.values())
    counts = op_counts(lambda: output.backward(inputs[0]))
    if device == "cpu":
        assert counts["aten::_grouped_mm"] == len(set().union(*map(MATMULS.get, trained)))
    assert_same_bits([named[name].grad for name in trained], [expected[name] for name in trained])


@each_dtype
@pytest.mark.parametrize(
    "sizes",
    [{}, {"experts": 1100, "intermediate": 3}, {"shape": (4096, 2048), "intermediate": 1024}],
    ids=str,
)
def test_it_never_waits_for_the_gpu(cuda, code_path, dtype, sizes):
    inputs = inputs_of(cuda, dtype, **sizes)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = evaluate(moe, inputs, inputs[0])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(each.isfinite().all() for each in results)


@pytest.mark.parametrize("absent", [5, 6])
def test_one_bias(device, absent):
    def without(function):
        return lambda *inputs: function(*inputs[:absent], None, *inputs[absent:])

    inputs = inputs_of(device)
    del inputs[absent]
    assert_matches(without(moe), without(references.moe), *inputs)


def test_it_saves_one_matrix_of_rows(device):
    inputs, saved = leaves(inputs_of(device, torch.bfloat16)), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        moe(*inputs, **GPT_OSS)
    given = {each.data_ptr() for each in inputs}
    assert [each.shape for each in saved if each.data_ptr() not in given] == [(111, 32)]


@pytest.mark.parametrize(("autocast", "dtype"), [(True, torch.float32), (False, torch.bfloat16)])
def test_float32_parameters_and_routing_weights(device, autocast, dtype):
    def ours(*inputs):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return moe(*inputs)

    def reference(x, gate_up, down, ids, weights, *biases):
        x, gate_up, down, *biases = (each.bfloat16() for each in (x, gate_up, down, *biases))
        return references.moe(x, gate_up, down, ids, weights, *biases)

    inputs = inputs_of(device)
    inputs[0] = inputs[0].to(dtype)
    upstream = torch.randn_like(inputs[0]).bfloat16()
    actual, torchs = evaluate(ours, inputs, upstream), evaluate(reference, inputs, upstream)
    assert_all_accurate(actual, torchs, evaluate(references.moe, widened(inputs), upstream))


def test_per_sample_gradients_with_a_routing_for_each(device):
    x, gate_up, down, ids, weights, *_ = inputs_of(device, shape=(3, 5, 24))

    def gradients(function):
        def loss(gate_up, x, ids, weights):
            return function(x, gate_up, down, ids, weights).square().sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0, 0, 0))(gate_up, x, ids, weights)

    torch.testing.assert_close(gradients(moe), gradients(references.moe), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("wrong", [-1, 5, 2**32])
@pytest.mark.parametrize("dtype", ["float", "double"])
def test_an_id_out_of_range(wrong, dtype):
    inputs = inputs_of("cpu", getattr(torch, dtype))
    inputs[3][7, 1] = wrong
    with pytest.raises(
        IndexError, match=f"expert_ids from 0 to 3, or 4 .* {wrong} is out of range"
    ):
        moe(*inputs)


@pytest.mark.parametrize("name", NAMES[1:])
def test_errors_name_the_tensor(device, name):
    named = dict(zip(NAMES, inputs_of(device), strict=True))
    tensor = named[name]
    other_kind = tensor.long() if tensor.is_floating_point() else tensor.float()
    for wrong in (tensor[None], tensor[:0], other_kind, tensor.to("meta")):
        with pytest.raises((ValueError, TypeError, RuntimeError), match=f"moe: expected {name} "):
            moe(*(named | {name: wrong}).values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "tanh"}, "expected activation"),
        ({"gated": False}, "expected gate_up_weight"),
        ({"gated": False, "limit": 7.0}, "gated=False"),
        ({"limit": 0.0}, "expected limit"),
        ({"alpha": 0.0}, "expected alpha"),
        ({"alpha": 2.0, "activation": "gelu"}, "'silu' with an alpha"),
        ({"up_offset": torch.nan}, "expected up_offset"),
    ],
    ids=str,
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        moe(*inputs_of("cpu"), **options)


@pytest.mark.parametrize("form", ["interleaved_geglu", "gpt_oss", "ungated"])
@pytest.mark.parametrize("bias", [False, True])
def test_module(device, form, bias):
    layer = hotops.nn.MoE(4, 24, 16, bias=bias, **FORMS[form], device=device)
    x, _, _, ids, weights, *_ = inputs_of(device)
    gate_up, down, *biases = layer.parameters()
    assert list(layer.state_dict()) == [*NAMES[1:3], *(NAMES[5:] if bias else [])]
    assert 0.9 < gate_up.abs().max() * 24**0.5 <= 1 and 0.9 < down.abs().max() * 16**0.5 <= 1
    expected = references.moe(x, gate_up, down, ids, weights, *biases, **FORMS[form])
    torch.testing.assert_close(layer(x, ids, weights), expected)
