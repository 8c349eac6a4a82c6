"""attach: training and generating with transformers' models."""

import copy
import pickle
import warnings

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from attached_models import (
    CACHE,
    LLAMA,
    assert_close,
    assert_same_generation,
    each_family,
    generate,
    left_padded,
    loss_and_gradients,
    main_families,
    plain_model,
    small_hasher,
    tokens,
    with_memory,
)
from engram_oracle import VOCAB, randomize

import hotops
from hotops.ngram import (
    CombinedOptimizer,
    NGramHasher,
    SparseRowAdam,
    attach,
    from_pretrained,
    prepare_trainer,
)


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


def training_batch(kind, device):
    batch, positions = left_padded(device), torch.arange(9, device=device)
    if kind == "padded":
        return {**batch, "position_ids": positions[None]}
    mask = (positions // 5 == positions[:, None] // 5).tril()[None, None]
    batch["attention_mask"] = mask if kind == "4-D mask" else None
    return {**batch, "position_ids": positions[None] % 5, "use_cache": False}


@pytest.mark.parametrize("kind", ["padded", "packed", "4-D mask"])
def test_training_adds_no_wait_for_the_gpu(cuda, kind):
    def count_waits(model):
        batch = training_batch(kind, cuda)
        loss_and_gradients(model, batch)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                loss_and_gradients(model, batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    assert count_waits(with_memory("llama", cuda)) <= count_waits(plain_model("llama", cuda))


@pytest.mark.parametrize("kind", ["padded", "packed", "4-D mask"])
def test_a_training_step_compiles(kind):
    torch.compiler.reset()
    model = with_memory("llama", hasher=small_hasher(layer_ids=[1]))
    batch = training_batch(kind, "cpu")
    expected = loss_and_gradients(model, batch)
    model.compile(fullgraph=True, backend="eager")
    assert_close(loss_and_gradients(model, batch), expected)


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


def test_small_updates_survive_in_a_bfloat16_model(device):
    model, batch = plain_model("llama", device).bfloat16(), {"input_ids": tokens(8, 32, device)}
    engram = attach(model, small_hasher(), 4)[0]
    start = copy.deepcopy(engram)
    optimizer = torch.optim.Adam(model.parameters(), 5e-5)
    for _ in range(5):
        loss_and_gradients(model, batch)
        optimizer.step()
    for name in "embedding.weight", "key_norm":
        assert (engram.get_parameter(name) != start.get_parameter(name)).float().mean() > 0.9
    assert model(**batch).logits.dtype == torch.bfloat16


@pytest.mark.parametrize("has_token_map", [False, True])
def test_every_id_of_a_padded_or_resized_vocabulary(device, tmp_path, has_token_map):
    known = VOCAB - 8
    vocabulary = {"token_map": torch.arange(known) // 2} if has_token_map else {"vocab_size": known}
    model = with_memory("llama", device, NGramHasher(**vocabulary, heads=4, table_size=1000))
    old_ids = tokens(2, 9, device) % known
    before = model(old_ids).logits
    assert model(torch.arange(VOCAB, device=device)[None]).logits.isfinite().all()
    model.resize_token_embeddings(4 * VOCAB, mean_resizing=False)
    assert_close(model(old_ids).logits[..., :VOCAB], before)
    ids = torch.arange(4 * VOCAB, device=device)[None]
    model.save_pretrained(tmp_path)
    assert_close(from_pretrained(tmp_path).to(device)(ids).logits, model(ids).logits)

    hasher = model.model.layers[0].engram.embedding.hasher
    codes = [(i // 2 if i < known else -i) if has_token_map else i for i in range(4 * VOCAB)]
    first, second = hasher.multipliers[0, :2].tolist()
    bigrams = [
        (code * first ^ previous * second) % 2**64 % hasher.primes[0, 0].item()
        for previous, code in zip([0, *codes], codes, strict=False)
    ]
    assert hasher(ids)[0, :, 0, 0].tolist() == bigrams


@pytest.mark.parametrize("family", ["gemma3n_text", "deepseek_v4"])
def test_several_residual_branches(device, tmp_path, family):
    model, ids = plain_model(family, device), tokens(3, 6, device)
    before = model(ids).logits
    engrams = attach(model, small_hasher(), 4)
    assert [engram.branches for engram in engrams] == [2, 2]
    assert_close(model(ids).logits, before)
    randomize(engrams[0])
    assert not torch.allclose(model(ids).logits, before)
    assert_same_generation(model, {"input_ids": ids}, {"max_new_tokens": 3})
    model.save_pretrained(tmp_path)
    assert_close(from_pretrained(tmp_path).to(device)(ids).logits, model(ids).logits)


@pytest.mark.parametrize("family", ["gemma3", "llava"])
def test_a_multimodal_model(device, tmp_path, family):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 3}
    config = transformers.AutoConfig.for_model(
        family,
        text_config={
            **sizes,
            **LLAMA,
            "vocab_size": VOCAB,
            "bos_token_id": None,
            "eos_token_id": None,
        },
        vision_config={**sizes, "intermediate_size": 8, "image_size": 8, "patch_size": 4},
        image_token_index=0,
        **({"mm_tokens_per_image": 4} if family == "gemma3" else {}),
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).to(device).eval()
    ids = tokens(2, 9, device)
    ids[:, 2:6] = 0
    batch = {"input_ids": ids, "pixel_values": torch.randn(2, 3, 8, 8).to(device)}
    batch["attention_mask"] = torch.ones_like(ids)
    before = model(**batch).logits
    engrams = attach(model, small_hasher(), 4)
    assert torch.equal(model(**batch).logits, before)
    randomize(engrams[0])
    text = tokens(2, 9, device)
    assert_close(model(text).logits, model.lm_head(model.model.language_model(text)[0]))
    generated = generate(model, batch, max_new_tokens=3, suppress_tokens=[0])
    whole = model(generated.sequences, pixel_values=batch["pixel_values"]).logits
    assert_close(torch.stack(generated.logits, 1), whole[:, 8:-1])
    model.save_pretrained(tmp_path)
    assert_close(from_pretrained(tmp_path).to(device)(**batch).logits, model(**batch).logits)


def test_refuses_an_old_transformers(monkeypatch, tmp_path):
    model = plain_model("llama")
    monkeypatch.setattr("transformers.__version__", "5.3.0")
    for call in lambda: attach(model, small_hasher()), lambda: from_pretrained(tmp_path):
        with pytest.raises(ImportError, match=r"5\.4 or newer, but 5\.3\.0"):
            call()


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


def test_copies_are_independent():
    model, ids = with_memory("llama"), tokens(2, 9)
    expected = model(ids).logits
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    randomize(model)
    assert all(torch.equal(each(ids).logits, expected) for each in copies)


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
