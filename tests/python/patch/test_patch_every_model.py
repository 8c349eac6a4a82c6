"""Every architecture that transformers has, patched, against itself."""

import copy

import pytest
import torch
from model_coverage import TYPES, compare
from patch_models import assert_agree, error, ops_called, patched_copy, step
from tiny_models import VOCAB, tiny_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, LlamaConfig

import hotops

BASICS = {"norms", "loss"}
ALL = BASICS | {"residual adds", "rotary", "activations"}
# Cohere and GPT-NeoX add both branches at once, and OLMo 2 has no norm after an add.
NAMED = {
    **dict.fromkeys(("deepseek_v3", "gpt_oss", "mixtral", "qwen3_moe"), ALL | {"experts"}),
    **dict.fromkeys(("cohere", "gpt_neox", "olmo2"), ALL - {"residual adds"}),
    **dict.fromkeys(("arcee", "gemma", "gemma3", "gemma4_text", "glm4"), ALL),
    **dict.fromkeys(("granite", "llama4_text", "nanochat", "olmo", "qwen3_5_text", "smollm3"), ALL),
}


def assert_right(outcome, model_type):
    name = max(outcome.errors, key=outcome.errors.get)
    assert all(value < 2e-4 for value in outcome.errors.values()), (model_type, name)


def test_none_is_wrong_and_most_are_covered():
    outcomes = {name: outcome for name in TYPES if (outcome := compare(name))}
    assert len(outcomes) > 0.85 * len(TYPES)
    for model_type, outcome in outcomes.items():
        assert_right(outcome, model_type)
    assert sum(set(each.parts) >= BASICS for each in outcomes.values()) > 0.75 * len(outcomes)


@pytest.mark.parametrize("model_type", NAMED)
def test_a_well_known_family_is_covered(model_type, device):
    outcome = compare(model_type, device)
    assert_right(outcome, model_type)
    assert set(outcome.parts) >= NAMED[model_type]


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_qwen_vl_is_covered(model_type, device):
    outcome = compare(model_type, device, auto_class=AutoModelForImageTextToText)
    assert_right(outcome, model_type)
    assert set(outcome.parts) >= ALL


def _inputs(device):
    ids = torch.randint(3, VOCAB, (4, 24), device=device)
    return {"input_ids": ids, "labels": ids, "use_cache": False}


@pytest.mark.parametrize("model_type", ["bart", "cohere", "glm4", "gptj", "nanochat"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_is_as_accurate_as_the_plain_model(model_type, weights, device):
    plain, inputs = tiny_model(model_type).to(device, weights), _inputs(device)
    exact = step(copy.deepcopy(plain).float(), inputs)
    ours, theirs = step(patched_copy(plain), inputs, True), step(plain, inputs, True)
    assert [getattr(g, "dtype", None) for g in ours.values()] == [
        getattr(g, "dtype", None) for g in theirs.values()
    ]
    exact, ours, theirs = (
        torch.cat([g.flatten() for g in each.values() if g is not None])
        for each in (exact, ours, theirs)
    )
    assert error(ours, exact) < 2 * error(theirs, exact) < 0.5


@pytest.mark.parametrize("model_type", ["gemma4_text", "glm4", "nanochat"])
def test_compiles_once_for_all_lengths(model_type, device):
    torch.compiler.reset()
    plain = tiny_model(model_type, num_hidden_layers=1, **_first_layer(model_type)).to(device)
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph.code)
        return graph.forward

    compiled = torch.compile(patched_copy(plain), backend=backend, fullgraph=True, dynamic=True)
    for length in (11, 13):
        ids = torch.randint(3, VOCAB, (3, length), device=device)
        inputs = {"input_ids": ids, "labels": ids.clone(), "use_cache": False}
        assert_agree(step(compiled, inputs), step(plain, inputs))
    (code,) = graphs
    assert "hotops.apply_rotary" in code


def _first_layer(model_type):
    only = {"layer_types": ["full_attention"], "per_layer_config": {}}
    return only if model_type == "gemma4_text" else {}


@pytest.mark.parametrize("model_type", ["deepseek_v3", "gemma4_text", "gpt_oss", "opt"])
def test_generation_in_inference_mode(model_type, device):
    plain = tiny_model(model_type).to(device).eval()
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    ids = _inputs(device)["input_ids"][:2, :5]
    with torch.inference_mode():
        ours, theirs = (model.generate(ids, **options) for model in (patched_copy(plain), plain))
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-4)


def test_a_model_on_the_meta_device_needs_no_weights_or_random_numbers():
    config = LlamaConfig(
        vocab_size=VOCAB, hidden_size=32, intermediate_size=48, num_hidden_layers=1
    )
    config.num_attention_heads = config.num_key_value_heads = 4
    config.head_dim = 8
    plain = AutoModelForCausalLM.from_config(config)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
        state = torch.get_rng_state()
        report = hotops.patch(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert report == hotops.patch(copy.deepcopy(plain))
    model.to_empty(device="cpu").load_state_dict(plain.state_dict())
    model.model.rotary_emb = plain.model.rotary_emb
    inputs = _inputs("cpu")
    assert_agree(step(model, inputs), step(plain, inputs))
    assert "sublayer" in ops_called(lambda: model(**inputs))
