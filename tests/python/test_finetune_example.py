import re
from pydoc_data.topics import topics

import pytest
import torch

import hotops
from example_corpus import write_corpus

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

import finetune  # noqa: E402

TEXT = "\n".join(topics.values())[:20_000] + "naïve café"
CONTEXT = 32


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    hotops.Tokenizer.train([TEXT], 400).save(folder / "tokenizer.json")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=64,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture
def run(pretrained, tmp_path):
    """Runs finetune.py in this process, and returns its exit status."""

    def run(*options, out="tuned", text=TEXT, path=None, device="cpu"):
        (tmp_path / "text.txt").write_text(text, encoding="utf-8")
        defaults = {
            "--model": pretrained,
            "--steps": 12,
            "--context": CONTEXT,
            "--learning-rate": 1e-2,
        }
        kept = [f"{name}={value}" for name, value in defaults.items() if name not in options]
        cpu = ["--cpu"] if device == "cpu" else []
        words = (path or tmp_path / "text.txt", "--out", tmp_path / out, *kept, *cpu, *options)
        return finetune.main([str(word) for word in words])

    return run


def printed_losses(capsys):
    match = re.search(r"Held-out loss: (\S+) before, (\S+) after", capsys.readouterr().out)
    return [float(loss) for loss in match.groups()]


def held_out_loss(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)
    _, held_out = finetune.split_examples(tokens, CONTEXT, None)
    ids = torch.stack([example["input_ids"] for example in held_out])
    return model(ids, labels=ids).loss.item()


def test_reports_the_falling_loss_of_the_model_it_saves(device, run, pretrained, tmp_path, capsys):
    assert run(device=device) == 0
    before, after = printed_losses(capsys)
    assert after < before - 0.3
    expected = [held_out_loss(pretrained), held_out_loss(tmp_path / "tuned")]
    assert [before, after] == pytest.approx(expected, abs=1e-3 if device == "cpu" else 2e-2)


def test_the_patch_does_not_change_the_result(run, monkeypatch, capsys):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True
    ) as profiler:
        assert run() == 0
    assert "hotops::linear_cross_entropy" in {row.key for row in profiler.key_averages()}
    patched = printed_losses(capsys)
    monkeypatch.setattr(hotops, "patch", lambda model: "not patched")
    assert run(out="plain") == 0
    assert patched == pytest.approx(printed_losses(capsys), abs=1e-3)


def test_shards_are_trained_on_with_their_documents_apart(
    device, run, pretrained, tmp_path, capsys
):
    _, shards = write_corpus(tmp_path, TEXT.split("\n\n"), pretrained / "tokenizer.json")
    assert run(path=shards, device=device) == 0
    before, after = printed_losses(capsys)
    assert after < before - 0.3
    _, held_out = hotops.data.TokenDataset(shards, CONTEXT).split(0.1)
    (batch,) = hotops.data.TokenLoader(held_out, len(held_out))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    expected = model(**batch, use_cache=False).loss.item()
    assert after == pytest.approx(expected, abs=1e-3 if device == "cpu" else 2e-2)


def test_shards_of_another_tokenizer_are_refused(run, tmp_path, capsys):
    hotops.Tokenizer.train([TEXT[::-1]], 400).save(tmp_path / "other.json")
    assert run(path=write_corpus(tmp_path, [TEXT], tmp_path / "other.json")[1]) == 1
    assert "has another tokenizer" in capsys.readouterr().err


def test_each_record_is_a_document_with_an_end_token(pretrained, tmp_path):
    file, _ = write_corpus(tmp_path, ["one two", "three!"], pretrained / "tokenizer.json")
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained, eos_token="!")
    args = finetune.parse_arguments([str(file), "--field", "body", "--context", "2"])
    assert tokenizer.decode(finetune.text_examples(args, tokenizer)[2]) == "one two!three!"


def test_the_end_of_the_text_is_held_out():
    parts = finetune.split_examples(list(range(41)), 2, None)
    training, held_out = (torch.cat([example["labels"] for example in part]) for part in parts)
    assert training.tolist() == list(range(36))
    assert held_out.tolist() == [36, 37, 38, 39]


def test_every_sequence_starts_as_the_tokenizer_starts_a_text():
    training, held_out = finetune.split_examples([9, 1, 2, 3, 4, 5], 3, 9)
    sequences = [example["input_ids"].tolist() for example in training + held_out]
    assert sequences == [[9, 1, 2], [9, 3, 4]]


def test_a_stopped_run_resumes_and_keeps_other_runs_out(run, tmp_path, monkeypatch, capsys):
    step, steps = transformers.Trainer.training_step, []

    def stop_once_at_step_8(trainer, *arguments):
        steps.append(trainer.state.global_step)
        if len(steps) == 9:
            assert run() == 1
            raise KeyboardInterrupt
        return step(trainer, *arguments)

    assert run(out="whole") == 0
    monkeypatch.setattr(transformers.Trainer, "training_step", stop_once_at_step_8)
    with pytest.raises(KeyboardInterrupt):
        run("--save-every", 5)
    assert "another job is writing" in capsys.readouterr().err
    assert run(text=TEXT[1:]) == run("--steps", 13) == 1
    assert capsys.readouterr().err.count("has no checkpoint of this run") == 2
    assert run() == 0
    assert steps == [*range(9), *range(5, 12)]
    whole, resumed = (
        {path.name: path.read_bytes() for path in (tmp_path / out).iterdir()}
        for out in ("whole", "tuned")
    )
    assert whole.keys() == resumed.keys()
    assert whole["model.safetensors"] == resumed["model.safetensors"]


def test_a_repeated_option_is_refused(capsys):
    with pytest.raises(SystemExit):
        finetune.main(["text.txt", "--steps", "5", "--steps", "6"])
    assert "--steps is given twice" in capsys.readouterr().err


def test_a_folder_in_use_is_left_alone(run, tmp_path, capsys):
    (tmp_path / "tuned").mkdir()
    (tmp_path / "tuned/model.safetensors").write_bytes(b"old")
    assert run() == 1
    assert "is not empty" in capsys.readouterr().err
    assert [file.read_bytes() for file in (tmp_path / "tuned").iterdir()] == [b"old"]


@pytest.mark.parametrize(
    "options, text, cause",
    [
        ([], "", "the text has 0 tokens"),
        (["--context", 65], TEXT, "at most 64 tokens"),
        (["--model", "/absent/model"], TEXT, "/absent/model"),
        (["--encoding", "ascii"], TEXT, "--encoding"),
        (["--learning-rate", 1e30], TEXT, "no longer finite"),
    ],
    ids=["empty", "context", "model", "encoding", "diverged"],
)
def test_names_what_is_wrong_and_saves_nothing(run, tmp_path, capsys, options, text, cause):
    assert run(*options, text=text) == 1
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.glob("tuned/*"))
