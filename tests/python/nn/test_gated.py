"""SwiGLU and GeGLU, alone and before a linear layer."""

import functools

import nn_references as references
import pytest
import torch
import torch.nn.functional as F
from nn_cases import LAYOUTS, linear_layer
from nn_oracle import (
    ARGUMENT_ERRORS,
    DTYPES,
    assert_matches,
    each_dtype,
    each_sampled,
    evaluate,
    leaves,
)

from hotops.nn import GeGLU, SwiGLU
from hotops.nn import functional as H

MODULES = {"silu": SwiGLU(), "gelu": GeGLU(), "gelu_tanh": GeGLU("tanh")}
each_activation = pytest.mark.parametrize("activation", MODULES)

# Each turns a function of a gate and up into one of a tensor that holds both.
FORMS = {
    "apart": lambda f: lambda x: f(*(half.contiguous() for half in x.chunk(2, -1))),
    "chunks": lambda f: lambda x: f(*x.chunk(2, -1)),
    "swapped_chunks": lambda f: lambda x: f(*reversed(x.chunk(2, -1))),
    "alternating": lambda f: lambda x: f(x[..., ::2], x[..., 1::2]),
    "halves": lambda f: f,
}


def gated_linear(*arguments):
    return torch.ops.hotops._gated_linear(*arguments)


def ours_and_reference(activation):
    return MODULES[activation], functools.partial(references.gated, activation)


@pytest.mark.parametrize("form", FORMS)
@each_sampled(
    18,
    shape=[
        (2,),
        (37, 2),
        (5, 14),
        (5, 16),
        (19, 222),
        (19, 8),
        (2, 3, 1536),
        (3, 8194),
        (200_006,),
    ],
    dtype=DTYPES,
    activation=list(MODULES),
)
def test_any_size_in_each_form(device, form, shape, dtype, activation):
    x = torch.randn(shape, device=device, dtype=dtype)
    assert_matches(*map(FORMS[form], ours_and_reference(activation)), x)


@pytest.mark.parametrize("form", ["apart", "chunks", "halves"])
@pytest.mark.parametrize("width", [1000, 1001, 14336])
def test_more_elements_than_run_at_once(cuda, form, width):
    x = torch.randn(2**23 // width, 2 * width, device=cuda, dtype=torch.bfloat16)
    assert_matches(*map(FORMS[form], ours_and_reference("silu")), x)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [222, 768])
def test_layout_of_the_halves(device, layout, width):
    x = LAYOUTS[layout](torch.empty(19, width, device=device, dtype=torch.bfloat16))
    assert_matches(*ours_and_reference("silu"), x)


@pytest.mark.parametrize("form", ["chunks", "halves"])
def test_rows_that_no_one_stride_reaches(device, form):
    x = torch.randn(3, 7, 64, device=device)[:, :-1]
    assert_matches(*map(FORMS[form], ours_and_reference("silu")), x)


@each_activation
@each_dtype
@pytest.mark.parametrize("span", [(-6, -2), (-2, 0), (-1e-3, 1e-3), (0, 12)], ids=str)
def test_each_part_of_the_curve(device, activation, dtype, span):
    gate = torch.linspace(*span, 4099, device=device).to(dtype)
    assert_matches(*ours_and_reference(activation), gate, torch.randn_like(gate))


@each_activation
@each_dtype
def test_far_from_zero_the_gate_is_relu(device, activation, dtype):
    gate = torch.tensor([-6e4, -300, -30, 30, 300, 6e4], device=device, dtype=dtype)
    ones = torch.ones_like(gate)
    results = evaluate(MODULES[activation], [gate, ones], ones)
    torch.testing.assert_close(results, [gate.relu(), (gate > 0).to(dtype), gate.relu()])


