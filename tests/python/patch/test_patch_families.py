"""Each family, patched, against itself as transformers runs it."""

import copy
import lzma
import math
import os
import runpy
import statistics
from contextlib import nullcontext

import pytest
import torch
from patch_models import (
    FAMILIES,
    assert_agree,
    assert_same_step,
    batch,
    build,
    error,
    ops_called,
    pair,
    patched_copy,
    step,
)
from torch.nn.utils.parametrize import register_parametrization
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import hotops
from hotops.nn import _fast_path
from profiled import op_counts

each_family = pytest.mark.parametrize("family", FAMILIES)


@each_family
@pytest.mark.parametrize(("tied", "attention"), [(True, None), (False, "eager")])
def test_loss_and_gradients_in_float32(family, tied, attention, device):
    plain, patched = pair(family, device, tie_word_embeddings=tied, attn_implementation=attention)
    assert (patched.lm_head.weight is patched.get_input_embeddings().weight) == tied
    assert_same_step(patched, plain, batch(device))


@each_family
@pytest.mark.parametrize(
    ("weights", "autocast"),
    [(torch.float32, True), (torch.bfloat16, True), (torch.bfloat16, False)],
    ids=["float32-autocast", "bfloat16-autocast", "bfloat16"],
)
def test_bfloat16_is_as_accurate_as_the_plain_model(family, weights, autocast, device):
    plain = build(family, device).to(weights)
    inputs = batch(device, rows=8, length=24)
    exact = step(copy.deepcopy(plain).double(), inputs)
    ours, theirs = step(patched_copy(plain), inputs, autocast), step(plain, inputs, autocast)
    errors = {name: error(theirs[name], exact[name]) for name in exact}
    typical = statistics.median(errors.values())
    for name in exact:
        assert ours[name].dtype == theirs[name].dtype, name
        # The plain model can be lucky in a gain of 16 numbers, and more so in the loss.
        limit = 2**-10 if name == "loss" else 2 * max(errors[name], typical)
        assert error(ours[name], exact[name]) < limit < 0.5, name


@each_family
def test_every_part_is_swapped_and_runs(family, device):
    model = build(family, device)
    assert hotops.patch(model).left_alone == {}
    inputs = batch(device)
    called = ops_called(lambda: model(**inputs))
    if family == "gpt2":
        assert called >= {"add_layer_norm", "gelu"}
    else:
        assert called >= {"rms_norm", "_gated_forward"}
        assert called & {"_rotary", "_norm_rotary_forward"}
    assert called >= {"sublayer", "linear_cross_entropy"}


def test_the_backward_pass_makes_a_normed_input_again(device):
    model = patched_copy(build("phi3", device))  # Its layers are not fused whole.
    norms = op_counts(model(**batch(device)).loss.backward)["hotops::_norm_forward"]
    assert norms == len(model.model.layers)  # Attention has one projection, which is torch's.


@pytest.mark.parametrize("reader", ["self_attn", "mlp"])
def test_a_hook_may_change_a_normed_input_behind_autograds_back(reader):
    def change(module, args, kwargs):
        (args[0] if args else kwargs["hidden_states"]).data.add_(1)

    plain, patched = pair("llama")
    for model in (plain, patched):
        getattr(model.model.layers[0], reader).register_forward_pre_hook(change, with_kwargs=True)
    assert_same_step(patched, plain, batch())


def test_a_wrapper_may_change_a_normed_input_behind_autograds_back():
    class Quantising(torch.nn.Sequential):
        def forward(self, x):
            x.data.sign_()
            return self[0](x)

    plain, patched = pair("llama")
    for model in (plain, patched):
        model.model.layers[0].mlp = Quantising(model.model.layers[0].mlp)
    assert_same_step(patched, plain, batch())


def _step_with_a_change(model, inputs, change, autocast):
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        loss = model(**inputs).loss
    for module in model.modules():
        change(module)
    loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def _assign_every_parameter(module):
    for parameter in module.parameters(recurse=False):
        parameter.data = 1.5 * parameter.data


def _scale_norms_in_place(module):
    if type(module).__name__.endswith("Norm"):
        module.weight.data.mul_(1.5)


@pytest.mark.parametrize("family", ["gemma3_text", "llama", "phi3", "qwen3"])
@pytest.mark.parametrize("change", [_assign_every_parameter, _scale_norms_in_place])
@pytest.mark.parametrize("autocast", [False, True])
def test_weights_may_change_before_the_backward_pass(family, change, autocast, device):
    inputs = batch(device)
    theirs, ours = (
        _step_with_a_change(model, inputs, change, autocast)
        for model in pair(family, device, num_hidden_layers=1)
    )
    for name in theirs:
        assert error(ours[name], theirs[name]) < (0.1 if autocast else 2e-5), name


