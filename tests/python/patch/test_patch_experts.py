"""transformers' expert modules on hotops's op, against the plain ones."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from patch_models import assert_agree, assert_same_step, error, ops_called, patched_copy, step
from peft import LoraConfig, get_peft_model
from ragged_batches import padded_batch
from tiny_models import VOCAB, tiny_model
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers import MixtralConfig
from transformers.integrations import moe

import hotops
from profiled import op_counts

DEFAULT = "auto" if "auto" in moe.ALL_EXPERTS_FUNCTIONS else "grouped_mm"


def batch(device="cpu", length=11):
    ids = torch.randint(3, VOCAB, (3, length), device=device)
    return {"input_ids": ids, "labels": ids.clone(), "use_cache": False}


def fused_calls(function):
    return op_counts(function)["hotops::moe"]


def assert_fused_and_right(patched, plain, inputs, calls=2):
    results = {}
    assert fused_calls(lambda: results.update(step(patched, inputs))) == calls
    assert_agree(results, step(plain, inputs))


@pytest.mark.parametrize(
    ("model_type", "settings", "calls"),
    [
        ("qwen3_moe", {}, 2),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5}, 2),
        ("deepseek_v3", {}, 1),
        ("gpt_oss", {"swiglu_limit": 0.5}, 2),
    ],
)
def test_a_step_equals_the_plain_models(device, model_type, settings, calls):
    plain = tiny_model(model_type, **settings).to(device)
    assert_fused_and_right(patched_copy(plain), plain, batch(device), calls)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
def test_16_bits_are_as_accurate_as_transformers_own_loop(device, model_type, weights):
    model = tiny_model(model_type).to(device, weights)
    model.set_experts_implementation("eager")
    plain = model.model.layers[1].mlp.experts
    patched = copy.deepcopy(plain)
    patched.config._experts_implementation = DEFAULT
    assert hotops.patch(patched).swapped
    x, ids, scores = routed(device, width=64, tokens=99)

    def results(experts, dtype, autocast):
        inputs = x.to(weights).to(dtype).clone().requires_grad_(), scores.clone().requires_grad_()
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            output = experts(inputs[0], ids, inputs[1])
        return output, *torch.autograd.grad(output.square().sum(), [*inputs, *experts.parameters()])

    exact = results(copy.deepcopy(plain).double(), torch.float64, False)
    ours, theirs = (results(each, weights, weights == torch.float32) for each in (patched, plain))
    for actual, torchs, expected in zip(ours, theirs, exact, strict=True):
        assert actual.dtype == torchs.dtype
        assert error(actual, expected) < 2 * error(torchs, expected) < 0.1


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(device, use_reentrant):
    plain = tiny_model("qwen3_moe").to(device)
    patched = patched_copy(plain)
    patched.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_fused_and_right(patched, plain, batch(device), calls=4)


def test_frozen_experts_skip_their_gradients_matmuls():
    plain, inputs = tiny_model("qwen3_moe"), batch("cpu")
    for layer in plain.model.layers:
        layer.mlp.experts.requires_grad_(False)
    patched = patched_copy(plain)
    assert_fused_and_right(patched, plain, inputs)
    assert op_counts(lambda: step(patched, inputs))["aten::_grouped_mm"] == 2 * 4


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("patch_first", [False, True])
def test_lora_on_the_experts(device, model_type, patch_first):
    def adapted(model):
        torch.manual_seed(1)
        targets = ["experts.gate_up_proj", "experts.down_proj"]
        options = {"target_modules": ["q_proj"], "target_parameters": targets}
        return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, **options))

    base = tiny_model(model_type).to(device)
    patched = (
        adapted(patched_copy(base)) if patch_first else patched_copy(adapted(copy.deepcopy(base)))
    )
    plain, inputs = adapted(base), batch(device)
    assert_fused_and_right(patched, plain, inputs)
    patched.gradient_checkpointing_enable()
    assert_fused_and_right(patched, plain, inputs, calls=4)


def test_padding_never_reaches_the_experts(device):
    plain, inputs = tiny_model("qwen3_moe").to(device), padded_batch("right", device)
    patched, rows = patched_copy(plain), []
    assert_fused_and_right(patched, plain, inputs)
    with torch.profiler.profile(record_shapes=True) as profile:
        patched(**inputs)
    rows = [each.input_shapes[0][0] for each in profile.events() if each.name == "hotops::moe"]
    assert len(rows) == 2 and max(rows) < inputs["input_ids"].numel()


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_one_compilation_serves_all_lengths(device, model_type):
    torch.compiler.reset()
    plain = tiny_model(model_type).to(device).model.layers[0].mlp
    compiled = torch.compile(patched_copy(plain), backend="aot_eager", fullgraph=True, dynamic=True)

    def results(mlp, x):
        output = torch.utils._pytree.tree_leaves(mlp(x))[0]
        return output, *torch.autograd.grad(output.square().sum(), [x, *mlp.parameters()])

    for length, stance in [(11, "default"), (13, "fail_on_recompile")]:
        x = torch.randn(3, length, 64, device=device, requires_grad=True)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(
                results(compiled, x), results(plain, x), rtol=1e-4, atol=1e-4
            )
    assert "_moe_backward" in ops_called(lambda: results(compiled, x))


def test_generation(device):
    plain = tiny_model("qwen3_moe").to(device).eval()
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    ids = batch(device)["input_ids"]
    ours, theirs = (model.generate(ids, **options) for model in (patched_copy(plain), plain))
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-4)


def test_a_pickle_stays_patched():
    plain, file = tiny_model("gpt_oss"), io.BytesIO()
    torch.save(patched_copy(plain), file)
    file.seek(0)
    assert_fused_and_right(torch.load(file, weights_only=False), plain, batch())


def test_a_chosen_implementation_stays():
    plain, inputs = tiny_model("mixtral"), batch()
    patched = patched_copy(plain)
    for name in {"eager", "batched_mm", "grouped_mm"} - {DEFAULT}:
        patched.set_experts_implementation(name)
        assert fused_calls(lambda: patched(**inputs)) == 0
        remark = hotops.patch(copy.deepcopy(patched)).left_alone["model.layers.0.mlp.experts"]
        assert remark == f"MixtralExperts: its experts implementation is '{name}'"
    patched.set_experts_implementation(DEFAULT)
    assert_same_step(patched, plain, inputs)
    assert fused_calls(lambda: patched(**inputs)) == 2


def routed(device="cpu", width=16, tokens=9):
    x = torch.randn(tokens, width, device=device)
    scores, ids = torch.rand(tokens, 4, device=device).topk(2)
    return x, ids, scores


def experts_with(gate=None, act_fn=F.silu, **flags):
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn, self.limit = 4, act_fn, 0.5
            first, width = ("gate_up_proj", 16) if flags.get("has_gate", True) else ("up_proj", 8)
            for name, shape in {first: (width, 16), "down_proj": (16, 8)}.items():
                stored = shape[::-1] if flags.get("is_transposed") else shape
                setattr(self, name, nn.Parameter(torch.randn(4, *stored) / 4))
                setattr(self, f"{name}_bias", nn.Parameter(torch.randn(4, shape[0])))

    if gate is not None:
        Experts._apply_gate = gate
    config = MixtralConfig(experts_implementation=DEFAULT)
    return moe.use_experts_implementation(Experts, **flags)(config)


def _clamped_before(self, x):
    gate, up = x.chunk(2, dim=-1)
    return up.clamp(-self.limit, self.limit) * self.act_fn(torch.clamp(gate, max=self.limit))


def _clamped_after(self, x):
    gate, up = x.chunk(2, dim=-1)
    return self.act_fn(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)


def _clamped_both_ways(self, x):
    gate, up = (each.clamp(-self.limit, self.limit) for each in x.chunk(2, dim=-1))
    return self.act_fn(gate) * up


def _in_float32(self, x):
    gate, up = x.float().chunk(2, dim=-1)
    return (self.act_fn(gate) * up).to(x.dtype)


def _up_first(self, x):
    up, gate = x.chunk(2, dim=-1)
    return self.act_fn(gate) * up


MATCHES = {
    "a function": {},
    "a child": {"act_fn": nn.GELU("tanh"), "is_transposed": True},
    "ungated": {"act_fn": nn.GELU(), "has_gate": False, "has_bias": True},
    "clamped": {"gate": _clamped_before},
    "in float32": {"gate": _in_float32},
    "interleaved": {"gate": lambda self, x: F.gelu(x[:, 0::2]) * (0.5 + x[:, 1::2])},
    "a sigmoid": {"act_fn": lambda x: x * (1.702 * x).sigmoid()},
}
NEAR_MISSES = {
    "clamped after": {"gate": _clamped_after},
    "clamped both ways": {"gate": _clamped_both_ways},
    "up first": {"gate": _up_first},
    "odd columns first": {"gate": lambda self, x: F.silu(x[..., 1::2]) * x[..., ::2]},
    "scaled": {"act_fn": lambda x: 2 * F.silu(x)},
    "another child": {"act_fn": nn.Tanh()},
    "dropout": {"act_fn": lambda x: F.dropout(F.silu(x))},
}


@pytest.mark.parametrize("name", MATCHES)
def test_code_that_matches(name):
    plain, inputs = experts_with(**MATCHES[name]), routed()
    patched = patched_copy(plain)
    assert fused_calls(lambda: patched(*inputs)) == 1
    torch.testing.assert_close(patched(*inputs), plain(*inputs))


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_code_that_nearly_matches(name):
    report = hotops.patch(experts_with(**NEAR_MISSES[name]))
    assert "" in report.left_alone and "" not in report.swapped


def test_a_flag_that_hotops_does_not_know(monkeypatch):
    experts = experts_with()
    experts.has_surprise = True
    monkeypatch.setattr(moe, "use_experts_implementation", lambda has_surprise=False: None)
    assert (
        hotops.patch(experts).left_alone[""] == "Experts: hotops has no experts with has_surprise"
    )


def _doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


CHANGES = {
    "limit": lambda experts, _: setattr(experts, "limit", 0.25),
    "flag": lambda experts, _: setattr(experts, "has_bias", True),
    "child": lambda experts, _: setattr(experts, "act_fn", nn.GELU()),
    "hook": lambda experts, _: experts.act_fn.register_forward_hook(lambda *call: 2 * call[2]),
    "gate": lambda experts, _: setattr(experts, "_apply_gate", _doubled(experts._apply_gate)),
    "matmul": lambda _, patch: patch.setattr(moe, "_grouped_mm", _doubled(moe._grouped_mm)),
    "registered": lambda _, patch: patch.setitem(
        moe.ALL_EXPERTS_FUNCTIONS._local_mapping, DEFAULT, _doubled(moe.grouped_mm_experts_forward)
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_takes_effect(change, monkeypatch):
    experts, inputs = experts_with(_clamped_before, nn.SiLU()), routed()
    assert "" in hotops.patch(experts).swapped
    before = experts(*inputs)
    CHANGES[change](experts, monkeypatch)
    after = experts(*inputs)
    assert not torch.allclose(after, before)
    hotops.patch(experts)
    patched_again = experts(*inputs)
    hotops.unpatch(experts)
    torch.testing.assert_close([after, patched_again], [experts(*inputs)] * 2)


def test_other_calls():
    plain = experts_with().bfloat16()
    patched, (x, ids, scores) = patched_copy(plain), routed()
    named = {"top_k_weights": scores, "top_k_index": ids}
    assert fused_calls(lambda: patched(x, **named)) == 1
    torch.testing.assert_close(patched(x, **named), plain(x, **named), rtol=0.02, atol=0.02)
    with FlopCounterMode(display=False):
        assert fused_calls(lambda: patched(x, ids, scores)) == 0


def test_the_id_of_an_expert_on_another_rank(device):
    plain = experts_with(has_bias=True).to(device)
    plain._is_expert_parallel = True
    x, ids, scores = routed(device)
    ids[::2, 0], scores[::2, 0] = 4, 0

    def results(experts, chosen):
        inputs = x.clone().requires_grad_(), scores.clone().requires_grad_()
        output = experts(inputs[0], chosen, inputs[1] * (ids < 4))
        return output, *torch.autograd.grad(output.square().sum(), [*inputs, *experts.parameters()])

    # Older versions of transformers can't look up that id's bias.
    torch.testing.assert_close(results(patched_copy(plain), ids), results(plain, ids % 4))


@pytest.mark.parametrize(
    ("weights", "autocast", "tokens"),
    [(torch.bfloat16, torch.float16, 9), (torch.float32, torch.bfloat16, 1)],
    ids=str,
)
def test_weights_are_not_cast_where_that_would_harm(device, weights, autocast, tokens):
    plain = experts_with().to(device, weights)
    patched = patched_copy(plain)
    x, ids, scores = routed(device, tokens=tokens)
    inputs = (x * 1e5).to(weights), ids, scores
    with torch.no_grad(), torch.autocast(device, autocast):
        assert fused_calls(lambda: patched(*inputs)) == 0
        assert torch.equal(patched(*inputs), plain(*inputs))