@each_activation
def test_nan_propagates(device, activation):
    gate = torch.tensor([1, torch.nan, -1], device=device)
    ones = torch.ones_like(gate)
    for result in evaluate(MODULES[activation], [gate, ones], ones):
        assert result.isnan().tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("gate_shape", "up_shape", "up_dtype"),
    [((), (), torch.bfloat16), ((7, 19), (19,), torch.bfloat16), ((7, 19), (7, 19), torch.float32)],
    ids=["scalars", "broadcast", "mixed_dtypes"],
)
def test_broadcasts_and_promotes_as_torchs_multiplication(device, gate_shape, up_shape, up_dtype):
    gate = torch.randn(gate_shape, device=device, dtype=torch.bfloat16)
    up = torch.randn(up_shape, device=device, dtype=up_dtype)
    assert_matches(*ours_and_reference("silu"), gate, up)


@each_dtype
def test_autocast_leaves_the_dtype_alone(device, dtype):
    functions = map(torch.autocast(device, torch.bfloat16), ours_and_reference("gelu"))
    assert_matches(*functions, torch.randn(7, 38, device=device, dtype=dtype))


def test_only_one_input_needs_a_gradient(device):
    gate, up = torch.randn(2, 19, 111, device=device)
    assert_matches(lambda g: H.swiglu(g, up), lambda g: F.silu(g) * up, gate)
    assert_matches(lambda u: H.swiglu(gate, u), lambda u: F.silu(gate.to(u.dtype)) * u, up)


@each_sampled(
    24,
    activation=list(MODULES),
    dtype=DTYPES,
    shape=[(222,), (19, 222), (3, 7, 256)],
    halves=[False, True],
    biased=[False, True],
    autocast=[False, False, True],
)
def test_gated_linear(device, activation, dtype, shape, halves, biased, autocast):
    def ours(x, weight, bias=None):
        return gated_linear(*((x, None) if halves else x.chunk(2, -1)), weight, bias, activation)

    def reference(x, weight, bias=None):
        return F.linear(references.gated(activation, x), weight, bias)

    x = torch.randn(shape, device=device, dtype=dtype)
    parameters = linear_layer(x[..., ::2], 111, torch.float32 if autocast else dtype)
    mode = torch.autocast(device, torch.bfloat16, enabled=autocast)
    assert_matches(mode(ours), mode(reference), x, *parameters[: 1 + biased])


@pytest.mark.parametrize("trained", range(4), ids=["gate", "up", "weight", "bias"])
def test_gated_linear_with_one_trained_input(device, trained):
    gate, up = torch.randn(2, 19, 111, device=device)
    inputs = [gate, up, *linear_layer(gate, 37)]

    def with_leaf(leaf):
        return [leaf if index == trained else x.to(leaf.dtype) for index, x in enumerate(inputs)]

    def reference(leaf):
        gate, up, weight, bias = with_leaf(leaf)
        return F.linear(F.silu(gate) * up, weight, bias)

    assert_matches(lambda leaf: gated_linear(*with_leaf(leaf), "silu"), reference, inputs[trained])


def test_gated_linear_keeps_only_its_inputs(device):
    x = torch.randn(19, 222, device=device)
    x, weight = leaves([x, linear_layer(x[:, :111], 37)[0]])
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        gated_linear(*x.chunk(2, -1), weight, None, "silu")
    assert {t.untyped_storage().data_ptr() for t in saved} == {x.data_ptr(), weight.data_ptr()}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: H.swiglu(x), r"even(?s:.*)19"),
        (lambda x: H.swiglu(x[0, 0]), "dim"),
        (lambda x: H.swiglu(x, x[:, :18]), r"(?s)(?=.*18)(?=.*19)"),
        (lambda x: H.swiglu(x.long(), x.long()), "Long|int64"),
        (lambda x: H.geglu(x, x, approximate="sigmoid"), r"approximate(?s:.*)sigmoid"),
        (lambda x: gated_linear(x, x, x, None, "relu"), r"activation(?s:.*)relu"),
        (lambda x: gated_linear(x, x, x[:, :18], None, "silu"), "18"),
    ],
    ids=["odd", "scalar", "shapes", "integers", "approximate", "activation", "weight"],
)
def test_bad_arguments(device, call, message):
    with pytest.raises(ARGUMENT_ERRORS, match=message):
        call(torch.randn(5, 19, device=device))


def test_up_on_another_device(cuda):
    with pytest.raises(ARGUMENT_ERRORS, match=r"\bup\b|device"):
        H.swiglu(torch.randn(5, 19, device=cuda), torch.randn(5, 19))