def test_gpt2s_matmuls_keep_the_weights_of_the_forward_pass(device):
    def assign(module):
        if not isinstance(module, torch.nn.LayerNorm):
            _assign_every_parameter(module)

    (plain, patched), inputs = pair("gpt2", device, num_hidden_layers=1), batch(device)
    expected = _step_with_a_change(plain, inputs, lambda _: None, False)
    assert_agree(_step_with_a_change(patched, inputs, assign, False), expected)


def test_a_norm_with_a_random_weight_is_not_run_again():
    inputs = batch()

    def gradients(model, hooked):
        layer = model.model.layers[0]
        register_parametrization(layer.input_layernorm, "weight", torch.nn.Dropout(0.3))
        if hooked:  # Then the projections keep their input.
            layer.self_attn.register_forward_hook(lambda *_: None)
        torch.manual_seed(0)
        model(**inputs).loss.backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    plain = build("llama")
    assert_agree(gradients(patched_copy(plain), False), gradients(patched_copy(plain), True))


def test_a_captured_input_holds_nothing_else():
    model = patched_copy(build("llama"))
    captured = []
    model.model.layers[0].mlp.up_proj.register_forward_pre_hook(lambda _, x: captured.extend(x))
    model(**batch())
    assert [vars(x) for x in captured] == [{}]


def test_norms_compile_with_dynamic_sizes_on_both_sides_of_a_checkpoint():
    plain, patched = (model.model for model in pair("llama", num_hidden_layers=1))

    def normalize(model, x):
        inner = model.layers[0].input_layernorm
        return model.norm(torch.utils.checkpoint.checkpoint(inner, x, use_reentrant=False))

    compiled = torch.compile(normalize, backend="aot_eager", fullgraph=True, dynamic=True)
    x = torch.randn(3, 32)
    torch.testing.assert_close(compiled(patched, x), normalize(plain, x))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_compiled_autograd(family):
    inputs = batch()
    plain, patched = pair(family)
    plain(**inputs).loss.backward()
    loss = patched(**inputs).loss
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert_agree(*({name: p.grad for name, p in m.named_parameters()} for m in (patched, plain)))


@each_family
def test_partly_frozen_projections(family, device):
    plain, patched = pair(family, device)
    for model in (plain, patched):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not name.endswith(("k_proj.weight", "up_proj.weight", "bias")))
    assert_same_step(patched, plain, batch(device))


@pytest.mark.parametrize("name", ["sdpa", "recording"])
def test_a_registered_attention_function_gets_the_module_itself(name, monkeypatch):
    seen = []
    sdpa = AttentionInterface()["sdpa"]

    def attend(module, *args, **kwargs):
        seen.append(module)
        return sdpa(module, *args, **kwargs)

    monkeypatch.setitem(AttentionInterface._global_mapping, name, attend)
    model = patched_copy(build("llama", attn_implementation=name))
    model(**batch())
    assert seen == [layer.self_attn for layer in model.model.layers]


def test_a_parametrized_weight_is_computed_once_a_call():
    plain = build("gpt2")
    torch.nn.utils.parametrizations.spectral_norm(plain.transformer.h[0].mlp.c_fc)
    assert_same_step(patched_copy(plain), plain, batch())


def test_a_replaced_linear_forward_is_used(monkeypatch):
    plain = build("llama")
    patched = patched_copy(plain, keep_logits=True)
    stock = torch.nn.Linear.forward
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda layer, x: stock(layer, x) / 2)
    assert_same_step(patched, plain, batch())


def test_a_linear_forward_replaced_before_the_import_is_noticed(monkeypatch):
    layer = torch.nn.Linear(2, 2)
    assert runpy.run_path(_fast_path.__file__)["linear_parameters"](layer)
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda layer, x: x)
    assert not runpy.run_path(_fast_path.__file__)["linear_parameters"](layer)


@pytest.mark.parametrize("family", ["gemma3_text", "gpt2"])
@pytest.mark.parametrize("hooked_pass", ["forward", "backward"])
def test_a_hook_may_be_there_for_one_run_of_a_checkpoint(family, hooked_pass):
    plain, patched = pair(family, num_hidden_layers=1)
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    inputs = batch()
    expected = step(plain, inputs)
    registers = [module.register_forward_hook for module in patched.modules()]
    for register in [*registers, torch.nn.modules.module.register_module_forward_hook]:
        patched.zero_grad()
        with register(lambda *_: None) if hooked_pass == "forward" else nullcontext():
            loss = patched(**inputs).loss
        with register(lambda *_: None) if hooked_pass == "backward" else nullcontext():
            loss.backward()
        gradients = {name: parameter.grad for name, parameter in patched.named_parameters()}
        assert_agree(gradients | {"loss": loss}, expected)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_functionalize(family):
    ids = batch()["input_ids"]
    theirs, ours = (
        torch.func.functionalize(lambda ids, model=model: model(ids, use_cache=False).logits)(ids)
        for model in pair(family)
    )
    torch.testing.assert_close(ours, theirs)


