"""Saving a model with attached Engram layers, and loading it again."""

import json

import pytest
import torch
import transformers
from attached_models import (
    assert_close,
    plain_model,
    small_hasher,
    tokens,
    with_memory,
)
from engram_oracle import VOCAB, randomize
from safetensors.torch import load_file, save_file

from hotops.ngram import (
    attach,
    from_pretrained,
)

HASHERS = {
    "token map": {"token_map": torch.arange(VOCAB) % 17 * 1000, "seed": 4, "id_bound": 2**24},
    "qwen": {"scheme": "qwen", "eos_id": 5, "orders": (1, 4), "table_size": (11, 53)},
}


@pytest.mark.parametrize(
    ("family", "hashing", "options"),
    [
        ("gpt2", "token map", {}),
        ("llama", "token map", {"sparse": True, "conv_kernel": None}),
        ("llama", "qwen", {"bias": False, "norm_eps": 1e-2, "conv_kernel": 2}),
        ("gpt_neox", "qwen", {}),
        ("opt", "qwen", {}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_saves_and_reloads(device, tmp_path, family, hashing, options, dtype):
    model = with_memory(family, device, small_hasher(**HASHERS[hashing]), **options)
    for parameter in model.parameters():  # Rotary frequencies stay float32, as in a loaded model.
        parameter.data = parameter.data.to(dtype)
    loaded, ids = model, tokens(2, 15, device)
    for folder in tmp_path / "first", tmp_path / "again":
        loaded.save_pretrained(folder, max_shard_size="20KB")
        loaded = from_pretrained(folder, device_map=device)
        assert type(loaded) is type(model) and repr(loaded) == repr(model)
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert_close(loaded(ids, labels=ids).loss, model(ids, labels=ids).loss)


def test_the_stored_format(tmp_path):
    with_memory("llama", hasher=small_hasher(layer_ids=[1])).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["hotops_engram"] == {
        "format_version": 1,
        "has_token_map": False,
        "hasher": {
            "vocab_size": 50,
            "orders": [2, 3],
            "heads": 2,
            "layer_ids": [1],
            "pad_id": 0,
            "scheme": "deepseek",
            "eos_id": None,
            "primes": [[31, 37, 41, 43]],
            "offsets": [[0, 31, 68, 109]],
        },
        "layer": {
            "head_dim": 4,
            "sparse": False,
            "pin_memory": False,
            "conv_kernel": 4,
            "bias": True,
            "norm_eps": None,
        },
    }
    prefix, weights = "model.layers.1.engram.", load_file(tmp_path / "model.safetensors")
    assert {key.removeprefix(prefix) for key in weights if "engram" in key} == {
        *("query_norm", "key_norm", "conv_norm", "conv_weight", "embedding.weight"),
        *("key_proj.weight", "key_proj.bias", "value_proj.weight", "value_proj.bias"),
        *(f"embedding.hasher.{x}" for x in ("multipliers", "primes", "offsets", "_settings_json")),
    }
    assert from_pretrained(tmp_path, sparse=True).model.layers[1].engram.embedding.sparse


def test_never_loads_without_the_layers(tmp_path):
    model = with_memory("llama")
    model.save_pretrained(tmp_path)
    for loader in transformers.AutoModelForCausalLM, type(model):
        with pytest.raises(ValueError, match=r"hotops\.ngram\.from_pretrained"):
            loader.from_pretrained(tmp_path)

    weights = load_file(tmp_path / "model.safetensors")
    weights = {key: value for key, value in weights.items() if "2.engram" not in key}
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=r"lack .*layers\.2\.engram"):
        from_pretrained(tmp_path)

    model.config.hotops_engram["format_version"] = 2
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="format version 1, but got 2"):
        from_pretrained(tmp_path)

    plain_model("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="describes Engram layers"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("part", "change", "named"),
    [
        ("hasher", {"pad_id": 2}, "pad_id"),
        ("hasher", {"orders": [3, 2]}, "orders"),
        ("layer", {"conv_kernel": 0}, "conv_weight"),
        ("layer", {"bias": False}, "key_proj.bias"),
    ],
)
def test_a_config_that_contradicts_the_weights(tmp_path, part, change, named):
    model = with_memory("llama")
    model.config.hotops_engram[part].update(change)
    model.save_pretrained(tmp_path)
    with pytest.raises((ValueError, RuntimeError), match=named):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("has_second_notice", [False, True])
def test_overriding_the_notice_does_not_drop_the_layers(tmp_path, has_second_notice):
    model = with_memory("llama")
    if not has_second_notice:  # As the first release saved it.
        del model.config.experts_implementation
    model.save_pretrained(tmp_path)
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    for loader in transformers.AutoModel, transformers.AutoModelForCausalLM, type(model):
        with pytest.raises(ValueError, match=r"hotops\.ngram\.from_pretrained"):
            loader.from_pretrained(tmp_path, **options)


def test_a_reference_model_loaded_as_trl_does_has_the_layers(tmp_path):
    with_memory("llama").save_pretrained(tmp_path)
    policy, ids = from_pretrained(tmp_path, sparse=True), tokens(2, 9)
    for loader in type(policy), transformers.AutoModelForCausalLM:
        reference = loader.from_pretrained(
            policy.config.name_or_path, dtype=policy.dtype, attn_implementation="sdpa"
        )
        assert repr(reference) == repr(policy)
        assert torch.equal(reference(ids).logits, policy(ids).logits)
    plain_model("llama").save_pretrained(tmp_path)
    assert "Engram" not in repr(type(policy).from_pretrained(tmp_path))


def test_loads_under_another_head(tmp_path):
    model, ids = with_memory("llama"), tokens(2, 9)
    model.save_pretrained(tmp_path)
    loaded = from_pretrained(tmp_path, model_class=transformers.LlamaForSequenceClassification)
    assert torch.equal(loaded.model(ids)[0], model.model(ids)[0])
    with pytest.raises(ValueError, match="model_class"):
        from_pretrained(tmp_path, model_class=transformers.AutoModel)


@pytest.mark.parametrize("files", ["one", "shards", "pickle"])
@pytest.mark.parametrize("options", [{}, {"sparse": True}, {"dtype": torch.bfloat16}], ids=str)
def test_each_dtype_survives_a_reload(tmp_path, files, options):
    model = plain_model("llama").bfloat16()
    for engram in attach(model, small_hasher(), 4, **options):
        randomize(engram)
    model.save_pretrained(tmp_path, max_shard_size="20KB" if files == "shards" else "1GB")
    if files == "pickle":
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    for dtype in "auto", torch.bfloat16:
        loaded = from_pretrained(tmp_path, dtype=dtype).state_dict()
        torch.testing.assert_close(loaded, model.state_dict(), rtol=0, atol=0)
    for wide in {"dtype": torch.float32}, {"engram_dtype": torch.float32}:
        engram = from_pretrained(tmp_path, **wide).model.layers[0].engram
        assert {p.dtype for p in engram.parameters()} == {torch.float32}
