"""Padded batches run only their real tokens, and give the plain model's loss and gradients."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from patch_models import VOCAB, assert_agree, assert_same_step, build, pair, patched_copy, step
from ragged_batches import (
    PADDINGS,
    Work,
    drops_padding,
    packed_batch,
    padded_batch,
    random_batch,
    work_of,
)
from tiny_models import tiny_model
from torch import nn
from torch.utils.checkpoint import checkpoint

import hotops
from hotops import ngram
from hotops._patch._varlen import skip_padding
from hotops._patch._varlen._layers import Unpadded


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "mistral"])
def test_random_masks_packings_and_labels(family, device):
    plain, patched = pair(family, device)
    for seed in range(20):
        assert_same_step(patched, plain, random_batch(seed + 100 * len(family), device))


@pytest.mark.parametrize("kind", PADDINGS)
def test_only_real_and_scored_tokens_run(kind, device):
    model, inputs = patched_copy(build("llama", device)), padded_batch(kind, device, rows=8)
    scored = (inputs["labels"].roll(-1, 1) != -100)[:, :-1]
    needed = inputs["attention_mask"].bool()
    needed[:, :-1] |= scored
    work = work_of(model, inputs)
    assert needed.sum() <= work.attended / 2 < needed.sum() + 16
    assert scored.sum() <= work.head_rows < scored.sum() + 16
    assert not work.has_dense_mask(8, 24)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(family, reentrant, device):
    plain, patched = pair(family, device)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    first, second = padded_batch("left", device), padded_batch("holes", device, length=17)
    for model in (plain, patched):  # Each layer must run again on its own batch's layout.
        (model(**first).loss + model(**second).loss).backward()
    assert_agree(*({n: p.grad for n, p in m.named_parameters()} for m in (patched, plain)))
    assert drops_padding(patched, first)


@pytest.mark.parametrize("family", ["llama", "gpt2"])  # GPT-2 passes its mask by position.
def test_checkpoints_whose_arguments_are_offloaded(family):
    plain, patched = pair(family)
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    for inputs in (padded_batch("left"), packed_batch()):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            ours = step(patched, inputs)
        assert_agree(ours, step(plain, inputs))


def test_other_forms_of_the_arguments():
    plain, patched = pair("llama")
    inputs = padded_batch("left")
    ids, mask, labels = inputs["input_ids"], inputs["attention_mask"], inputs["labels"]
    for changed in (
        {"attention_mask": mask.bool()},
        {"attention_mask": mask.bfloat16()},
        {"shift_labels": ids.masked_fill(ids % 3 == 0, -100), "num_items_in_batch": 9},
        {"labels": labels.masked_fill(labels < 0, 5), "ignore_index": 5},
        {"return_dict": False},
    ):
        assert_same_step(patched, plain, inputs | changed)
        assert drops_padding(patched, inputs | changed)
    embeds = torch.randn(4, 24, 32, requires_grad=True)
    inputs |= {"input_ids": None, "inputs_embeds": embeds}
    ours, theirs = (torch.autograd.grad(m(**inputs).loss, embeds) for m in (patched, plain))
    torch.testing.assert_close(ours, theirs)
    assert drops_padding(patched, inputs)


def test_rotary_tables_that_depend_on_the_longest_position():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    plain, patched = pair("llama", rope_parameters=rope)
    inputs = padded_batch(length=100)
    inputs["attention_mask"][:, 50:], inputs["labels"][:, 50:] = 0, -100
    assert_same_step(patched, plain, inputs)
    assert drops_padding(patched, inputs)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_the_default_cache_continues_as_the_plain_one(family):
    inputs = padded_batch("left") | {"use_cache": None}
    mask = nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
    logits = []
    for model in pair(family):
        output = model(**inputs)
        name = "cache" if "cache" in output else "past_key_values"
        following = inputs["input_ids"][:, :1]
        logits.append(model(following, attention_mask=mask, **{name: output[name]}).logits + 0)
    torch.testing.assert_close(*logits)
    assert drops_padding(model, inputs)


def test_logits_of_real_tokens():
    inputs = padded_batch("both")
    theirs, ours = (model(**inputs).logits + 0 for model in pair("llama"))
    real = inputs["attention_mask"].bool()
    torch.testing.assert_close(ours[real], theirs[real])
    assert ours.isfinite().all()


def _with_a_hook(name):
    def prepare(model):
        model.get_submodule(name).register_forward_hook(lambda *args: None)

    return prepare


def _with_another_loss(model):
    model.loss_function = lambda logits, **kwargs: logits.square().mean()


@pytest.mark.parametrize(
    "prepare",
    [
        *map(_with_a_hook, ["", "model", "model.layers.0.mlp", "model.norm", "lm_head"]),
        _with_another_loss,
        lambda model: model.eval(),
        lambda model: hotops.patch(model, keep_logits=True),
        lambda model: model.set_attn_implementation("eager"),
        lambda model: setattr(model.config, "output_hidden_states", True),
    ],
)
def test_padding_that_may_be_read_is_computed(prepare):
    plain, patched = pair("llama")
    inputs = padded_batch()
    assert drops_padding(patched, inputs)
    prepare(patched)
    torch.testing.assert_close(patched(**inputs).logits + 0, plain(**inputs).logits)


def test_hidden_states_are_whole_and_asking_for_them_once_costs_nothing_later():
    plain, patched = pair("llama")
    inputs = padded_batch()
    ours, theirs = (m(**inputs, output_hidden_states=True).hidden_states for m in (patched, plain))
    torch.testing.assert_close(ours, theirs)
    patched.enable_input_require_grads()  # A hook on the embedding.
    assert drops_padding(patched, inputs)


def test_a_mixture_with_and_without_its_auxiliary_loss():
    plain, inputs = tiny_model("qwen3_moe"), padded_batch("left")
    patched = patched_copy(plain)
    assert_same_step(patched, plain, inputs)
    assert drops_padding(patched, inputs)
    assert_same_step(patched, plain, inputs | {"output_router_logits": True})


class _Around(nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, x):
        return self.inner(self.function(self, x))


def _stash(module, x):
    module.seen = x
    return x


def _with_capacity(module, x):
    chosen = x[..., :1].flatten(0, 1) > 0
    return x * (chosen.cumsum(0) < 1000).view(*x.shape[:2], 1)


_MIXERS = {
    "shift": lambda m, x: x + x.roll(1, 1),
    "shift by padding": lambda m, x: x + nn.functional.pad(x, (0, 0, 1, -1)),
    "zero convolution": lambda m, x: x + torch.conv1d(x.mT, torch.zeros(32, 32, 3), padding=1).mT,
    "mean of the batch": lambda m, x: x - x.mean(0),
    "softmax along the row": lambda m, x: x.softmax(1),
    "reinterpreted memory": lambda m, x: x.reshape(len(x), 32, -1).mT,
    "place in the row": lambda m, x: x * torch.arange(x.shape[1])[:, None].cos(),
    "length of the row": lambda m, x: x * x.shape[1] ** -0.5,
    "a whole number of tokens": lambda m, x: x / x.shape[1],
    "router with room to spare": _with_capacity,
    "kept for another loss": _stash,
}


@pytest.mark.parametrize("mixer", _MIXERS)
def test_a_layer_that_mixes_tokens_keeps_the_padding(mixer):
    plain, patched = pair("llama", num_hidden_layers=1)
    inputs = padded_batch()
    for model in (plain, patched):
        layer = model.model.layers[0]
        layer.mlp = _Around(layer.mlp, _MIXERS[mixer])
    assert_same_step(patched, plain, inputs)
    assert not drops_padding(patched, inputs)


@pytest.mark.parametrize("keeps_tensors", [False, True])
def test_a_layer_that_writes_to_a_list_sees_only_real_calls(keeps_tensors):
    seen = []

    def record(module, x):
        seen.append(x if keeps_tensors else x.shape)
        return x

    model = patched_copy(build("llama", num_hidden_layers=1))
    model.model.layers[0].mlp = _Around(model.model.layers[0].mlp, record)
    assert drops_padding(model, padded_batch()) is not keeps_tensors
    assert len(seen) == 1


def test_a_module_that_is_added_later_is_noticed():
    model, inputs = patched_copy(build("llama", num_hidden_layers=1)), padded_batch()
    model.model.norm = _Around(model.model.norm, lambda m, x: x.softmax(-1))
    assert drops_padding(model, inputs)
    model.model.norm = _Around(model.model.norm, _MIXERS["shift"])
    assert not drops_padding(model, inputs)


def test_lora(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False
    )
    plain = peft.get_peft_model(build("llama", device), config)
    patched, inputs = patched_copy(plain), padded_batch("left", device)
    assert_same_step(patched, plain, inputs)
    assert drops_padding(patched, inputs)


def test_a_hook_on_an_adapter_around_the_embedding():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens"])
    model = patched_copy(peft.get_peft_model(build("llama"), config))
    model.enable_input_require_grads()
    assert drops_padding(model, padded_batch())


@pytest.mark.parametrize("reads_padding", [False, True])
def test_a_second_loss_that_reads_padding_is_noticed(reads_padding, device):
    plain, patched = pair("llama", device)
    inputs = padded_batch("left", device)
    weights = 1 if reads_padding else inputs["attention_mask"]

    def gradients(model):
        model.zero_grad()
        output = model(**inputs)
        (output.loss + (output.logits.logsumexp(-1) * weights).mean()).backward()
        return {name: p.grad for name, p in model.named_parameters()}

    gradients(patched)
    with pytest.warns(match="read logits of padding") if reads_padding else nullcontext():
        assert_agree(gradients(patched), gradients(plain))
    assert drops_padding(patched, inputs) is not reads_padding


def test_the_reason_for_keeping_padding_is_logged_once(caplog):
    model, inputs = patched_copy(build("llama")), padded_batch()
    with caplog.at_level("INFO", "hotops"):
        for _ in range(2):
            model(**inputs, output_hidden_states=True)
    assert caplog.messages == ["LlamaModel keeps its padding: output_hidden_states is set"]


def test_other_threads_that_call_the_model_meanwhile(monkeypatch):
    plain, patched = pair("llama")
    ours, other = padded_batch(), padded_batch("left", length=17)
    run, results = Unpadded.run, []

    def interrupted(*args):
        monkeypatch.undo()
        with ThreadPoolExecutor(1) as thread:
            results.append(thread.submit(patched, other["input_ids"]).result().logits + 0)
            results.append(thread.submit(patched, **other).result().loss)
        return run(*args)

    monkeypatch.setattr(Unpadded, "run", interrupted)
    assert_same_step(patched, plain, ours)
    torch.testing.assert_close(results, [plain(other["input_ids"]).logits, plain(**other).loss])


def test_engram_layers(device):
    plain = build("llama", device)
    hasher = ngram.NGramHasher(VOCAB, table_size=101, layer_ids=[1])
    for engram in ngram.attach(plain, hasher, head_dim=8):
        for parameter in engram.parameters():
            nn.init.normal_(parameter, std=0.3)
    patched = patched_copy(plain)
    for inputs in (padded_batch("right", device), packed_batch(device)):
        assert_same_step(patched, plain, inputs)


def test_no_tensor_waits_for_the_garbage_collector():
    model, inputs = patched_copy(build("llama")), padded_batch() | {"use_cache": True}
    step(model, inputs)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        step(model, inputs)
        gc.collect()
        assert not any(type(each) is torch.Tensor for each in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_growing_token_counts_leave_no_memory_behind(cuda):
    model = patched_copy(build("llama", cuda, hidden_size=256, intermediate_size=4096).bfloat16())
    inputs = padded_batch(device=cuda, rows=64, length=512)
    inputs["labels"] = inputs["input_ids"].clone()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    for length in range(200, 500, 20):
        inputs["attention_mask"][:] = torch.arange(512, device=cuda) < length
        labels = inputs["labels"].masked_fill(inputs["attention_mask"] == 0, -100)
        step(model, inputs | {"labels": labels})
    assert torch.cuda.max_memory_reserved() < 2.5 * torch.cuda.max_memory_allocated()


def test_a_batch_without_labels(device):
    model, inputs = patched_copy(build("llama", device)), padded_batch(device=device)
    inputs["labels"][:] = -100
    assert model(**inputs).loss.isnan()
    assert not any(each.any() for each in step(model, inputs | {"num_items_in_batch": 5}).values())


def test_a_backbone_that_is_asked_to_skip_padding(device):
    plain, patched = (model.model.eval() for model in pair("gemma3_text", device))
    inputs = padded_batch("both", device)
    del inputs["labels"]
    scored = torch.rand(4, 24, device=device) < 0.1
    assert not drops_padding(patched, inputs)
    with torch.no_grad(), skip_padding(scored), Work() as work:
        ours = patched(**inputs).last_hidden_state
    assert work.attended < 2 * 4 * 24
    read = scored | inputs["attention_mask"].bool()
    torch.testing.assert_close(ours[read], plain(**inputs).last_hidden_state[read])


def test_a_checkpoint_around_the_backbone_runs_the_same_way_twice():
    inputs = padded_batch()
    real, gradients = inputs["attention_mask"].bool(), []
    for model in pair("llama"):
        with skip_padding():
            output = checkpoint(
                model.model, inputs["input_ids"], real, use_cache=False, use_reentrant=False
            )
        output[0][real].sum().backward()
        gradients.append({name: p.grad for name, p in model.model.named_parameters()})
    assert_agree(*gradients)


def test_the_model_and_the_random_state_stay_as_they_are():
    model, inputs = patched_copy(build("llama")), padded_batch()
    before = copy.deepcopy(model.config.__dict__), set(vars(model.model)), torch.get_rng_state()
    assert drops_padding(model, inputs)
    assert (model.config.__dict__, set(vars(model.model))) == before[:2]
    assert torch.equal(torch.get_rng_state(), before[2])
