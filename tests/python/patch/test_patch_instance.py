"""What patch changes in an instance, what it leaves, and how it is undone."""

import copy
import functools
import inspect
import io
import subprocess
import sys
from collections import defaultdict

import pytest
import torch
from patch_models import (
    FAMILIES,
    assert_agree,
    assert_same_step,
    batch,
    build,
    ops_called,
    pair,
    patched_copy,
    step,
)
from torch import nn
from transformers import AutoModelForCausalLM, GPTJConfig, activations
from transformers.models.llama import modeling_llama

import hotops


def _anatomy(model):
    return [(name, type(m), sorted(vars(m))) for name, m in model.named_modules()]


@pytest.mark.parametrize("family", FAMILIES)
def test_unpatch_restores_exactly_and_other_instances_are_untouched(family):
    model, other = build(family), build(family)
    inputs = batch()
    anatomy, expected = _anatomy(model), step(model, inputs)
    parameters = model.state_dict(keep_vars=True)
    signature = inspect.signature(model.forward)

    first, second = hotops.patch(model), hotops.patch(model)
    assert first == second
    assert inspect.signature(model.forward) == signature
    assert list(model.state_dict()) == list(parameters)
    assert all(p is parameters[name] for name, p in model.state_dict(keep_vars=True).items())
    assert ops_called(lambda: other(**inputs)) == set()

    hotops.unpatch(model)
    assert _anatomy(model) == anatomy
    torch.testing.assert_close(step(model, inputs), expected, rtol=0, atol=0)


def _reload(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _reload])
@pytest.mark.parametrize("family", ["gpt2", "gemma3_text"])
def test_a_copy_is_patched_and_independent(family, duplicate):
    plain, patched = pair(family)
    twin = duplicate(patched)
    assert _anatomy(twin) == _anatomy(patched)
    hotops.unpatch(patched)
    inputs = batch()
    assert_same_step(twin, plain, inputs)
    assert all(parameter.grad is None for parameter in patched.parameters())
    assert "linear_cross_entropy" in ops_called(lambda: twin(**inputs))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_save_pretrained_writes_the_same_files(family, tmp_path):
    plain, patched = pair(family)
    plain.save_pretrained(tmp_path / "plain")
    patched.save_pretrained(tmp_path / "patched")
    ours, theirs = (
        {path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()}
        for folder in ("patched", "plain")
    )
    assert ours == theirs
    assert_same_step(AutoModelForCausalLM.from_pretrained(tmp_path / "patched"), patched, batch())


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "phi3"])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward"])
def test_a_hook_on_any_module_sees_the_same_tensors(family, kind):
    plain, patched = pair(family, num_hidden_layers=1)
    inputs = batch()

    def seen_by_hook(model, name):
        seen = []

        def hook(module, args, *output):
            last = output[0] if output else args
            seen.append(last[:1] if isinstance(last, tuple) else last)

        with getattr(model.get_submodule(name), f"register_{kind}_hook")(hook):
            step(model, inputs)
        return seen

    names = [name for name, _ in plain.named_modules() if name.count(".") > 2]
    for name in [*names, "lm_head"]:
        torch.testing.assert_close(seen_by_hook(patched, name), seen_by_hook(plain, name))


def test_global_hooks_see_every_module():
    def modules_called(model):
        called = []
        with nn.modules.module.register_module_forward_hook(lambda m, *_: called.append(m)):
            model(**batch())
        return [name for name, module in model.named_modules() if module in called]

    plain, patched = pair("llama")
    assert modules_called(patched) == modules_called(plain)


def test_modules_replaced_after_the_patch_are_used():
    plain, patched = pair("llama")
    for model in (plain, patched):
        layer = model.model.layers[0]
        layer.mlp.act_fn = nn.Tanh()
        layer.post_attention_layernorm = nn.Softsign()
        model.model.layers[1].mlp.down_proj.forward = lambda x: x[..., :32]
        model.model.layers[1].mlp.down_proj.requires_grad_(False)
    assert_same_step(patched, plain, batch())


class HalvedNorm(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x) / 2


