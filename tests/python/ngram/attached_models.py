"""Tiny transformers models with and without Engram layers, and ways to compare them."""

import pytest
import torch
import transformers
from engram_oracle import VOCAB, randomize
from transformers.modeling_outputs import CausalLMOutputWithPast

from hotops.ngram import NGramHasher, attach

LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16}
FAMILIES = {
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "llama": LLAMA,
    "qwen3": LLAMA,
    "mistral": {**LLAMA, "sliding_window": 5},
    "gemma2": {**LLAMA, "sliding_window": 5},
    "phi3": {"intermediate_size": 48},
    "gpt_neox": {"intermediate_size": 48},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0},
    "gptj": {"rotary_dim": 8},
    "falcon": {},
    "bloom": {},
}
each_family = pytest.mark.parametrize("family", FAMILIES)
main_families = pytest.mark.parametrize("family", ["gpt2", "llama"])
# What transformers calls its cache depends on its version.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__annotations__ else "past_key_values"
OTHER_FAMILIES = {
    "recurrent_gemma": {**LLAMA, "lru_width": 32},
    "mamba": {},
    "openai-gpt": {},  # Its layers get a mask of shape [batch, 1, 1, seq].
    "rwkv": {"intermediate_size": 48},
    "gemma3n_text": {
        **LLAMA,
        "altup_num_inputs": 2,
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 4,
        "num_kv_shared_layers": 0,
        "laurel_rank": 4,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "activation_sparsity_pattern": [0.0] * 3,
    },
    "deepseek_v4": {
        **dict.fromkeys(("moe_intermediate_size", "q_lora_rank", "o_lora_rank", "head_dim"), 16),
        **dict.fromkeys(("n_routed_experts", "num_experts_per_tok", "o_groups", "hc_mult"), 2),
        "layer_types": ["sliding_attention"] * 3,
    },
}


def plain_model(family, device="cpu"):
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=VOCAB,
        hidden_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=None,
        **(FAMILIES | OTHER_FAMILIES)[family],
    )
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


def small_hasher(**options):
    return NGramHasher(VOCAB, **{"heads": 2, "table_size": 31, "layer_ids": (0, 2), **options})


def with_memory(family, device="cpu", hasher=None, **options):
    """As if trained: every part of the new layers affects the output."""
    model = plain_model(family)
    for engram in attach(model, hasher or small_hasher(), 4, **options):
        randomize(engram)
    return model.to(device)


def tokens(batch, length, device="cpu"):
    return torch.randint(1, VOCAB, (batch, length)).to(device)


def left_padded(device):
    ids = tokens(3, 9, device)
    ids[0, :4], ids[2, :8] = 0, 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def loss_and_gradients(model, *batches):
    model.train().zero_grad()
    loss = sum(model(**batch, labels=batch["input_ids"]).loss for batch in batches)
    loss.backward()
    return {"loss": loss.detach(), **{name: p.grad for name, p in model.named_parameters()}}


def generate(model, batch, **options):
    options = {"max_new_tokens": 12, "output_logits": True, **options}
    return model.generate(**batch, do_sample=False, return_dict_in_generate=True, **options)


def assert_same_generation(model, batch, shared=None, **cached):
    actual = generate(model, batch, **(shared or {}), **cached)
    expected = generate(model, batch, **(shared or {}), use_cache=False)
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))
    return actual
