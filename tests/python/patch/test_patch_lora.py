"""PEFT's LoRA in a patched model, against PEFT's own code."""

import copy
import pickle
import sys

import peft
import pytest
import torch
from patch_models import assert_agree, assert_same_step, batch, build, error, step
from torch import nn

import hotops
from profiled import op_counts, op_names

OPTIONS = {
    "plain": {},
    "rslora": {"use_rslora": True, "r": 3},
    "biases": {"bias": "all", "lora_bias": True},
    "subset": {"target_modules": ["q_proj", "v_proj", "down_proj"]},
    "other subset": {"target_modules": ["k_proj", "o_proj", "up_proj"], "layers_to_transform": [1]},
    "patterns": {"rank_pattern": {"k_proj": 2, "up_proj": 24}, "alpha_pattern": {"v_proj": 50}},
}


def config(**options):
    usual = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig(**usual | options)


def adapted_pair(family="llama", device="cpu", dtype=None, patch_first=False, **options):
    base = build(family, device, use_cache=False).to(dtype)
    models = []
    for is_patched in (False, True):
        model = copy.deepcopy(base)
        if is_patched and patch_first:
            hotops.patch(model)
        torch.manual_seed(1)
        models.append(peft.get_peft_model(model, config(**options)))
        if is_patched and not patch_first:
            hotops.patch(models[-1])
    return models


def full_batch(device="cpu"):
    ids = batch(device)["input_ids"]
    return {"input_ids": ids, "labels": ids}


def lora_calls(model, inputs):
    """How often PEFT's forward, or any other code, calls an adapter's A."""
    weights = {id(p) for name, p in model.named_parameters() if "lora_A" in name}
    calls = []

    def count(frame, event, _):
        if event == "call" and frame.f_code is nn.Linear.forward.__code__:
            calls.append(id(frame.f_locals["self"].weight) in weights)

    sys.setprofile(count)
    try:
        model(**inputs)
    finally:
        sys.setprofile(None)
    return sum(calls)


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize("patch_first", [False, True], ids=["peft-first", "patch-first"])
@pytest.mark.parametrize("name", OPTIONS)
def test_options(device, name, patch_first):
    plain, patched = adapted_pair("llama", device, None, patch_first, **OPTIONS[name])
    inputs = batch(device)
    assert_same_step(patched, plain, inputs)
    assert lora_calls(patched, inputs) == 0 < lora_calls(plain, inputs)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("patch_first", [False, True], ids=["peft-first", "patch-first"])
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "phi3", "gpt2"])
def test_families(device, family, patch_first):
    plain, patched = adapted_pair(family, device, None, patch_first)
    assert_same_step(patched, plain, batch(device))
    if family != "gpt2" or not patch_first:
        assert lora_calls(patched, full_batch(device)) == 0


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("adapter_dtype", [torch.float32, torch.bfloat16])
def test_16_bit_models_are_as_accurate_as_under_peft(device, adapter_dtype, autocast):
    plain, patched = adapted_pair("qwen3", device, torch.bfloat16)
    for model in (plain, patched):
        for parameter in model.parameters():
            parameter.data = parameter.data.to(adapter_dtype if parameter.requires_grad else None)
    inputs = full_batch(device)
    exact = step(copy.deepcopy(plain).double(), inputs)
    ours, theirs = step(patched, inputs, autocast), step(plain, inputs, autocast)
    names = exact.keys() - {"loss"}
    assert {name: ours[name].dtype for name in names} == dict.fromkeys(names, adapter_dtype)
    our_error, their_error = (sum(error(x[n], exact[n]) for n in names) for x in (ours, theirs))
    assert our_error < 1.5 * their_error < 0.2 * len(names)
    assert lora_calls(patched, inputs) == 0


