"""Every op under torch.library.opcheck and torch.compile."""

import copy

import pytest
import torch
from nn_cases import each_op, expert_inputs, linear_layer, targets, weight_and_bias
from nn_oracle import assert_matches, assert_same_bits, evaluate

import hotops.nn
from hotops.nn import functional as H

ops = torch.ops.hotops


def trained(*tensors):
    return [x.detach().requires_grad_() for x in tensors]


def _moe_call(x):
    """The first weight is stored transposed, and the second is frozen."""
    gate_up, down, ids, weights, _, bias = expert_inputs(x.detach())
    gate_up, weights, bias = trained(gate_up.mT.contiguous().mT, weights.float(), bias)
    return x, gate_up, down, ids, weights, None, bias, "silu", True, True, 1.5, 1.702, 1.0


# Each op, and a function that makes its arguments from a 7 by 19 matrix.
RAW_CALLS = {
    "layer_norm": (ops.layer_norm, lambda x: (x, [19], *weight_and_bias(x))),
    "layer_norm_bare": (ops.layer_norm, lambda x: (x, [19], None, None, 1e-3, torch.float32)),
    "rms_norm": (ops.rms_norm, lambda x: (x, [19], *trained(x[0].float()), None, 1.0)),
    "add_layer_norm": (
        ops.add_layer_norm,
        lambda x: (x, *trained(x.float()), [19], *trained(*weight_and_bias(x, torch.float32))),
    ),
    "add_rms_norm": (ops.add_rms_norm, lambda x: (x, *trained(2 * x), [19])),
    "rotary": (
        ops.apply_rotary,
        lambda x: (
            *trained(x[None, None], torch.stack([x, x, x], 1)[None].transpose(1, 2)),
            *torch.randn(2, 7, 16, device=x.device),
        ),
    ),
    "swiglu": (ops.swiglu, lambda x: (x, *trained(2 * x))),
    "geglu_halves": (ops.geglu, lambda x: (*trained(x[:, :18]), None, "tanh")),
    "gated_linear": (
        ops._gated_linear,
        lambda x: (x, *trained(2 * x, *linear_layer(x, 5)), "silu"),
    ),
    "forking_norm": (
        ops._forking_norm,
        lambda x: (x, [19], *trained(*weight_and_bias(x)), True, 1e-5, 0.0, None),
    ),
    "linear_cross_entropy": (
        ops.linear_cross_entropy,
        lambda x: (x, *trained(linear_layer(x, 19, torch.float32)[0]), targets(x)),
    ),
    "linear_log_probs": (
        ops.linear_log_probs,
        lambda x: (x, *trained(linear_layer(x, 19, torch.float32)[0]), targets(x)),
    ),
    "linear_log_probs_sum": (
        ops.linear_log_probs,
        lambda x: (
            x,
            linear_layer(x, 19)[0],
            targets(x),
            None,
            "sum",
            0.7,
            4.0,
            2.0,
            -100,
            True,
            True,
        ),
    ),
    "linear_kl_div": (
        ops.linear_kl_div,
        lambda x: (x, *trained(linear_layer(x, 19)[0]), x.detach(), linear_layer(x, 19)[0]),
    ),
    "moe": (ops.moe, _moe_call),
    "softmax": (ops.softmax, lambda x: (x, 0, torch.float32)),
    "causal_softmax": (ops.softmax, lambda x: (x, -1, None, True, 0.5)),
    "dropout": (ops.dropout, lambda x: (x, 0.25, torch.tensor([7], device=x.device))),
    "gelu": (ops.gelu, lambda x: (x, "tanh")),
    "cross_entropy": (ops.cross_entropy, lambda x: (x, targets(x))),
    "cross_entropy_extras": (
        ops.cross_entropy,
        lambda x: (x, targets(x), x.new_ones(19), "none", -100, 0.1, 0.01, 4.0),
    ),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # The on-disk caches don't know that hotops was rebuilt.
    with (
        torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


@pytest.mark.parametrize("name", RAW_CALLS)
@pytest.mark.parametrize("transposed", [False, True])
def test_opcheck(device, name, transposed):
    op, arguments_for = RAW_CALLS[name]
    x = torch.randn(19, 7, device=device, dtype=torch.bfloat16).t()
    x = (x if transposed else x.contiguous()).requires_grad_()
    results = torch.library.opcheck(op.default, arguments_for(x))
    assert set(results.values()) == {"SUCCESS"}


def test_only_the_overwriting_loss_declares_a_write():
    assert not any(op.default._schema.is_mutable for op, _ in RAW_CALLS.values())
    arguments = ops.cross_entropy_overwrite.default._schema.arguments
    assert [argument.name for argument in arguments if argument.is_write] == ["input"]


@each_op
def test_one_compilation_serves_all_sizes(device, op):
    compiled = torch.compile(op.ours, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_matches(compiled, op.reference, *op.random_inputs((5, 19), device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in [(2, 8), (9, 9), (33, 769), (2, 50257)]:
            assert_matches(compiled, op.reference, *op.random_inputs(shape, device))


def test_one_compilation_serves_the_overwriting_loss(device):
    def loss(x, target, overwrite_logits=True):
        return H.cross_entropy(2 * x, target, overwrite_logits=overwrite_logits) / 3

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape, stance in [((5, 19), "default"), ((33, 769), "fail_on_recompile")]:
        x = torch.randn(shape, device=device)
        with torch.compiler.set_stance(stance):
            assert_matches(
                compiled,
                lambda x, t: torch.nn.functional.cross_entropy(2 * x, t) / 3,
                x,
                targets(x),
            )


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_identical_dropout_calls_get_distinct_masks(device, backend):
    compiled = torch.compile(
        lambda x: torch.stack([H.dropout(x, 0.5), H.dropout(x, 0.5)]),
        backend=backend,
        fullgraph=True,
    )
    x = torch.ones(999, device=device)
    output, gradient = evaluate(compiled, [x], torch.ones(2, 999, device=device))
    later, _ = evaluate(compiled, [x], torch.ones(2, 999, device=device))
    assert not torch.equal(output[0], output[1])
    assert not torch.equal(output, later)
    assert_same_bits(gradient, output.sum(0))


def test_one_compilation_serves_all_positions(device):
    rotary = hotops.nn.RotaryEmbedding(8, interleaved=True)
    compiled = torch.compile(rotary, backend="aot_eager", fullgraph=True, dynamic=True)
    for (batch, seq), stance in [((3, 7), "default"), ((2, 19), "fail_on_recompile")]:
        q, k = (torch.randn(batch, heads, seq, 12, device=device) for heads in (4, 1))
        positions = torch.randint(19, (batch, seq), device=device)
        with torch.compiler.set_stance(stance):
            outputs = compiled(q, k, positions)
        torch.testing.assert_close(outputs, rotary(q, k, positions))


class TinyLlama(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = hotops.nn.RMSNorm(24, weight_offset=1.0)
        self.qkv = torch.nn.Linear(24, 4 * 12)
        self.rotary = hotops.nn.RotaryEmbedding(8)
        self.gate_up = torch.nn.Linear(24, 2 * 24)
        self.swiglu = hotops.nn.SwiGLU()
        self.loss = hotops.nn.LinearCrossEntropyLoss(24, 111, bias=True, z_loss=0.01)

    def forward(self, x, target):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (4, 12)).transpose(1, 2).split([2, 1, 1], 1)
        q, k = self.rotary(q, k)
        attended = ((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2)
        normed, x = H.add_rms_norm(attended, x, [24])
        return self.loss(x + self.swiglu(self.gate_up(normed)), target) / 3


class TinyModel(torch.nn.Module):
    def __init__(self, overwrite_logits):
        super().__init__()
        self.norm = hotops.nn.LayerNorm(24)
        self.softmax = hotops.nn.Softmax(is_causal=True, scale=0.2)
        self.gelu = hotops.nn.GELU()
        self.head = torch.nn.Linear(24, 111)
        self.loss = hotops.nn.CrossEntropyLoss(z_loss=0.01, overwrite_logits=overwrite_logits)

    def forward(self, x, target):
        x = self.norm(x)
        x = self.gelu(self.softmax(x @ x.mT) @ x)
        return self.loss(self.head(x).flatten(0, 1), target.flatten()) / 3


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("overwrite_logits", [False, True])
def test_compiled_modules_match_eager(device, backend, overwrite_logits):
    model = TinyModel(overwrite_logits).to(device)
    eager = copy.deepcopy(model)
    eager.loss = hotops.nn.CrossEntropyLoss(z_loss=0.01)
    assert_compiled_matches(model, eager, device, backend)


def test_compiled_llama_modules_match_eager(device):
    model = TinyLlama().to(device)
    assert_compiled_matches(model, copy.deepcopy(model), device, "inductor")


def assert_compiled_matches(model, eager, device, backend):
    model.compile(backend=backend, fullgraph=True, dynamic=True)
    for shape, stance in [((3, 7), "default"), ((2, 19), "fail_on_recompile")]:
        x, target = torch.randn(*shape, 24, device=device), torch.randint(111, shape, device=device)
        with torch.compiler.set_stance(stance):
            loss = model(x, target)
        expected = eager(x, target)
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(
            torch.autograd.grad(loss, list(model.parameters())),
            torch.autograd.grad(expected, list(eager.parameters())),
            rtol=1e-4,
            atol=1e-6,
        )
