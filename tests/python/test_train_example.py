import bz2
import dataclasses
import gzip
import json
import lzma
import shutil
import signal
import statistics
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch

import hotops
import train
from example_corpus import write_corpus
from hotops import Tokenizer
from trainer import corpus
from trainer.arguments import parse_arguments
from trainer.batches import Batches
from trainer.config import SIZES
from trainer.main import fingerprint
from trainer.models import MODELS
from trainer.step import Trainer, build_optimizer, compute_dtype

TEXT = corpus.read_text(None, None)[:20_000] + "naïve café"
EVERY_MODEL = pytest.mark.parametrize("model", MODELS)
# Each has a checkpoint at step 6, and all 12 losses.
STORED_RUNS = Path(__file__).with_name("stored_runs")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    Tokenizer.train([TEXT], 400).save(folder / "tokenizer.json")
    return folder


@pytest.fixture
def run(inputs, tmp_path):
    """Runs train.py in this process, and returns its exit status."""

    def run(out, *options, text=inputs / "text.txt", device="cpu"):
        defaults = {"--tokenizer": inputs / "tokenizer.json", "--steps": 12, "--context": 19}
        if text.is_dir():
            del defaults["--tokenizer"]
        kept = [f"{name}={value}" for name, value in defaults.items() if name not in options]
        words = (text, "--out", tmp_path / out, "--device", device, *kept, *options)
        return train.main([str(word) for word in words])

    yield run
    torch.use_deterministic_algorithms(False)
    torch.utils.deterministic.fill_uninitialized_memory = True


def losses_in(folder):
    return json.loads((folder / "losses.json").read_text())["losses"]


def assert_same_run(left, right):
    assert losses_in(left) == losses_in(right)
    weights = (torch.load(folder / "checkpoint.pt")["model"] for folder in (left, right))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@EVERY_MODEL
def test_the_loss_falls_and_a_sample_is_printed(device, model, run, tmp_path, capsys):
    assert run("run", "--model", model, "--steps", 40, "--prompt", "The object", device=device) == 0
    losses = losses_in(tmp_path / "run")
    assert len(losses) == 40
    assert statistics.fmean(losses[-5:]) < losses[0] - 0.7
    output = capsys.readouterr().out
    assert "tokens/s" in output
    assert "Sample:\nThe object" in output


def test_the_demo_trains_its_tokenizer_and_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    options = ["--out", str(tmp_path), "--steps", "4", "--device", "cpu"]
    assert train.main([*options, "--stop-at", "2"]) == train.main(options) == 0
    output = capsys.readouterr().out
    assert "Tokenizer: 4,096 tokens" in output
    assert "Resuming from step 2" in output


def test_a_text_file_gets_gpt2s_tokenizer(inputs, tmp_path, monkeypatch):
    tokenizer = inputs / "tokenizer.json"
    monkeypatch.setattr(corpus, "download_gpt2_tokenizer", lambda: tokenizer)
    assert train.main([str(inputs / "text.txt"), "--out", str(tmp_path), "--steps", "1"]) == 0
    identity = json.loads((tmp_path / "losses.json").read_text())["run"]
    assert identity["tokenizer"] == fingerprint(tokenizer.read_bytes())


@pytest.mark.parametrize(
    "options", [["--attention", "softmax"], ["--attention", "fused"], ["--compile"]], ids=" ".join
)
@EVERY_MODEL
def test_the_loss_follows_torchs(device, model, run, tmp_path, options):
    assert run("ours", "--model", model, "--dropout", 0, *options, device=device) == 0
    assert run("torch", "--model", model, "--dropout", 0, "--ops", "torch", device=device) == 0
    tolerance = 1e-3 if device == "cpu" else 3e-2
    expected = pytest.approx(losses_in(tmp_path / "torch"), abs=tolerance)
    assert losses_in(tmp_path / "ours") == expected


