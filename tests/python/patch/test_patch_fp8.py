"""`hotops.patch(model, fp8=True)`: which layers it picks, and that they use FP8 on every route."""

import copy
import pickle
from functools import partial

import pytest
import torch
from patch_models import FAMILIES, batch, build, error, patched_copy, step
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

import fp8_reference
import hotops
from hotops._patch._rules import fp8

IN_FP8 = "matmuls in FP8"


@pytest.fixture
def small_layers_too(monkeypatch):
    monkeypatch.setattr(fp8, "_MIN_RATIO", 0)


def chosen(report):
    return {name for name, remark in report.swapped.items() if IN_FP8 in remark}


def worst_error(actual, expected):
    assert actual.keys() == expected.keys()
    # The gradient of k's bias is nearly zero, as softmax ignores a shift.
    return max(error(actual[name], expected[name]) for name in expected if "k_proj.b" not in name)


def with_hooks(model):
    """The same model, whose modules all have to be called."""
    model = copy.deepcopy(model)
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: None)
    return model


def emulated(plain):
    """A copy whose layers follow the recipe in plain torch."""

    def forward(layer, x):
        weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.t()
        return fp8_reference.Linear.apply(x, weight) + (0 if layer.bias is None else layer.bias)

    model = copy.deepcopy(plain)
    for name, layer in model.named_modules():
        is_linear = type(layer).__name__ in ("Linear", "Conv1D") and not list(layer.children())
        if is_linear and "lm_head" not in name and "lora_" not in name:
            layer.forward = partial(forward, layer)
    return model


def assert_follows_the_recipe(model, plain, inputs):
    """Fused or not, it is about as far from the plain model as the recipe itself."""
    oracle = emulated(plain)

    def gradients(model):
        return torch.cat([each.flatten() for each in list(step(model, inputs).values())[1:]])

    exact = gradients(plain)
    noise = error(gradients(oracle), exact)
    for each in model, with_hooks(model):
        assert 0.6 * noise < error(gradients(each), exact) < 1.5 * noise
        # A GPU's shorter sums flip some roundings. Here, one layer left out of FP8 would show.
        if inputs["input_ids"].is_cpu:
            torch.testing.assert_close(each(**inputs).loss, oracle(**inputs).loss)


def with_lora(model):
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(model, config)


def test_the_report_says_why_a_layer_stays():
    with torch.device("meta"):
        model = nn.ModuleDict(
            {
                "large": nn.Linear(1024, 1024),
                "ours": hotops.nn.Linear(1024, 1024),
                "small": nn.Linear(4096, 256),
                "odd": nn.Linear(1024, 1030),
                "float64": nn.Linear(1024, 1024, dtype=torch.float64),
                "attention": nn.MultiheadAttention(1024, 8),
                "moe": nn.ModuleDict(
                    {
                        "gate": nn.Linear(4096, 1024),
                        "experts": nn.ModuleList([nn.Linear(4096, 1024)]),
                    }
                ),
                "classifier": nn.Linear(1024, 1024),
            }
        )
    assert chosen(hotops.patch(model)) == set()
    report = hotops.patch(model, fp8=True)
    assert chosen(report) == {"large", "ours", "moe.experts.0"}
    assert {name: remark.split(": ")[1] for name, remark in report.left_alone.items()} == {
        "small": "too small to gain from FP8",
        "odd": "FP8 needs widths that are multiples of 16",
        "float64": "FP8 can't take a weight of torch.float64",
        "attention.out_proj": "its class has no FP8 form",
        "moe.gate": "a router stays out of FP8",
        "classifier": "a head stays out of FP8",
    }
    assert chosen(hotops.patch(model)) == set() and type(model["large"]) is nn.Linear


@pytest.mark.parametrize("keep_logits", [False, True])
@pytest.mark.parametrize("adapted", [False, True])
def test_all_of_a_llamas_layers_are_chosen_but_not_its_head_or_adapters(keep_logits, adapted):
    config = AutoConfig.for_model("llama", num_hidden_layers=1, num_key_value_heads=8)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
        if adapted:
            model = get_peft_model(model, LoraConfig(r=1024, target_modules="all-linear"))
    names = chosen(hotops.patch(model, fp8=True, keep_logits=keep_logits))
    assert len(names) == 7 and all(name.endswith(("_proj", "_proj.base_layer")) for name in names)


