"""Tiny models of each family, and the comparisons that the tests share."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama import modeling_llama

import hotops
from profiled import op_names

VOCAB = 101
_GEMMA = {"head_dim": 16, "sliding_window": 5, "final_logit_softcapping": 2.0}
_OPTIONS = {
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "llama": {"mlp_bias": True},
    "mistral": {"sliding_window": 5},
    "phi3": {"partial_rotary_factor": 0.5},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
}
FAMILIES = list(_OPTIONS)


def build(family, device="cpu", **options):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    if family != "gpt2":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2}
    ids = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(
        family, max_position_embeddings=64, **sizes | ids | _OPTIONS[family] | options
    )
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # Fresh gains and biases are all alike, and would hide a mix-up.
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.to(device).train()


def patched_copy(model, **options):
    model = copy.deepcopy(model)
    hotops.patch(model, **options)
    return model


def pair(family, device="cpu", **options):
    plain = build(family, device, **options)
    return plain, patched_copy(plain)


def released_forward(argument, result):
    """A forward that looks as if another release of transformers' Llama had defined it."""
    defined = {}
    source = f"def forward(self, {argument}): return {result}"
    exec(compile(source, modeling_llama.__file__, "exec"), vars(modeling_llama), defined)
    return defined["forward"]


def batch(device="cpu", rows=3, length=13):
    """The second row ends in padding."""
    ids = torch.randint(3, VOCAB, (rows, length))
    mask = torch.ones_like(ids)
    mask[1, -4:] = 0
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def step(model, inputs, autocast=False):
    """The loss and every gradient."""
    model.zero_grad()
    with torch.autocast(next(model.parameters()).device.type, torch.bfloat16, enabled=autocast):
        loss = model(**inputs)[0]
    loss.backward()
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    return {"loss": loss.detach()} | {name.replace("_orig_mod.", ""): p.grad for name, p in trained}


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_agree(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert actual[name].dtype == expected[name].dtype, name
        assert error(actual[name], expected[name]) < 2e-5, name


def assert_same_step(patched, plain, inputs):
    assert_agree(step(patched, inputs), step(plain, inputs))


def ops_called(function):
    """The names of the hotops ops in a call, as the profiler sees them."""
    names = op_names(function)
    return {name.removeprefix("hotops::") for name in names if name.startswith("hotops::")}


def is_unread(logits):
    """Whether the logits are lazy, and have not been computed."""
    return type(logits) is not torch.Tensor and getattr(logits, "deferred", logits).value is None