def test_llama_gives_the_loss_of_transformers_llama(device):
    transformers = pytest.importorskip("transformers")
    config = dataclasses.replace(SIZES["small"], layers=1, ngrams="input")
    ours = MODELS["llama"](config, torch.arange(128)).eval()
    for weights in ours.parameters():  # Large enough for every layer to matter.
        torch.nn.init.normal_(weights, mean=float(weights.dim() == 1), std=0.2)
    sizes = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    theirs = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=128, rms_norm_eps=1e-5, **sizes, **heads)
    )
    block = ours.blocks[0]
    in_their_order = [
        ours.tokens.weight,
        *block.attention.qkv.weight.split([96, 48, 48]),
        block.attention.out.weight,
        *block.gate_and_up.weight.chunk(2),
        *(layer.weight for layer in (block.down, block.attention_norm, block.mlp_norm, ours.norm)),
        ours.tokens.weight,
    ]
    theirs.load_state_dict(dict(zip(theirs.state_dict(), in_their_order, strict=True)))

    ids = torch.randint(128, (2, 20))
    expected = theirs(inputs_embeds=ours.tokens(ids) + ours.ngrams(ids), labels=ids).loss
    loss = ours.to(device)(ids[:, :-1].to(device), ids[:, 1:].to(device))
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)


def test_gpt2_gives_the_loss_of_transformers_gpt2(device):
    transformers = pytest.importorskip("transformers")
    config = dataclasses.replace(SIZES["small"], ngrams="none")
    ours = MODELS["gpt2"](config, torch.arange(128)).eval()
    for weights in ours.parameters():
        torch.nn.init.normal_(weights, mean=float(weights.dim() == 1), std=0.2)
    sizes = {"n_embd": 96, "n_layer": 2, "n_head": 4, "n_positions": 64}
    theirs = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=128, **sizes)).eval()
    # Their linear layers keep the weight transposed.
    in_their_order = [
        weights.t() if name.startswith("blocks") else weights
        for name, weights in ours.named_parameters()
    ] + [ours.tokens.weight]
    theirs.load_state_dict(dict(zip(theirs.state_dict(), in_their_order, strict=True)))

    ids = torch.randint(128, (2, 20))
    expected = theirs(ids, labels=ids).loss
    loss = ours.to(device)(ids[:, :-1].to(device), ids[:, 1:].to(device))
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)


@EVERY_MODEL
def test_the_model_does_not_see_the_future(device, model):
    model = MODELS[model](SIZES["small"], torch.arange(99)).to(device).eval()
    ids = torch.randint(98, (2, 19), device=device)
    targets = ids.masked_fill(torch.arange(19, device=device) >= 7, -100)
    assert model(ids, targets) == model(ids + (targets < 0), targets)


@EVERY_MODEL
def test_a_stopped_and_resumed_run_ends_with_the_same_weights(device, model, run, tmp_path):
    options = ["--model", model, "--deterministic"]
    assert run("whole", *options, device=device) == 0
    assert run("parts", *options, "--stop-at", 5, device=device) == 0
    assert len(losses_in(tmp_path / "parts")) == 5
    for _ in range(2):  # The second time, the run is already complete.
        assert run("parts", *options, device=device) == 0
        assert_same_run(tmp_path / "whole", tmp_path / "parts")


@EVERY_MODEL
@pytest.mark.parametrize("ngrams", ["input", "engram"])
def test_a_stored_run_continues_as_it_began(model, ngrams, run, tmp_path, monkeypatch, capsys):
    sizes = {"layers": 1, "heads": 2, "width": 4, "ngram_heads": 1, "ngram_table_size": 20}
    monkeypatch.setitem(SIZES, "small", dataclasses.replace(SIZES["small"], **sizes))
    text = tmp_path / "fox.txt"
    text.write_text("The quick brown fox jumps over the lazy dog. " * 9)
    stored = STORED_RUNS / f"{model}_{ngrams}"
    shutil.copytree(stored, tmp_path / "run")
    if ngrams == "input":  # These two lack settings that every released version saves.
        state = torch.load(stored / "checkpoint.pt")
        state["run"] |= {"ngrams": "input", "held_out": 0.0}
        torch.save(state | {"held_out_losses": {}}, tmp_path / "run/checkpoint.pt")
    options = ["--model", model, "--dropout", 0, "--learning-rate", 0.05]
    options += ["--tokenizer", STORED_RUNS / "tokenizer.json"]

    assert run("run", *options, "--ngrams", "none", text=text) == 1
    assert f"ngrams was {ngrams} and is now none" in capsys.readouterr().err
    assert run("run", *options, "--stop-at", 9, text=text) == 0
    assert "Resuming from step 6" in capsys.readouterr().out
    assert run("run", *options, text=text) == 0
    assert run("afresh", *options, "--ngrams", ngrams, text=text) == 0
    expected = pytest.approx(losses_in(stored), abs=1e-3)
    assert losses_in(tmp_path / "run") == expected
    assert losses_in(tmp_path / "afresh") == expected


