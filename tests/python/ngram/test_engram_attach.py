"""attach: training, saving, reloading and generating with transformers' models."""

import copy
import json
import pickle

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from engram_oracle import VOCAB, randomize
from safetensors.torch import load_file, save_file
from transformers.modeling_outputs import CausalLMOutputWithPast

import hotops
from hotops.ngram import (
    CombinedOptimizer,
    NGramHasher,
    SparseRowAdam,
    attach,
    from_pretrained,
    prepare_trainer,
)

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


RECURRENT = {"recurrent_gemma": {**LLAMA, "lru_width": 32}, "rwkv": {"intermediate_size": 48}}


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
        **(FAMILIES | RECURRENT)[family],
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


@each_family
def test_changes_nothing_at_first_and_then_trains_every_part(device, family):
    model, batch = plain_model(family, device), left_padded(device)
    before = model(**batch).logits
    engrams = attach(model, small_hasher(), 4)
    assert torch.equal(model(**batch).logits, before)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        loss_and_gradients(model, batch)
        optimizer.step()
    assert all(p.grad.isfinite().all() and p.grad.any() for e in engrams for p in e.parameters())


@main_families
def test_is_the_layer_added_to_the_blocks_input(device, family):
    model, ids = plain_model(family, device), tokens(2, 9, device)
    by_hand = copy.deepcopy(model)
    (engram,) = attach(model, small_hasher(layer_ids=[1]), 4)
    randomize(engram)
    block = by_hand.transformer.h[1] if family == "gpt2" else by_hand.model.layers[1]
    block.register_forward_pre_hook(lambda _, args: (args[0] + engram(args[0], ids), *args[1:]))
    assert torch.equal(model(ids).logits, by_hand(ids).logits)
    assert_close(model.base_model(ids, return_dict=False)[0], by_hand.base_model(ids)[0])


@each_family
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_of_two_passes(device, family, reentrant):
    model = with_memory(family, device)
    batches = left_padded(device), {"input_ids": tokens(3, 9, device)}
    expected = loss_and_gradients(model, *batches)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(loss_and_gradients(model, *batches), expected)


def test_torchs_checkpoint_wrapper():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model, batch = with_memory("llama"), {**left_padded("cpu"), "use_cache": False}
    expected = loss_and_gradients(model, batch)
    model.model.layers[2] = checkpoint_wrapper(model.model.layers[2])
    assert_close(list(loss_and_gradients(model, batch).values()), list(expected.values()))


@main_families
def test_padding_changes_no_logit(device, family):
    model, ids = with_memory(family, device), tokens(1, 12, device)
    mask = torch.tensor([[0] * 3 + [1] * 7 + [0] * 2], device=device)
    padded = model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    assert_close(padded.logits[:, 3:10], model(ids[:, 3:10]).logits)


@main_families
@pytest.mark.parametrize("as_4d_mask", [False, True])
def test_packed_documents_are_as_if_alone(device, family, as_4d_mask):
    model, ids, sizes = with_memory(family, device), tokens(2, 15, device), [4, 1, 10]
    positions = torch.cat([torch.arange(size, device=device) for size in sizes])[None]
    documents = (positions[0] == 0).cumsum(0)
    mask = (documents == documents[:, None]).tril().expand(2, 1, 15, 15) if as_4d_mask else None
    packed = model(ids, attention_mask=mask, position_ids=positions, use_cache=False).logits
    assert_close(packed, torch.cat([model(part).logits for part in ids.split(sizes, 1)], 1))


@main_families
@pytest.mark.parametrize("patch_first", [False, True])
def test_with_patch(device, family, patch_first):
    expected, batch = with_memory(family, device), left_padded(device)
    model = plain_model(family, device)
    if patch_first:
        hotops.patch(model)
    attach(model, small_hasher(), 4)
    if not patch_first:
        assert not hotops.patch(model).left_alone
    model.load_state_dict(expected.state_dict())
    model.gradient_checkpointing_enable()
    assert_close(loss_and_gradients(model, batch), loss_and_gradients(expected, batch))
    assert_same_generation(model.eval(), batch)
    hotops.unpatch(model)
    assert torch.equal(model(**batch).logits, expected.eval()(**batch).logits)


def test_a_training_step_compiles():
    torch.compiler.reset()
    model, batch = with_memory("llama", hasher=small_hasher(layer_ids=[1])), left_padded("cpu")
    batch["position_ids"] = torch.arange(9)[None]
    expected = loss_and_gradients(model, batch)
    model.compile(fullgraph=True, backend="eager")
    assert_close(loss_and_gradients(model, batch), expected)


def generate(model, batch, **options):
    options = {"max_new_tokens": 12, "output_logits": True, **options}
    return model.generate(**batch, do_sample=False, return_dict_in_generate=True, **options)


