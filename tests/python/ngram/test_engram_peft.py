"""Under PEFT, new Engram layers train, and are saved and loaded with the adapter."""

import copy
import json
import pickle
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers
from attached_models import (
    assert_close,
    assert_same_generation,
    left_padded,
    loss_and_gradients,
    plain_model,
    small_hasher,
    with_memory,
)
from engram_oracle import randomize
from packaging.version import Version
from peft.tuners.tuners_utils import BaseTuner

from hotops.ngram import (
    attach,
    from_pretrained,
)


def lora(**options):
    return peft.LoraConfig(task_type="CAUSAL_LM", **options)


def train(model, batch):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01)
    for _ in range(3):
        loss_and_gradients(model, batch)
        optimizer.step()
    return model.eval()(**batch).logits


@pytest.mark.parametrize(
    "options", [{}, {"target_modules": "all-linear"}, {"modules_to_save": ["engram"]}], ids=str
)
@pytest.mark.parametrize("attach_first", [False, True])
def test_new_layers_train_and_come_back(tmp_path, options, attach_first):
    model, batch = plain_model("llama"), left_padded("cpu")
    base, before = copy.deepcopy(model), model(**batch).logits
    if attach_first:
        engrams = attach(model, small_hasher(seed=3), 4)
        model = peft.get_peft_model(model, lora(**options))
    else:
        model = peft.get_peft_model(model, lora(target_modules=options.get("target_modules")))
        engrams = attach(model, small_hasher(seed=3), 4)
    trained = train(model, batch)
    assert all(p.grad.any() for engram in engrams for p in engram.parameters())
    with model.disable_adapter():
        assert_close(model(**batch).logits, before)
    model.save_pretrained(tmp_path / "adapter")

    with pytest.raises(ValueError, match="includes Engram layers"):
        peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "adapter")
    attach(base, small_hasher(), 4)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert_close(loaded(**batch).logits, trained)
    assert_same_generation(loaded, batch, {"max_new_tokens": 3})
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(from_pretrained(tmp_path / "merged")(**batch).logits, trained)


def test_transformers_own_adapter_methods(tmp_path):
    model, batch = plain_model("llama"), left_padded("cpu")
    base = copy.deepcopy(model)
    engrams = attach(model, small_hasher(), 4)
    model.add_adapter(lora(target_modules="all-linear"))
    trained = train(model, batch)
    assert all(engram.value_proj.weight.any() for engram in engrams)
    model.save_pretrained(tmp_path)
    attach(base, small_hasher(), 4)
    try:
        base.load_adapter(str(tmp_path))
    except ValueError as error:  # Older versions can't load any of modules_to_save.
        assert "skipped weights" in str(error)
        assert Version(transformers.__version__) < Version("5.27")
    else:
        assert_close(base(**batch).logits, trained)


@pytest.mark.parametrize("is_trained", [False, True])
def test_loaded_layers_are_frozen_only_if_trained(tmp_path, is_trained):
    model, batch = plain_model("llama"), left_padded("cpu")
    for engram in attach(model, small_hasher(), 4):
        if is_trained:
            randomize(engram)
    model.save_pretrained(tmp_path / "base")
    model = from_pretrained(tmp_path / "base")
    table = model.model.layers[0].engram.embedding.weight
    model = peft.get_peft_model(model, lora(target_modules="all-linear"))
    assert table.requires_grad != is_trained
    trained = train(model, batch)
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(
        from_pretrained(tmp_path / "base"), tmp_path / "adapter"
    )
    assert_close(loaded(**batch).logits, trained)


def test_the_config_still_serves_a_plain_model():
    config = lora()
    peft.get_peft_model(with_memory("llama"), config)
    assert (
        not peft.get_peft_model(plain_model("llama"), config).peft_config["default"].modules_to_save
    )


@pytest.fixture
def adapter(tmp_path):
    """The folder of an adapter that includes Engram layers."""
    peft.get_peft_model(with_memory("llama"), lora()).save_pretrained(tmp_path)
    return str(tmp_path)


def load_as_first(model, folder):
    return peft.PeftModel.from_pretrained(model, folder)


def load_as_second(model, folder):
    peft.get_peft_model(model, lora()).load_adapter(folder, "second")


def load_with_transformers(model, folder):
    model.load_adapter(folder)


each_loader = pytest.mark.parametrize(
    "load", [load_as_first, load_as_second, load_with_transformers]
)


@each_loader
def test_a_plain_model_refuses_the_adapter_even_without_hotops(adapter, load, monkeypatch):
    with pytest.raises((ValueError, re.error), match=r"hotops\.ngram\.attach"):
        load(plain_model("llama"), adapter)
    monkeypatch.setattr("torch.nn.modules.module._global_module_registration_hooks", {})
    monkeypatch.setattr(BaseTuner, "inject_adapter", BaseTuner.inject_adapter.__wrapped__)
    with pytest.raises(re.error, match=r"hotops\.ngram\.attach.*head_dim=4"):
        load(plain_model("llama"), adapter)