@EVERY_MODEL
def test_the_engram_layer_is_all_that_differs_and_all_of_it_learns(device, model):
    config = dataclasses.replace(SIZES["small"], context=19)
    without = MODELS[model](dataclasses.replace(config, ngrams="none"), torch.arange(99))
    model = MODELS[model](config, torch.arange(99))
    first = {name: weights.detach().clone() for name, weights in model.named_parameters()}
    shared = {name: weights for name, weights in first.items() if not name.startswith("engram.")}
    torch.testing.assert_close(shared, without.state_dict(), rtol=0, atol=0)

    Trainer(model.to(device), config, torch.randint(99, (500,)), compiled=False).advance(3)
    changed = {name: weights.cpu() != first[name] for name, weights in model.named_parameters()}
    assert all(places.any() for places in changed.values())
    lookups = 3 * config.batch_size * config.context * 2 * config.ngram_heads
    assert changed["engram.embedding.weight"].any(1).sum() <= lookups


def test_the_engram_layers_gains_biases_and_table_do_not_decay():
    model = MODELS["llama"](SIZES["small"], torch.arange(99))
    decaying = set(build_optimizer(model).param_groups[0]["params"])
    names = {name for name, weights in model.engram.named_parameters() if weights in decaying}
    assert names == {"key_proj.weight", "value_proj.weight", "conv_weight"}


def test_each_pass_takes_every_target_once_except_those_held_out():
    config = dataclasses.replace(SIZES["small"], context=10, batch_size=3, held_out=0.25)
    batches, reseeded = (
        Batches(torch.arange(201), dataclasses.replace(config, seed=seed), torch.device("cpu"))
        for seed in (0, 1)
    )
    held_out = torch.cat([targets for _, targets in batches.held_out()])
    assert len(held_out) == 5
    assert torch.equal(held_out, torch.cat([targets for _, targets in reseeded.held_out()]))
    drawn = torch.cat([batches.draw(step, np.random.default_rng())[1] for step in range(10)])
    assert not torch.equal(*drawn.chunk(2))
    for one_pass in drawn.chunk(2):
        assert sorted(torch.cat([one_pass, held_out]).flatten().tolist()) == list(range(1, 201))


@pytest.mark.parametrize("ngrams", ["engram", "none"])
def test_held_out_loss_is_logged_and_survives_a_resume(device, ngrams, run, tmp_path, capsys):
    options = ["--ngrams", ngrams, "--held-out", 0.01, "--deterministic", "--steps", 20]
    assert run("whole", *options, device=device) == 0
    assert run("parts", *options, "--stop-at", 5, device=device) == 0
    assert run("parts", *options, device=device) == 0
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    whole, parts = (
        json.loads((tmp_path / name / "losses.json").read_text())["held_out_losses"]
        for name in ("whole", "parts")
    )
    assert list(whole) == [str(step) for step in range(2, 21, 2)]
    assert whole.items() < parts.items()
    assert whole["20"] < whole["2"]
    assert f"held out {whole['20']:6.3f}" in capsys.readouterr().out


def test_held_out_loss_is_the_mean_over_tokens_without_dropout():
    config = dataclasses.replace(SIZES["small"], context=10, held_out=0.25)
    model = MODELS["gpt2"](config, torch.arange(99))
    trainer = Trainer(model, config, torch.randint(99, (201,)), compiled=False)
    loss = trainer.score_held_out()
    assert model.training
    ids, targets = map(torch.cat, zip(*trainer.batches.held_out(), strict=True))
    assert loss == pytest.approx(model.eval()(ids, targets).item(), rel=1e-5)