def test_an_older_gpu_is_refused_before_any_change(cuda, monkeypatch):
    model = build("llama", cuda)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    with pytest.raises(RuntimeError, match=r"capability 8\.9 or newer, but cuda:0 has 8\.6"):
        hotops.patch(model, fp8=True)
    assert not hasattr(model, "_hotops_rule")
    with pytest.raises(RuntimeError, match=r"8\.9"):
        hotops.nn.Linear(16, 16, device=cuda, fp8=True)


@pytest.mark.usefixtures("small_layers_too")
class TestTraining:
    @pytest.mark.parametrize("family", FAMILIES)
    def test_a_step_follows_the_recipe(self, device, family):
        plain, inputs = build(family, device), batch(device)
        model = patched_copy(plain, fp8=True)
        assert model.state_dict().keys() == plain.state_dict().keys()
        assert_follows_the_recipe(model, plain, inputs)

    @pytest.mark.parametrize("reentrant", [False, True])
    @pytest.mark.parametrize("adapted", [False, True])
    def test_checkpointing_and_copies_give_the_same_bits(self, device, reentrant, adapted):
        plain = build("qwen3", device).bfloat16()
        model, inputs = patched_copy(plain, fp8=True), batch(device) | {"use_cache": False}
        again = pickle.loads(pickle.dumps(model))
        again.gradient_checkpointing_enable({"use_reentrant": reentrant})
        found = []
        for each in model, again:
            torch.manual_seed(1)
            found.append(step(with_lora(each) if adapted else each, inputs))
        assert worst_error(*found) == 0

    @pytest.mark.parametrize("patch_first", [False, True])
    def test_lora_has_an_fp8_base(self, device, patch_first):
        base, inputs = build("qwen3", device), batch(device)
        plain = with_lora(copy.deepcopy(base))
        model = with_lora(patched_copy(base, fp8=True) if patch_first else base)
        model.load_state_dict(plain.state_dict())
        if not patch_first:
            hotops.patch(model, fp8=True)
        assert_follows_the_recipe(model, plain, inputs)
        with torch.no_grad():  # Merging writes through `.data`.
            model.merge_adapter()
            plain.merge_adapter()
            fresh = patched_copy(plain, fp8=True)
            assert torch.equal(model(**inputs).logits, fresh(**inputs).logits)

    def test_gradients_accumulate(self, device):
        model = patched_copy(build("llama", device), fp8=True)
        inputs = batch(device)
        once = {name: each.clone() for name, each in step(model, inputs).items() if name != "loss"}
        model(**inputs).loss.backward()
        assert all(error(p.grad, 2 * once[name]) < 1e-6 for name, p in model.named_parameters())

    @pytest.mark.parametrize("family", ["llama", "gpt2"])
    def test_every_layer_keeps_its_quantised_weight(self, device, family):
        model = build(family, device)
        layers = [model.get_submodule(name) for name in chosen(hotops.patch(model, fp8=True))]
        step(model, batch(device))
        for weight in (each.weight.t() if family == "gpt2" else each.weight for each in layers):
            first, second = (hotops._C.fp8.weight(weight) for _ in range(2))
            assert first.values.data_ptr() == second.values.data_ptr()
        assert layers

    def test_the_compiler_keeps_fp8(self, device):
        plain = build("llama", device, num_hidden_layers=1)
        model, inputs = patched_copy(plain, fp8=True), batch(device) | {"use_cache": False}
        del inputs["attention_mask"]
        found = step(torch.compile(copy.deepcopy(model), backend="aot_eager"), inputs)
        assert worst_error(found, step(with_hooks(model), inputs)) < 0.02
        assert worst_error(found, step(plain, inputs)) > 0.04

    def test_a_trainers_model_is_patched_and_unpatched(self, tmp_path):
        model = build("llama")
        trainer = Trainer(model, TrainingArguments(tmp_path, use_cpu=True, report_to=[]))
        assert len(chosen(hotops.patch(trainer, fp8=True))) == 14
        hotops.unpatch(trainer)
        assert type(model.model.layers[0].mlp.up_proj) is nn.Linear
