"""A tiny model of any type that transformers has, with sizes and scales set by their names."""

import re

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

VOCAB = 131
_WIDTH, _HEADS, _HEAD = 64, 4, 16
_SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCAB,
    r"hidden_size|n_embd|d_model|embed_dim|emb_dim|word_embed_proj_dim|embedding_size|lru_width"
    r"|attention_hidden_size|out_hidden_size|embedding_dim|input_embedding_size|d_embed": _WIDTH,
    r"(\w+_)?intermediate_size(_mlp)?|(\w+_)?ffn_(dim|hidden_size)|d_ff|dff|n_inner|d_inner|dim_ff"
    r"|feed_forward_size": 96,
    r"num_attention_heads|n_heads?|num_heads|(en|de)coder_attention_heads|index_n_heads"
    r"|num_(en|de)coder_attention_heads|linear_num_(key|value)_heads|linear_num_heads": _HEADS,
    r"num_(global_)?key_value_heads|num_kv_heads|kv_n_heads|num_query_groups": 2,
    r"(\w+_)?head_dim|d_head|dim_head|kv_channels|mamba_d_head|d_kv": _HEAD,
    r"qk_(rope|nope)_head_dim|rotary_dim": _HEAD // 2,
    r"mamba_n_heads|mamba_num_heads|n_mamba_heads": 2 * _WIDTH // _HEAD,
    r"mamba_d_ssm": 2 * _WIDTH,
    r"(kv|q|o)_lora_rank|(mamba_)?d_state|(ssm_)?state_size|hidden_size_per_layer_input"
    r"|laurel_rank|adapter_rank|(mamba_)?chunk_size": 16,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts": 2,
    r"n_groups?|topk_group|mamba_n_groups|depth|first_k_dense_replace": 1,
    r"num_kv_shared_layers": 0,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions|context_length": 64,
    r"sliding_window|attention_chunk_size": 8,
    r"pad_token_id|pad_index": 0,
    r"bos_token_id|decoder_start_token_id": 1,
    r"eos_token_id": 2,
}
_DEPTH = r"num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers|num_blocks"
# At their defaults, most of these would hide a rule that forgot them.
_SCALES = {
    r"logit_scale|logits_scaling|(lm_head|residual|embedding)_multiplier|output_multiplier": 0.7,
    r"final_logit_softcapping|logits_soft_cap|output_logit_soft_cap": 3.0,
    r"\w*norm_eps(ilon)?": 1e-3,
}
_NEEDED = r"head_dim|num_key_value_heads|num_experts_per_tok|n_routed_experts"
_DROPOUT = r"\w*(dropout|pdrop|layerdrop|dropout_prob|dropout_rate|jitter_noise)"


# What some types need beyond that.
_SETTINGS = {
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"intermediate_size": 96},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def _layer_count(settings, depth):
    """As few as give each kind of layer that the first few have."""
    lists = [
        value for value in settings.values() if isinstance(value, list) and len(value) == depth
    ]
    firsts = [each.index(kind) for each in lists for kind in each[:6]]
    return min(depth, max(2, 1 + max(firsts, default=0)))


def _shrunk(settings):
    depths = [value for name, value in settings.items() if re.fullmatch(_DEPTH, name) and value]
    depth = depths[0] if depths else None
    layers = _layer_count(settings, depth) if depths else None
    tiny = {}
    for name, value in settings.items():
        is_number = type(value) in (int, float)
        if name == "per_layer_config" and value:
            value = {at: _shrunk(each) for at, each in value.items() if int(at) < layers}
        elif isinstance(value, dict) and name.endswith("_config"):
            value = _shrunk(value)
        elif name == "rope_parameters" and "_vl" in settings.get("model_type", "") and value:
            rotated = int(_HEAD * value.get("partial_rotary_factor", 1)) // 2
            value = value | {"mrope_section": [rotated - 2, 1, 1]}
        elif isinstance(value, list) and len(value) == depth:
            value = value[:layers]
        elif is_number and re.fullmatch(_DEPTH, name):
            value = layers
        elif is_number and re.fullmatch(_DROPOUT, name):
            value = type(value)(0)
        elif is_number or (value is None and re.fullmatch(_NEEDED, name)):
            for pattern, new in (_SIZES | _SCALES).items():
                value = new if re.fullmatch(pattern, name) else value
        tiny[name] = value
    if tiny.get("kv_lora_rank"):  # Latent attention has a key for each head.
        tiny["num_key_value_heads"] = _HEADS
        tiny |= {name: _HEAD // 2 for name in ("head_dim",) if name in tiny}
    if "is_decoder" in tiny:
        tiny["is_decoder"] = True
    return tiny


def tiny_config(model_type, **settings) -> PreTrainedConfig:
    default = AutoConfig.for_model(model_type)
    return type(default).from_dict(
        _shrunk(default.to_dict()) | _SETTINGS.get(model_type, {}) | settings
    )


def tiny_model(model_type, auto_class=AutoModelForCausalLM, **settings):
    """Raises if the type needs more than a change of sizes."""
    config = tiny_config(model_type, **settings)
    with torch.device("meta"):
        count = auto_class.from_config(config).num_parameters()
    if count > 8_000_000:
        raise ValueError(f"it would still have {count} parameters")
    model = auto_class.from_config(config, dtype=torch.float32)
    with torch.no_grad():  # Fresh gains and biases are all alike, and would hide a mix-up.
        for parameter in model.parameters():
            parameter += (0.2 if parameter.dim() == 1 else 0.05) * torch.randn_like(parameter)
    return model.train()