def test_what_is_left_alone_is_reported():
    plain = build("llama", num_hidden_layers=1, hidden_act="relu")
    layer = plain.model.layers[0]
    layer.input_layernorm = HalvedNorm(32)
    layer.post_attention_layernorm.forward = torch.tanh
    layer.post_attention_layernorm.requires_grad_(False)
    patched = copy.deepcopy(plain)
    report = hotops.patch(patched)
    assert_same_step(patched, plain, batch())
    assert list(report.swapped) == [
        "",
        "model",
        "model.layers.0.self_attn",
        "model.layers.0.mlp",
        "model.norm",
        "lm_head",
    ]
    assert str(report).splitlines() == [
        "hotops swapped 6 modules",
        "    1 LlamaForCausalLM: hotops's loss",
        "    1 LlamaModel: skips padding and dense masks",
        "    1 LlamaAttention: rotary embedding in one kernel, variable-length attention, "
        "projections share a backward pass, q, k and v in one op",
        "    1 LlamaMLP: projections share a backward pass",
        "    1 LlamaRMSNorm: hotops's kernel",
        "    1 Linear: fused with the loss",
        "and left alone 2 modules",
        "    1 HalvedNorm: its formula is not that of a norm",
        "    1 LlamaRMSNorm: the instance has a forward of its own",
    ]


def test_a_class_that_other_code_has_changed_is_left_alone(monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", lambda norm, x: x * norm.weight)
    plain = build("llama")
    patched = copy.deepcopy(plain)
    assert "model.norm" not in hotops.patch(patched).swapped
    assert_same_step(patched, plain, batch())


def _double_first_result(monkeypatch, owner, name):
    function = getattr(owner, name)

    @functools.wraps(function, updated=())
    def doubled(*args, **kwargs):
        result = function(*args, **kwargs)
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    monkeypatch.setattr(owner, name, doubled)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (modeling_llama.LlamaRMSNorm, "forward"),
        (modeling_llama.LlamaMLP, "forward"),
        (modeling_llama.LlamaDecoderLayer, "forward"),
        (modeling_llama.LlamaAttention, "forward"),
        (modeling_llama, "apply_rotary_pos_emb"),
        (modeling_llama, "rotate_half"),
    ],
)
def test_a_function_that_other_code_has_wrapped_still_runs(owner, name, monkeypatch):
    _double_first_result(monkeypatch, owner, name)
    plain, patched = pair("llama")
    assert_same_step(patched, plain, batch())


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (modeling_llama.LlamaAttention, "forward"),
        (modeling_llama, "apply_rotary_pos_emb"),
        (modeling_llama, "rotate_half"),
        (modeling_llama, "eager_attention_forward"),
    ],
)
def test_attention_follows_changes_after_the_patch(owner, name, monkeypatch):
    plain, patched = pair("llama", attn_implementation="eager")
    _double_first_result(monkeypatch, owner, name)
    assert_same_step(patched, plain, batch())
    assert_same_step(copy.deepcopy(patched), plain, batch())
    monkeypatch.undo()
    assert "_rotary" in ops_called(lambda: patched(**batch()))


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize("on_subclass", [False, True])
def test_each_module_follows_a_forward_replaced_after_the_patch(family, on_subclass, monkeypatch):
    plain, patched = pair(family, num_hidden_layers=1)
    inputs = batch()
    subclasses = defaultdict(set)
    for name, module in plain.named_modules():
        if name.count(".") > 1:
            subclasses[type(module)].add(type(patched.get_submodule(name)))
    for cls in subclasses:
        with monkeypatch.context() as scope:
            _double_first_result(scope, cls, "forward")
            expected = step(plain, inputs)
            if on_subclass and cls is not nn.Linear:
                scope.undo()
                for subclass in subclasses[cls]:
                    _double_first_result(scope, subclass, "forward")
            assert_agree(step(patched, inputs), expected)
    assert "linear_cross_entropy" in ops_called(lambda: patched(**inputs))


@pytest.mark.parametrize("when", ["before the patch", "after the patch"])
@pytest.mark.parametrize(
    ("family", "owner", "name"),
    [
        ("llama", nn.functional, "linear"),
        ("llama", nn.functional, "silu"),
        ("llama", activations.SiLUActivation, "forward"),
        ("gpt2", nn.functional, "layer_norm"),
        ("gpt2", nn.functional, "dropout"),
    ],
)
def test_a_replaced_function_of_a_fused_module_still_runs(family, owner, name, when, monkeypatch):
    plain, patched = pair(family, num_hidden_layers=1)
    _double_first_result(monkeypatch, owner, name)
    assert_same_step(patched_copy(plain) if when == "before the patch" else patched, plain, batch())