def test_dropout_draws_a_mask_for_each_layer(device):
    plain, patched = adapted_pair("llama", device, lora_dropout=0.3)
    for module in plain.modules():
        if type(module) is nn.Dropout:  # The same masks, by way of hotops's own dropout.
            module.__class__ = hotops.nn.Dropout
    inputs, results = full_batch(device), []
    for model in (patched, plain, patched):
        torch.manual_seed(len(results) // 2)
        results.append(step(model, inputs))
    assert_agree(*results[:2])
    assert results[2]["loss"] != results[0]["loss"]
    assert lora_calls(patched, inputs) == 0
    torch.testing.assert_close(patched.eval()(**inputs).loss, plain.eval()(**inputs).loss)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_checkpointing_repeats_the_dropout(device, family, reentrant):
    _, model = adapted_pair(family, device, lora_dropout=0.3)
    inputs = batch(device)
    torch.manual_seed(0)
    expected = step(model, inputs)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    torch.manual_seed(0)
    assert_agree(step(model, inputs), expected)


def test_disabled_merged_and_switched_adapters(device):
    models = adapted_pair("llama", device)
    inputs, seen = full_batch(device), []

    def check():
        expected, actual = (model(**inputs).logits for model in models)
        assert error(actual, expected) < 2e-5
        seen.append(expected.sum().item())

    check()
    with models[0].disable_adapter(), models[1].disable_adapter():
        check()
    for model in models:
        model.merge_adapter()
    check()
    with models[0].disable_adapter(), models[1].disable_adapter():  # This unmerges.
        check()
    for model in models:
        torch.manual_seed(2)
        model.add_adapter("other", config(target_modules=["q_proj", "up_proj"]))
        model.set_adapter("other")
    check()
    assert op_counts(lambda: models[1](**inputs))["hotops::sublayer"] == 6
    for model in models:
        model.base_model.set_adapter(["default", "other"])
    check()
    assert len({round(each, 1) for each in seen}) == 4
    mixed = {"input_ids": inputs["input_ids"], "adapter_names": ["default", "__base__", "other"]}
    assert error(*(model.eval()(**mixed).logits for model in models)) < 2e-5
    models = [model.merge_and_unload() for model in models]
    check()


class Quantised(nn.Linear):
    def forward(self, input):
        return nn.functional.linear(input, (self.weight * 16).round() / 16, self.bias)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_quantised_base_keeps_its_matmul(device, autocast):
    plain, patched = adapted_pair("llama", device)
    for model in (plain, patched):
        for name, module in model.named_modules():
            if name.endswith("base_layer"):
                module.__class__ = Quantised
    inputs = full_batch(device)
    ours, theirs = step(patched, inputs, autocast), step(plain, inputs, autocast)
    assert max(error(ours[name], theirs[name]) for name in ours) < (0.15 if autocast else 2e-5)
    assert lora_calls(patched, inputs) == 0


@pytest.mark.parametrize("part", ["", ".base_layer", ".lora_A.default", ".lora_dropout.default"])
def test_hooks_inside_an_adapted_layer_run(part):
    plain, patched = adapted_pair()
    for model in (plain, patched):
        for name in ("self_attn.k_proj", "mlp.down_proj"):
            module = model.get_submodule(f"base_model.model.model.layers.0.{name}{part}")
            module.register_forward_hook(lambda module, args, output: output * 2)
    assert_same_step(patched, plain, full_batch())


@pytest.mark.parametrize(
    ("adapter", "reason"),
    [
        (config(use_dora=True, target_modules=["q_proj"]), "DoraLinearVariant"),
        (peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[]), "only LoRA"),
    ],
)
def test_other_variants_keep_pefts_code_and_are_reported(adapter, reason):
    plain = peft.get_peft_model(build("llama"), adapter)
    patched = copy.deepcopy(plain)
    assert (
        reason
        in hotops.patch(patched).left_alone["base_model.model.model.layers.0.self_attn.q_proj"]
    )
    assert_same_step(patched, plain, batch())


def test_adapters_save_and_load_as_before(tmp_path):
    plain, patched = adapted_pair(patch_first=True)
    for name, model in ("plain", plain), ("patched", patched):
        model.save_pretrained(tmp_path / name)
    files = [(tmp_path / name / "adapter_model.safetensors") for name in ("plain", "patched")]
    assert files[0].read_bytes() == files[1].read_bytes()
    base, inputs = copy.deepcopy(patched).unload(), full_batch()
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "patched", is_trainable=True)
    for model in (loaded, pickle.loads(pickle.dumps(patched))):
        assert_same_step(model, plain, inputs)
        assert lora_calls(model, inputs) == 0
    hotops.unpatch(loaded)
    assert "hotops::sublayer" not in op_names(lambda: loaded(**inputs))