@each_loader
@pytest.mark.parametrize(
    ("hashing", "options"),
    [({"pad_id": 3}, {}), ({"layer_ids": (0,)}, {}), ({}, {"bias": False}), ({}, {"norm_eps": 1})],
    ids=str,
)
def test_layers_with_other_settings_refuse_the_adapter(adapter, load, hashing, options):
    model = plain_model("llama")
    attach(model, small_hasher(**hashing), 4, **options)
    (name,) = hashing | options
    with pytest.raises(ValueError, match=f"with .*{name}=.*This model has .*{name}="):
        load(model, adapter)


def remove_notice(folder):
    """Leaves the adapter as the first release saved it."""
    file = Path(folder, "adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"modules_to_save": ["engram"]}))


def test_an_adapter_without_a_notice_loads(tmp_path):
    model, batch = plain_model("llama"), left_padded("cpu")
    attach(model, small_hasher(), 4)
    base = copy.deepcopy(model)
    model = peft.get_peft_model(model, lora())
    trained = train(model, batch)
    model.save_pretrained(tmp_path)
    remove_notice(tmp_path)
    assert_close(load_as_first(copy.deepcopy(base), tmp_path)(**batch).logits, trained)
    model = peft.get_peft_model(base, lora())
    model.load_adapter(tmp_path, "second")
    model.set_adapter("second")
    assert_close(model(**batch).logits, trained)


@each_loader
def test_a_plain_model_refuses_an_adapter_without_a_notice(adapter, load):
    remove_notice(adapter)
    model = plain_model("llama")
    with pytest.raises(ValueError, match="includes Engram layers"):
        load(model, adapter)
    assert "second" not in repr(model) and b"hotops" not in pickle.dumps(model)


@each_loader
@pytest.mark.parametrize(
    ("hashing", "options"),
    [({"layer_ids": (0,)}, {}), ({}, {"bias": False}), ({}, {"conv_kernel": 0})],
    ids=str,
)
def test_other_layers_refuse_an_adapter_without_a_notice(adapter, load, hashing, options):
    remove_notice(adapter)
    model = plain_model("llama")
    attach(model, small_hasher(**hashing), 4, **options)
    with pytest.raises((ValueError, RuntimeError), match=r"Engram layers|mismatch"):
        load(model, adapter)


def test_an_adapter_of_loaded_layers_needs_them(tmp_path):
    with_memory("llama").save_pretrained(tmp_path / "base")
    model = from_pretrained(tmp_path / "base")
    peft.get_peft_model(model, lora(target_modules="all-linear")).save_pretrained(tmp_path / "lora")
    with pytest.raises(RuntimeError, match=r"no place for .* Engram layers"):
        load_as_first(plain_model("llama"), tmp_path / "lora")


def test_a_reference_adapter_made_as_trl_does_has_the_loaded_hash(adapter):
    model, batch = plain_model("llama"), left_padded("cpu")
    attach(model, small_hasher(seed=5), 4)
    model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True).eval()
    expected = model(**batch).logits
    model.add_adapter("ref", copy.copy(model.peft_config["default"]))
    for name, parameter in model.named_parameters():
        if ".default." in name:
            model.get_parameter(name.replace(".default.", ".ref.")).data.copy_(parameter.data)
    model.set_adapter("ref")
    assert torch.equal(model(**batch).logits, expected)


def test_a_method_that_reads_its_config_early(tmp_path):
    model, batch = plain_model("llama"), left_padded("cpu")
    attach(model, small_hasher(), 4)
    base = copy.deepcopy(model)
    model = peft.get_peft_model(model, peft.VeraConfig(r=4, target_modules=["q_proj"]))
    trained = train(model, batch)
    model.save_pretrained(tmp_path)
    assert_close(load_as_first(base, tmp_path)(**batch).logits, trained)


@pytest.mark.parametrize("attach_first", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=1, task_type="CAUSAL_LM"),
        peft.TrainableTokensConfig(token_indices=[1, 2]),
    ],
    ids=["adaption prompt", "trainable tokens"],
)
def test_a_method_that_would_lose_new_layers_is_refused(config, attach_first):
    with pytest.raises(ValueError, match="can't train new Engram layers"):
        if attach_first:
            peft.get_peft_model(with_memory("llama"), config)
        else:
            attach(peft.get_peft_model(plain_model("llama"), config), small_hasher(), 4)


@pytest.mark.parametrize("entry", ["engram.embedding", "value_proj", "layers.2"])
def test_modules_to_save_must_not_overlap_a_new_layer(entry):
    with pytest.raises(ValueError, match="contains a new Engram layer or is part of one"):
        peft.get_peft_model(with_memory("llama"), lora(modules_to_save=[entry]))


def test_a_weighted_adapter_does_not_drop_the_layers():
    model = peft.get_peft_model(with_memory("llama"), lora())
    with pytest.raises(ValueError, match="can't combine the Engram layers"):
        model.add_weighted_adapter(["default"], [1.0], "weighted")