def test_a_run_on_shards_learns_and_resumes(device, run, inputs, tmp_path, capsys):
    _, shards = write_corpus(tmp_path, TEXT[:3000].split("\n\n"), inputs / "tokenizer.json")
    options = ["--steps", 30, "--held-out", 0.05, "--deterministic"]
    assert run("whole", *options, text=shards, device=device) == 0
    passes = float(capsys.readouterr().out.partition("not held out: ")[2].split()[0])
    assert passes > 1.3  # So the run below stops in its second epoch.
    assert run("parts", *options, "--stop-at", 25, text=shards, device=device) == 0
    assert run("parts", *options, text=shards, device=device) == 0
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert losses_in(tmp_path / "whole")[-1] < losses_in(tmp_path / "whole")[0] - 0.5
    assert run("parts", *options, device=device) == 1
    assert "cannot resume: text was" in capsys.readouterr().err


def test_records_are_read_as_documents_and_other_files_as_text(tmp_path):
    file = tmp_path / "a.jsonl"
    file.write_text('{"text": "one", "b": "x"}\n{"text": "two", "b": "y"}\n')
    assert corpus.read_text(file, None) == corpus.read_text(tmp_path, None) == "one\n\ntwo"
    assert corpus.read_text(file, None, field="b") == "x\n\ny"
    assert corpus.read_text(file, None, format="text") == file.read_text()
    assert corpus.read_text(shutil.copy(file, tmp_path / "book.raw"), None) == file.read_text()


def test_holding_out_everything_is_an_error(run, capsys):
    assert run("run", "--held-out", 0.9999) == 1
    assert "leaves nothing to train on" in capsys.readouterr().err


def test_each_model_has_its_own_default_folder():
    folders = [parse_arguments(None, ["--model", model])[0].out.name for model in MODELS]
    assert folders == ["demo-small-hotops", "demo-llama-small-hotops"]


@pytest.mark.parametrize(
    "options, cause",
    [
        ("--seed 1 --seed 2", "--seed is given twice"),
        ("--size small --size 27m", "--size is given twice"),
        ("--encoding latin-1", "--encoding needs a text file"),
        ("--steps 5 --stop-at 6", "--stop-at 6 is past"),
    ],
)
def test_no_option_is_ignored(options, cause, capsys):
    with pytest.raises(SystemExit):
        train.main(options.split())
    assert cause in capsys.readouterr().err


def test_a_tokenizers_truncation_and_padding_do_not_reach_the_corpus(inputs, tmp_path):
    oracle = tokenizers.Tokenizer.from_file(str(inputs / "tokenizer.json"))
    expected = oracle.encode(TEXT).ids
    oracle.enable_truncation(100)
    oracle.enable_padding(length=50_000)
    oracle.save(str(tmp_path / "tokenizer.json"))
    tokenizer = corpus.read_tokenizer(tmp_path / "tokenizer.json")
    assert corpus.tokenize(TEXT, tokenizer, 19).tolist() == expected


