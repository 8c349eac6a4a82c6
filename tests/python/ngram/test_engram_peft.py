"""Under PEFT, new Engram layers train, and are saved and loaded with the adapter."""

import copy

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
    if Version(transformers.__version__) >= Version("5.27"):
        base.load_adapter(str(tmp_path))
    else:  # In 5.17, load_adapter reports every weight of modules_to_save as missing.
        base = peft.PeftModel.from_pretrained(base, tmp_path)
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