@each_family
def test_generate_with_a_cache(family, device):
    plain, patched = pair(family, device)
    inputs = batch(device)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    prompt = {"input_ids": inputs["input_ids"], "attention_mask": inputs["attention_mask"].flip(1)}
    ours, theirs = (model.eval().generate(**prompt, **options) for model in (patched, plain))
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits)


@each_family
@pytest.mark.parametrize("autocast", [False, True])
def test_hidden_states_keep_their_values_and_dtype(family, autocast, device):
    plain, patched = pair(family, device)
    inputs = batch(device)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        ours, theirs = (m(**inputs, output_hidden_states=True) for m in (patched, plain))
    assert list(ours) == list(theirs)
    assert len(ours.hidden_states) == 3
    for actual, expected in zip(ours.hidden_states, theirs.hidden_states, strict=True):
        assert actual.dtype == expected.dtype
        assert error(actual, expected) < (0.03 if autocast else 1e-5)


@each_family
def test_compiles_whole(family, device):
    torch.compiler.reset()
    plain, patched = pair(family, device, num_hidden_layers=1)
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    inputs = batch(device)
    compiled = torch.compile(patched, backend=backend, fullgraph=True)
    assert_agree(step(compiled, inputs), step(plain, inputs))
    (code,) = graphs
    assert "hotops.linear_cross_entropy" in code
    assert ("hotops.apply_rotary" in code) == (family != "gpt2")


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


@each_family
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no trace")
def test_jit_trace(family):
    plain, patched = (Logits(model).eval() for model in pair(family))
    traced = torch.jit.trace(patched, batch()["input_ids"])
    ids = batch()["input_ids"]
    torch.testing.assert_close(traced(ids), plain(ids))


@pytest.mark.parametrize("activation", ["gelu", "gelu_new", "swish", "relu"])
def test_other_activations(activation, device):
    plain, patched = pair("llama", device, hidden_act=activation)
    assert_same_step(patched, plain, batch(device))


def test_gpt2_with_cross_attention(device):
    plain, patched = pair("gpt2", device, add_cross_attention=True)
    encoded = torch.randn(3, 5, 32, device=device)
    assert_same_step(patched, plain, batch(device) | {"encoder_hidden_states": encoded})


def test_packed_rows_have_positions_of_their_own(device):
    plain, patched = pair("llama", device)
    inputs = batch(device)
    del inputs["attention_mask"]
    positions = torch.arange(13) % torch.tensor([[13], [5], [7]])
    assert_same_step(patched, plain, inputs | {"position_ids": positions.to(device)})


def test_float32_norms_in_a_bfloat16_model(device):
    plain = build("qwen3", device).bfloat16()
    for name, module in plain.named_modules():
        if name.endswith("norm"):
            module.float()
    inputs = batch(device)
    ours, theirs = step(patched_copy(plain), inputs, True), step(plain, inputs, True)
    for name in theirs:
        assert ours[name].dtype == theirs[name].dtype, name
        assert error(ours[name], theirs[name]) < 0.1, name


def test_norm_of_transposed_heads_keeps_their_memory_order(device):
    models = pair("gemma3_text", device)
    heads = torch.randn(2, 7, 4, 16, device=device).transpose(1, 2)
    theirs, ours = (model.model.layers[0].self_attn.q_norm(heads) for model in models)
    torch.testing.assert_close(ours, theirs)
    assert ours.stride() == heads.stride()


@pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="downloads GPT-2")
def test_pretrained_gpt2_has_the_same_perplexity(data_dir, device):
    name = "openai-community/gpt2"
    with lzma.open(data_dir / "text/english.txt.xz", "rt", encoding="utf-8") as file:
        text = file.read(12_000)
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    rows = ids[0, :2048].view(4, 1, 512).to(device)
    model = AutoModelForCausalLM.from_pretrained(name, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    model.to(device).requires_grad_(False)

    def perplexity():
        return math.exp(sum(model(row, labels=row).loss.item() for row in rows) / len(rows))

    plain = perplexity()
    hotops.patch(model)
    with_logits = perplexity()
    model.train()
    fused = perplexity()
    print(f"perplexity: plain {plain:.5f}, patched {with_logits:.5f}, fused loss {fused:.5f}")
    assert "linear_cross_entropy" in ops_called(
        lambda: model(ids[:, :4].to(device), labels=rows[0, :, :4])
    )
    assert 10 < plain < 60
    assert with_logits == pytest.approx(plain, rel=1e-4)
    assert fused == pytest.approx(plain, rel=1e-4)