def assert_same_generation(model, batch, shared=None, **cached):
    actual = generate(model, batch, **(shared or {}), **cached)
    expected = generate(model, batch, **(shared or {}), use_cache=False)
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))
    return actual


@each_family
@pytest.mark.parametrize("beams", [1, 3])
def test_generates_as_without_a_cache(device, family, beams):
    assert_same_generation(with_memory(family, device), left_padded(device), {"num_beams": beams})


@pytest.mark.parametrize(
    ("family", "attention"),
    [("gpt2", "sdpa"), ("llama", "eager"), ("mistral", "sdpa"), ("gemma2", "eager")],
)
def test_a_static_cache(device, family, attention):
    model = with_memory(family, device)
    model.set_attn_implementation(attention)
    for _ in range(2):
        batch = left_padded(device)
        assert_same_generation(model, batch, cache_implementation="static", disable_compile=True)


def test_a_static_cache_under_the_compiler():
    torch.compiler.reset()
    model = with_memory("llama")
    model.forward = torch.compile(model.forward, backend="eager")
    actual = generate(model, batch := left_padded("cpu"), cache_implementation="static")
    del model.forward
    assert_close(torch.stack(actual.logits), torch.stack(generate(model, batch).logits))


@main_families
def test_assisted_decoding(device, family):
    model, assistant = with_memory(family, device), with_memory(family, device)
    assistant.generation_config.assistant_confidence_threshold = 0.0
    batch = {"input_ids": tokens(1, 6, device).repeat(1, 2)}
    assert_same_generation(model, batch, assistant_model=assistant)
    assert_same_generation(model, batch, prompt_lookup_num_tokens=4)


@main_families
def test_a_second_turn_reuses_the_cache(device, family):
    model, batch = with_memory(family, device), left_padded(device)
    first = generate(model, batch, max_new_tokens=3)
    reply = left_padded(device)
    answered = torch.nn.functional.pad(batch["attention_mask"], (0, 3), value=1)
    batch = {
        "input_ids": torch.cat([first.sequences, reply["input_ids"]], 1),
        "attention_mask": torch.cat([answered, reply["attention_mask"]], 1),
    }
    for cache in (
        copy.deepcopy(first[CACHE]),
        pickle.loads(pickle.dumps(first[CACHE])),
        first[CACHE],
    ):
        assert_same_generation(model, batch, **{CACHE: cache})


@main_families
@torch.no_grad()
def test_follows_a_cache_that_is_changed_by_hand(device, family):
    model, ids = with_memory(family, device), tokens(2, 20, device)
    cache = model(ids[:, :18])[CACHE]
    cache.crop(-15)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([2, 0, 3], device=device))
    ids = ids[[1, 0, 1]]
    assert_close(model(ids[:, 3:], **{CACHE: cache}).logits, model(ids).logits[:, 3:])


@torch.no_grad()
def test_a_stored_cache_serves_the_reloaded_model(tmp_path):
    model, ids = with_memory("llama"), tokens(2, 12)
    model.save_pretrained(tmp_path)
    cache = pickle.loads(pickle.dumps(model(ids[:, :8])[CACHE]))
    logits = from_pretrained(tmp_path)(ids[:, 8:], **{CACHE: cache}).logits
    assert_close(logits, model(ids).logits[:, 8:])


def test_a_stack_that_returns_no_cache():
    assert_same_generation(with_memory("recurrent_gemma"), {"input_ids": tokens(2, 7)})


def test_refuses_a_cache_that_it_cannot_follow():
    with pytest.raises(TypeError, match="to be a transformers Cache"):
        generate(with_memory("rwkv"), {"input_ids": tokens(1, 7)})
    with pytest.raises(TypeError, match="need cache to be a transformers Cache"):
        with_memory("llama")(tokens(1, 1), cache=object(), use_cache=False)  # As generate_batch.


def test_float32_layers_keep_small_updates_in_a_bfloat16_model():
    model, batch = plain_model("llama").bfloat16(), {"input_ids": tokens(8, 32)}
    with pytest.warns(UserWarning, match="dense 16-bit table"):
        engram = attach(model, small_hasher(), 4)[0].float()
    start = copy.deepcopy(engram)
    optimizer = torch.optim.Adam(model.parameters(), 5e-5)
    for _ in range(5):
        loss_and_gradients(model, batch)
        optimizer.step()
    for name in "embedding.weight", "key_norm":
        assert (engram.get_parameter(name) != start.get_parameter(name)).float().mean() > 0.9


