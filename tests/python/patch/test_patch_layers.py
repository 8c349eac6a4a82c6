"""Whole layers and self-attention as fused ops: where they apply, and where they must not."""

import copy

import pytest
import torch
from patch_models import assert_agree, assert_same_step, batch, build, error, pair, step
from torch import nn
from transformers.models.llama import modeling_llama

import hotops
from profiled import op_counts

WHOLE = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text"]


def full_batch(device="cpu"):
    ids = batch(device)["input_ids"]
    return {"input_ids": ids, "labels": ids}


def fused_calls(function):
    counts = op_counts(function)
    return counts["hotops::sublayer"], counts["hotops::_forking_norm"]


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("family", WHOLE)
def test_a_layer_is_three_ops(device, family, use_cache):
    plain, patched = pair(family, device, use_cache=use_cache)
    inputs = full_batch(device)
    assert_same_step(patched, plain, inputs)
    assert fused_calls(lambda: patched(**inputs)) == (6, 0)


def test_a_default_device_does_not_stop_the_fusion(device):
    _, patched = pair("llama", device)
    inputs = full_batch(device)
    with torch.device(device):
        assert fused_calls(lambda: patched(**inputs)) == (6, 0)


def test_float32_weights_are_cast_together(device):
    plain, patched = pair("qwen3", device, use_cache=False)
    inputs = full_batch(device)
    exact, theirs, ours = (
        step(plain, inputs),
        step(plain, inputs, True),
        step(patched, inputs, True),
    )
    for name in exact.keys() - {"loss"}:
        assert error(ours[name], exact[name]) < 2 * error(theirs[name], exact[name]) + 0.01 < 0.5
    layer, x = patched.model.layers[0], torch.randn(1, 5, 32, device=device)
    tables = patched.model.rotary_emb(x, torch.arange(5, device=device)[None])
    with torch.profiler.profile(record_shapes=True) as profile, torch.autocast(device):
        layer(x, position_embeddings=tables)
    copies = [each for each in profile.events() if each.name == "hotops::_copy_matrices"]
    casts = [each.input_shapes[0] for each in profile.events() if each.name == "aten::_to_copy"]
    assert len(copies) == 2
    assert [48, 32] not in casts


PARTS = ["input_layernorm", "self_attn", "post_attention_layernorm", "mlp", "mlp.act_fn"]
PARTS += [f"self_attn.{name}" for name in ("q_proj", "k_norm", "o_proj")] + ["mlp.down_proj"]


@pytest.mark.parametrize("part", PARTS)
def test_a_hook_on_any_part_runs(part):
    def double(module, args, output):
        return (2 * output[0], *output[1:]) if isinstance(output, tuple) else 2 * output

    plain, patched = pair("qwen3")
    step(patched, full_batch())
    for model in (plain, patched):
        model.model.layers[1].get_submodule(part).register_forward_hook(double)
    assert_same_step(patched, plain, full_batch())


@pytest.mark.parametrize("hooked_pass", ["forward", "backward"])
def test_a_checkpoints_second_run_repeats_the_first(hooked_pass):
    plain, patched = pair("qwen3", use_cache=False)
    patched.gradient_checkpointing_enable()
    inputs = full_batch()
    hook = lambda: nn.modules.module.register_module_forward_hook(lambda *_: None)  # noqa: E731
    handle = hook() if hooked_pass == "forward" else None
    loss = patched(**inputs).loss
    handle = hook() if handle is None else handle.remove()
    try:
        loss.backward()
    finally:
        if handle is not None:
            handle.remove()
    gradients = {name: p.grad for name, p in patched.named_parameters()}
    assert_agree(gradients | {"loss": loss}, step(plain, inputs))


