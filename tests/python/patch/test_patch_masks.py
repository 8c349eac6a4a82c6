"""Batches without an attention mask, in which transformers looks for packed sequences."""

import pickle

import pytest
import torch
from patch_models import (
    FAMILIES,
    assert_agree,
    assert_same_step,
    batch,
    build,
    pair,
    released_forward,
    step,
)
from transformers.models.llama import modeling_llama

import hotops
from profiled import op_names

each_family = pytest.mark.parametrize("family", FAMILIES)


def unmasked_batch(device="cpu"):
    ids = batch(device)["input_ids"]
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def packed_positions(ids):
    return (torch.arange(ids.shape[1], device=ids.device) % 4).expand_as(ids)


def reads_a_value(model, inputs):
    return "aten::is_nonzero" in op_names(lambda: model(**inputs))


@each_family
@pytest.mark.parametrize("attention", [None, "eager"])
@pytest.mark.parametrize("packed", [False, True])
def test_loss_and_gradients(family, attention, packed, device):
    plain, patched = pair(family, device, attn_implementation=attention)
    inputs = unmasked_batch(device)
    if packed:
        inputs["position_ids"] = packed_positions(inputs["input_ids"])
    assert_same_step(patched, plain, inputs)


def test_packed_positions_given_by_position():
    ids = batch()["input_ids"]
    theirs, ours = (
        model.model(ids, None, packed_positions(ids), use_cache=False)[0] for model in pair("llama")
    )
    torch.testing.assert_close(ours, theirs)


@each_family
def test_no_value_is_read_from_the_device(family, device):
    plain, patched = pair(family, device, pad_token_id=None)
    assert reads_a_value(plain, unmasked_batch(device))
    assert not reads_a_value(patched, unmasked_batch(device))


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3_text"])
def test_compiles_whole(family, device):
    plain, patched = pair(family, device)
    torch.compiler.reset()
    compiled = torch.compile(patched, backend="aot_eager", fullgraph=True)
    inputs = unmasked_batch(device)
    assert_agree(step(compiled, inputs), step(plain, inputs))


@pytest.mark.parametrize("when", ["before the patch", "before unpickling", "after the patch"])
def test_a_replaced_mask_function_gets_the_positions(when, monkeypatch):
    stock, seen = modeling_llama.create_causal_mask, []

    def replaced(**arguments):
        seen.append(arguments["position_ids"].tolist())
        return stock(**arguments)

    model = build("llama")
    if when != "before the patch":
        hotops.patch(model)
    monkeypatch.setattr(modeling_llama, "create_causal_mask", replaced)
    if when == "before the patch":
        assert "model" not in hotops.patch(model).swapped
    elif when == "before unpickling":
        model = pickle.loads(pickle.dumps(model))
    inputs = unmasked_batch()
    model(**inputs)
    assert seen == [[list(range(inputs["input_ids"].shape[1]))]]


def test_a_forward_that_logs_compiles_whole(monkeypatch):
    body = (
        'logger.warning_once("empty") if len(x) == 0 else '
        "apply_rotary_pos_emb(x, x, x[:, 0], x[:, 1])[0]"
    )
    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", released_forward("x", body))
    attention, x = build("llama").model.layers[0].self_attn, torch.randn(2, 3, 5, 8)
    expected = attention(x)
    assert "rotary" in hotops.patch(attention).swapped[""]
    compiled = torch.compile(attention, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), expected)