def test_refuses_what_it_cannot_hash():
    model, ids = with_memory("llama"), tokens(2, 5)
    with pytest.raises(ValueError, match="holds 5 positions"):
        model(ids, **{CACHE: plain_model("llama")(ids)[CACHE]})
    with pytest.raises(ValueError, match="inputs_embeds"):
        model(inputs_embeds=torch.randn(2, 5, 32))
    with pytest.raises(RuntimeError, match="without the input_ids"):
        model.model.layers[0](torch.randn(2, 5, 32))


def test_bad_arguments_change_nothing():
    model = plain_model("llama")
    with pytest.raises(ValueError, match="3 layers"):
        attach(model, small_hasher(layer_ids=(0, 3)))
    with pytest.raises(ValueError, match="conv_kernel"):
        attach(model, small_hasher(), conv_kernel=-1)
    with pytest.raises(TypeError, match="NGramHasher"):
        attach(model, None)
    with pytest.raises(TypeError, match="transformers model"):
        attach(torch.nn.Linear(2, 2), small_hasher())
    config = model.config
    attach(model, small_hasher())
    assert "hotops_engram" not in config.to_dict(), "other models may share that config"
    with pytest.raises(ValueError, match="already"):
        attach(model, small_hasher(layer_ids=[1]))


def test_trains_and_saves_beside_lora(tmp_path):
    import peft

    model, batch = plain_model("llama"), left_padded("cpu")
    attach(model, small_hasher(), 4)
    base = copy.deepcopy(model)
    config = peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=["engram"])
    model = peft.get_peft_model(model, config)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(3):
        gradients = loss_and_gradients(model, batch)
        optimizer.step()
    assert gradients[
        "base_model.model.model.layers.2.engram.modules_to_save.default.key_norm"
    ].any()
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    assert_close(loaded(**batch).logits, model.eval()(**batch).logits)
    assert_same_generation(loaded, batch)


def test_copies_are_independent():
    model, ids = with_memory("llama"), tokens(2, 9)
    expected = model(ids).logits
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    randomize(model)
    assert all(torch.equal(each(ids).logits, expected) for each in copies)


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


@pytest.fixture
def fresh_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def make_trainer(folder, device, sparse, **options):
    torch.manual_seed(0)
    model = plain_model("llama", device)
    tables = [e.embedding.weight for e in attach(model, small_hasher(), 4, sparse=sparse)]
    arguments = transformers.TrainingArguments(
        folder,
        **{"max_steps": 12, "learning_rate": 1e-2, "logging_steps": 1, "save_steps": 6, **options},
        use_cpu=device == "cpu",
        disable_tqdm=True,
        report_to=[],
    )
    data = [{"input_ids": row, "labels": row} for row in tokens(16, 12)]
    optimizer = None
    if sparse:
        rest = [p for p in model.parameters() if all(p is not table for table in tables)]
        lr = arguments.learning_rate
        optimizer = CombinedOptimizer([torch.optim.AdamW(rest, lr), SparseRowAdam(tables, 5 * lr)])
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, optimizers=(optimizer, None)
    )
    if sparse:
        prepare_trainer(trainer)
    return trainer


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.usefixtures("fresh_accelerate")
def test_trainer_trains_saves_and_resumes(device, tmp_path, sparse):
    trainer = make_trainer(tmp_path, device, sparse)
    table = trainer.model.model.layers[2].engram.embedding.weight
    start = table.detach().clone()
    trainer.train()
    assert logged(trainer, "loss")[-1] < 0.85 * logged(trainer, "loss")[0]
    assert not torch.equal(table, start)
    expected = trainer.model.state_dict()
    assert_close(from_pretrained(tmp_path / "checkpoint-12").to(device).state_dict(), expected)
    resumed = make_trainer(tmp_path, device, sparse)
    resumed.train(str(tmp_path / "checkpoint-6"))
    assert_close(resumed.model.state_dict(), expected)


@pytest.mark.parametrize(("max_grad_norm", "precision"), [(0.0, "bf16"), (0.1, "fp16")])
@pytest.mark.usefixtures("fresh_accelerate")
def test_trainer_measures_a_sparse_gradient_as_a_dense_one(
    device, tmp_path, max_grad_norm, precision
):
    options = {"max_steps": 6, "learning_rate": 0.0, "gradient_accumulation_steps": 2}
    options |= {"max_grad_norm": max_grad_norm, precision: device == "cuda"}
    options["gradient_checkpointing"] = True
    norms = []
    for sparse in False, True:
        trainer = make_trainer(tmp_path, device, sparse, **options)
        torch.nn.init.normal_(trainer.model.model.layers[0].engram.value_proj.weight, std=0.002)
        trainer.train()
        norms += logged(trainer, "grad_norm")[-1:]  # The first steps may overflow float16.
    assert 0 < norms[0] < 100
    assert norms[1] == pytest.approx(norms[0], rel=1e-3)
