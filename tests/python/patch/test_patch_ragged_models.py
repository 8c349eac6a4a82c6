"""Padded and packed batches through many architectures, against the plain model.

With `--exhaustive`, that is every causal model type of transformers.
"""

import copy
import warnings

import pytest
import torch
from model_coverage import TYPES
from patch_models import patched_copy
from ragged_batches import drops_padding, packed_batch, padded_batch
from tiny_models import VOCAB, tiny_model
from transformers import AutoModelForImageTextToText

import hotops

DROPS = ["deepseek_v3", "gemma4_text", "gpt_neox", "qwen2_moe", "opt"]
# Convolutions, state spaces, linear attention, sinks, ALiBi and a loss of its own.
KEEPS = ["lfm2_moe", "bamba", "qwen3_next", "gpt_oss", "bloom", "bart"]


def _gradients(model, inputs):
    model.zero_grad()
    torch.manual_seed(1)
    loss = model(**inputs).loss
    loss.backward()
    return [loss.detach(), *(each.grad for each in model.parameters() if each.grad is not None)]


def _compare(model_type, device, **options):
    """Whether it dropped the padding, or None if the plain model can't train."""
    torch.manual_seed(0)
    batches = [padded_batch("both", device, 3, 14, VOCAB), packed_batch(device, 2, 14, VOCAB)]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            plain = tiny_model(model_type, **options).to(device)
            patched = copy.deepcopy(plain)
            expected = [_gradients(plain, inputs) for inputs in batches]
    except Exception:
        return None
    hotops.patch(patched)
    for inputs, theirs in zip(batches, expected, strict=True):
        floor = 1e-4 * max(each.norm() for each in theirs)
        for ours, value in zip(_gradients(patched, inputs), theirs, strict=True):
            assert (ours - value).norm() < 2e-4 * (value.norm() + floor), (model_type, *inputs)
    return drops_padding(patched, batches[0])


@pytest.mark.parametrize("model_type", DROPS + KEEPS)
def test_a_family_is_right_and_drops_padding_if_it_may(model_type, device):
    assert _compare(model_type, device) is (model_type in DROPS)


@pytest.mark.parametrize("model_type", ["qwen2_vl", "gemma3"])
def test_text_through_a_multimodal_model(model_type):
    assert _compare(model_type, "cpu", auto_class=AutoModelForImageTextToText)


def test_layers_that_share_keys_and_values():
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    assert _compare("gemma4_text", "cpu", num_kv_shared_layers=2, per_layer_config={}, **layers)


def test_image_tokens_that_see_each_other():
    plain = tiny_model("gemma3")
    patched, inputs = patched_copy(plain), padded_batch("left", vocab=VOCAB)
    inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    inputs["token_type_ids"][0, 3:9] = 1
    torch.testing.assert_close(_gradients(patched, inputs), _gradients(plain, inputs))


def test_no_architecture_is_wrong(exhaustive):
    if not exhaustive:
        pytest.skip("takes minutes: pass --exhaustive")
    assert sum(bool(_compare(name, "cpu")) for name in TYPES) > len(TYPES) / 4