def test_a_forward_compiled_from_edited_source_is_followed(monkeypatch):
    edited = {}
    exec(
        "def forward(self, x): return self.down_proj(self.up_proj(x))", vars(modeling_llama), edited
    )
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", edited["forward"])
    plain, patched = pair("llama", mlp_bias=False)
    ids = batch()["input_ids"]
    torch.testing.assert_close(patched.eval()(ids).logits, plain.eval()(ids).logits)


def test_a_new_model_of_a_patched_models_class():
    plain, patched = pair("llama")
    new = type(patched)(patched.config)
    new.load_state_dict(plain.state_dict())
    assert_same_step(new, plain, batch())


@pytest.mark.parametrize("dropout", [nn.Dropout, hotops.nn.Dropout])
def test_a_symbolically_traced_dropout_follows_the_mode(dropout):
    traced = torch.fx.symbolic_trace(patched_copy(nn.Sequential(dropout(0.5))))
    ones = torch.ones(99)
    assert traced(ones).unique().tolist() == [0, 2]
    assert torch.equal(traced.eval()(ones), ones)


@pytest.mark.parametrize("plain", [nn.LayerNorm(8), nn.RMSNorm(8), nn.GELU(), nn.Softmax(-1)])
def test_a_torch_module_takes_its_input_by_name(plain):
    inputs = dict.fromkeys(inspect.signature(plain.forward).parameters, torch.randn(3, 8))
    patched = patched_copy(plain)
    torch.testing.assert_close(patched(**inputs), plain(**inputs))
    assert ops_called(lambda: patched(**inputs))


def test_an_unknown_family_gets_the_general_kernels():
    config = GPTJConfig(vocab_size=101, n_embd=32, n_layer=1, n_head=4, rotary_dim=4)
    plain = AutoModelForCausalLM.from_config(config)
    patched = copy.deepcopy(plain)
    report = hotops.patch(patched)
    assert report.left_alone == {}
    assert {"transformer.ln_f", "transformer.h.0.mlp.act"} <= report.swapped.keys()
    assert_same_step(patched, plain, batch())


@pytest.mark.parametrize("name", [name for name in activations.ACT2CLS if "gelu" in name])
def test_each_gelu_of_transformers_keeps_its_values(name, device):
    plain = activations.ACT2FN[name]
    x = torch.linspace(-12, 12, 999, device=device)
    torch.testing.assert_close(patched_copy(plain)(x), plain(x))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(8, 24),
            nn.LayerNorm(24, elementwise_affine=False),
            nn.GELU("tanh"),
            nn.RMSNorm(24),
            nn.Dropout(0.0),
            nn.Softmax(dim=-1),
            nn.Linear(24, 5),
        )
        self.loss = nn.CrossEntropyLoss(torch.rand(5), label_smoothing=0.1)

    def forward(self, x, target):
        return (self.loss(self.body(x), target),)


def test_a_model_of_torch_modules(device):
    plain = Classifier().to(device)
    patched = patched_copy(plain)
    inputs = {"x": torch.randn(9, 8).to(device), "target": torch.randint(5, (9,)).to(device)}
    assert_agree(step(patched, inputs), step(plain, inputs))
    assert isinstance(patched.body[1], hotops.nn.LayerNorm)
    assert "p=0.0" in repr(patched)
    patched.body[4].p = 0.5
    expected = {"gelu", "rms_norm", "dropout", "softmax", "cross_entropy"}
    assert ops_called(lambda: patched.body[:2](inputs["x"]))  # Layer norm skips its public op.
    assert ops_called(lambda: patched(**inputs)) >= expected
    hotops.unpatch(patched)
    assert _anatomy(patched) == _anatomy(plain)


def test_hotops_modules_stay_hotops_modules():
    model = nn.Sequential(hotops.nn.Softmax(is_causal=True))
    assert str(hotops.patch(model)) == "hotops swapped 0 modules"
    hotops.unpatch(model)
    assert type(model[0]) is hotops.nn.Softmax


def test_transformers_is_not_imported():
    script = (
        "import sys, torch, hotops\n"
        "assert hotops.patch(torch.nn.LayerNorm(4)).swapped\n"
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("function", [hotops.patch, hotops.unpatch])
def test_only_modules_are_accepted(function):
    with pytest.raises(TypeError, match=r"model to be a torch\.nn\.Module, but got str"):
        function("gpt2")