def test_a_run_that_began_with_a_byte_order_mark_resumes(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(hotops.data, "read_text", lambda *_: "\ufeff" + TEXT)
        assert run("run", "--stop-at", 1) == 0
    assert run("run", "--stop-at", 2) == 0


def test_two_jobs_cannot_share_a_folder(run, tmp_path, monkeypatch, capsys):
    advance, statuses = Trainer.advance, []

    def start_a_second_job(trainer, steps):
        monkeypatch.undo()
        statuses.append(run("run", "--seed", 1))
        advance(trainer, steps)

    monkeypatch.setattr(Trainer, "advance", start_a_second_job)
    assert run("run", "--stop-at", 2) == run("run") == 0
    assert statuses == [1]
    assert f"another job is writing to {tmp_path / 'run'}" in capsys.readouterr().err


@pytest.mark.parametrize("capability, dtype", [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_the_dtype_is_one_that_the_card_has(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert compute_dtype(torch.device("cuda")) == dtype


def test_float16_follows_float32_and_resumes_its_loss_scale(device, run, tmp_path, monkeypatch):
    options = ["--dropout", 0, "--deterministic"]
    assert run("float32", *options) == 0
    monkeypatch.setattr("trainer.step.compute_dtype", lambda device: torch.float16)
    assert run("whole", *options, device=device) == 0
    assert losses_in(tmp_path / "whole") == pytest.approx(losses_in(tmp_path / "float32"), abs=1e-2)
    assert run("parts", *options, "--stop-at", 5, device=device) == 0
    assert run("parts", *options, device=device) == 0
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    whole, parts = (torch.load(tmp_path / name / "checkpoint.pt") for name in ("whole", "parts"))
    assert whole["scaler"] == parts["scaler"] != {}


def test_ctrl_c_loses_nothing(run, tmp_path, monkeypatch):
    advance = Trainer.advance

    def interrupt_the_fourth_step(trainer, steps):
        if trainer.steps_done == 3:
            signal.raise_signal(signal.SIGINT)
        advance(trainer, steps)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "advance", interrupt_the_fourth_step)
        assert run("parts", "--deterministic") == 130
    assert len(losses_in(tmp_path / "parts")) == 4
    assert run("parts", "--deterministic") == run("whole", "--deterministic") == 0
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_resuming_a_different_run_is_an_error(run, tmp_path, capsys):
    assert run("run", "--stop-at", 1) == 0
    assert run("run", "--batch-size", 3) == 1
    assert "batch_size was 4 and is now 3" in capsys.readouterr().err
    (tmp_path / "other.txt").write_text(TEXT[1:], encoding="utf-8")
    assert run("run", text=tmp_path / "other.txt") == 1
    assert "cannot resume: text was" in capsys.readouterr().err


@pytest.mark.parametrize(
    "damage",
    [
        lambda state, path: path.write_bytes(b""),
        lambda state, path: path.write_bytes(path.read_bytes()[:-99]),
        lambda state, path: torch.save([state], path),
        lambda state, path: torch.save(state | {"model": {}}, path),
        lambda state, path: torch.save(state | {"optimizer": None}, path),
        lambda state, path: torch.save(state | {"losses": None}, path),
    ],
    ids=["empty", "truncated", "a list", "no weights", "no optimizer", "no losses"],
)
def test_a_damaged_checkpoint_is_refused_and_kept(run, tmp_path, capsys, damage):
    assert run("run", "--stop-at", 1) == 0
    path = tmp_path / "run/checkpoint.pt"
    damage(torch.load(path), path)
    damaged = path.read_bytes()
    assert run("run") == 1
    assert "cannot read the checkpoint" in capsys.readouterr().err
    assert path.read_bytes() == damaged


def test_a_diverged_run_is_not_saved(run, tmp_path, capsys):
    assert run("run", "--learning-rate", 1e30) == 1
    assert "not finite" in capsys.readouterr().err
    assert not (tmp_path / "run/checkpoint.pt").exists()


@pytest.mark.parametrize(
    "name, content",
    [
        ("text.txt.xz", lzma.compress(TEXT.encode())),
        ("padded.xz", bytes(4).join(lzma.compress(x.encode()) for x in (TEXT[:99], TEXT[99:]))),
        ("text.txt.gz", gzip.compress(TEXT.encode())),
        ("text.txt.bz2", bz2.compress(TEXT.encode())),
        ("windows.txt", TEXT.replace("\n", "\r\n").encode("utf-8-sig")),
    ],
    ids=["xz", "padded xz", "gz", "bz2", "windows"],
)
def test_reads_the_same_text_from(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert corpus.read_text(tmp_path / name, None) == TEXT


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("absent.txt", None, "No such file"),
        ("empty.txt", b"", "the text has 0 tokens"),
        ("latin.txt", b"caf\xe9 au lait", "--encoding"),
        ("wide.txt", "no mark".encode("utf-16-le"), "such as utf-16-le"),
        ("plain.xz", b"not compressed at all", "from here on: Input format not supported"),
        ("plain.gz", b"not compressed at all", "from here on: Not a gzipped file"),
        ("cut.bz2", bz2.compress(b"some text")[:-9], "the compressed file is cut short"),
        ("later.bz2", bz2.compress(b"some text") + b"a damaged stream", "Invalid data"),
    ],
)
def test_names_what_is_wrong_with_a_text(run, tmp_path, capsys, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert run("run", text=tmp_path / name) == 1
    assert cause in capsys.readouterr().err