def test_two_checkpointed_passes_may_differ_in_their_hooks():
    ids, gradients = full_batch()["input_ids"], []
    for model in pair("llama", use_cache=False):
        model.gradient_checkpointing_enable()
        loss = model(ids, labels=ids).loss
        with model.model.layers[0].self_attn.register_forward_hook(lambda *_: None):
            loss = loss + model(ids[:, 1:], labels=ids[:, 1:]).loss
        loss.backward()
        gradients.append({name: p.grad for name, p in model.named_parameters()})
    assert_agree(*gradients)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_constant_input_stays_constant(checkpointing):
    embeds, labels, gradients = torch.randn(3, 13, 32), full_batch()["labels"], []
    for model in pair("llama", use_cache=False):
        model.model.embed_tokens.requires_grad_(False)
        if checkpointing:
            model.gradient_checkpointing_enable()
        for _ in range(2):
            gradients.append(step(model, {"inputs_embeds": embeds, "labels": labels}))
        assert not embeds.requires_grad
    assert_agree(gradients[3], gradients[1])


def test_changed_attributes_are_followed():
    plain, patched = pair("llama", attention_dropout=0.0)
    inputs = full_batch()
    for scaling in torch.linspace(0.1, 2, 12).tolist():  # More often than it is traced again.
        for model in (plain, patched):
            model.model.layers[0].self_attn.scaling = scaling
        assert_same_step(patched, plain, inputs)
    for model in (plain, patched):
        model.set_attn_implementation("eager")
    assert_same_step(patched, plain, inputs)


def test_a_replaced_rotary_function_is_followed(monkeypatch):
    plain, patched = pair("llama")
    step(patched, full_batch())
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, 2 * k))
    assert_same_step(patched, plain, full_batch())


class Swapped(modeling_llama.LlamaAttention):
    """Nearly Llama's: it gives the rotation its tables the other way round."""

    def forward(self, hidden_states, position_embeddings, **kwargs):
        cos, sin = position_embeddings
        return super().forward(hidden_states, (sin, cos), **kwargs)


class Scaled(modeling_llama.LlamaAttention):
    def forward(self, hidden_states, position_embeddings, **kwargs):
        output, weights = super().forward(hidden_states, position_embeddings, **kwargs)
        return output * 2, weights


class Parallel(modeling_llama.LlamaDecoderLayer):
    def forward(self, x, **kwargs):
        attended, _ = self.self_attn(self.input_layernorm(x), **kwargs)
        return x + attended + self.mlp(self.post_attention_layernorm(x))


class Multiplied(modeling_llama.LlamaDecoderLayer):
    def forward(self, x, **kwargs):
        x = self.self_attn(self.input_layernorm(x), **kwargs)[0] * 0.5 + x
        return x + self.mlp(self.post_attention_layernorm(x)) * 3


class NormedResidual(modeling_llama.LlamaDecoderLayer):
    def forward(self, x, **kwargs):
        x = self.input_layernorm(x)
        x = x + self.self_attn(x, **kwargs)[0]
        return x + self.mlp(self.post_attention_layernorm(x))


class Branching(modeling_llama.LlamaDecoderLayer):
    def forward(self, x, **kwargs):
        x = x + self.self_attn(self.input_layernorm(x), **kwargs)[0]
        scale = 2 if x.shape[1] > 4 else 1
        return x + self.mlp(self.post_attention_layernorm(x)) * scale


@pytest.mark.parametrize("cls", [Swapped, Scaled, Parallel, Multiplied, NormedResidual, Branching])
def test_layers_that_nearly_match(cls):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(build("llama"))
        for module in models[-1].modules():
            if type(module) is cls.__bases__[0]:
                module.__class__ = cls
    report = hotops.patch(models[0])
    assert ("one op for each half" in report.swapped["model.layers.0"]) == (cls is Multiplied)
    assert_same_step(*models, full_batch())


def test_a_whole_step_in_a_cuda_graph(cuda):
    models = [pair("qwen3", cuda, use_cache=False)[1]]
    models.append(copy.deepcopy(models[0]))
    ids = batch(cuda)["input_ids"]

    def stepper(model):
        optimizer = hotops.optim.AdamW(model.parameters(), max_grad_norm=1.0)

        def train():
            with torch.autocast(cuda, torch.bfloat16, cache_enabled=False):
                loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return train

    eager, captured = map(stepper, models)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        captured()
    with torch.cuda.graph(graph, stream=stream):
        loss = captured()
    first = eager()
    for _ in range(20):
        ids.copy_(ids.roll(1, 0))
        graph.replay()
        torch.testing.assert_close(loss, eager(), rtol=2e-2, atol=0)
    assert loss < 0.9 * first
