"""Tokenizer.train, against Hugging Face's trainer."""

import json
import os
import random
import runpy
import signal
import sys
from pathlib import Path

import pytest
import tokenizers
from tokenizer_generator import CL100K, GPT2, O200K
from tokenizer_samples import PROSE, assert_same_ids, documents, random_texts, read_xz, with_oracle
from tokenizers import models, pre_tokenizers, trainers

from hotops import Tokenizer
from hotops.tokenizer import _train

END = "<|endoftext|>"


def trained(texts, vocab_size, **options):
    defaults = {"special_tokens": (), "min_frequency": 0, "num_threads": 2, "verbose": False}
    return _train.train_json(texts, vocab_size, **{"pattern": "gpt2"} | defaults | options)


def oracles_model(texts, vocab_size, regex=None, **options):
    oracle = tokenizers.Tokenizer(models.BPE())
    oracle.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if regex:
        split = pre_tokenizers.Split(tokenizers.Regex(regex), "isolated")
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        oracle.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, initial_alphabet=alphabet, show_progress=False, **options
    )
    oracle.train_from_iterator(texts, trainer)
    return json.loads(oracle.to_str())["model"]


def assert_same_model(texts, vocab_size, **options):
    ours = json.loads(trained(texts, vocab_size, **options))["model"]
    assert ours == oracles_model(texts, vocab_size, **options)


@pytest.mark.parametrize(
    "texts, vocab_size, options",
    [
        ([PROSE], 5000, {}),
        (PROSE[:50_000].splitlines(), 10**6, {"min_frequency": 3}),
        (random_texts(2000, 30), 10**6, {}),
        (documents(PROSE[:50_000]), 1000, {"special_tokens": ["<s>", "<pad>", "<s>"]}),
        ([PROSE[:1000]], 256, {}),
        ([], 300, {}),
        (["", "a", ""], 300, {}),
    ],
    ids=["prose", "min_frequency", "exhausted", "special", "no room", "no texts", "no pairs"],
)
def test_learns_the_oracles_model(texts, vocab_size, options):
    assert_same_model(texts, vocab_size, **options)


@pytest.mark.parametrize("name, regex", [("gpt2", GPT2), ("cl100k", CL100K), ("o200k", O200K)])
def test_learns_the_oracles_model_with_each_pattern(name, regex):
    # The long text is counted in several chunks.
    texts = [*random_texts(300, 30), PROSE[:70_000] + "".join(random_texts(3000, 30)), "12345 iPad"]
    file = trained(texts, 2000, pattern=name)
    assert json.loads(file)["model"] == oracles_model(texts, 2000, regex)
    assert trained(texts, 2000, pattern=regex) == file
    ours, oracle = with_oracle(file)
    assert_same_ids(ours, oracle, texts[:300])
    split = pre_tokenizers.Split(tokenizers.Regex(regex), "isolated")
    for text in texts[:50]:
        words = (each.pre_tokenize_str(text) for each in (split, oracle.pre_tokenizer))
        assert len({tuple(span for _, span in each) for each in words}) == 1


def test_another_pattern_is_refused():
    with pytest.raises(ValueError, match="pattern: expected one of 'gpt2', 'cl100k', 'o200k'"):
        Tokenizer.train(["a"], 300, pattern=r"\w+")


def test_the_command_trains_on_a_corpus(tmp_path, monkeypatch):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["hotops", "train-tokenizer", "-q", *words])
        runpy.run_module("hotops", run_name="__main__")

    monkeypatch.chdir(tmp_path)
    # In Python, so many file names would be taken for a mistake.
    texts = [PROSE[:3000], *(f"part{i}.txt" for i in range(9))]
    Path("a.jsonl").write_text("".join(json.dumps({"body": text}) + "\n" for text in texts))
    options = ["--field", "body", "--vocab-size", "400", "--pattern", "o200k", "--out", "bpe.json"]
    run("a.jsonl", *options, "--special-token", END, "--special-token", "<pad>")
    expected = trained([END.join(texts)], 400, pattern="o200k", special_tokens=[END, "<pad>"])
    with pytest.raises(SystemExit, match=r"bpe.json: the file exists"):
        run("a.jsonl", *options)
    assert Path("bpe.json").read_text() == expected
    Path("empty.txt").touch()
    with pytest.raises(SystemExit, match="the files hold no text"):
        run("empty.txt", "--out", "other.json")
    assert sorted(os.listdir()) == ["a.jsonl", "bpe.json", "empty.txt"]


@pytest.mark.parametrize("letters", ["a ", "aaab", "ab ", "aaaabc é"])
def test_overlapping_and_tied_pairs(letters):
    for seed in range(25):
        texts = random_texts(1 + seed, 80, seed, letters)
        assert_same_model(texts, 1000, min_frequency=seed % 3)


def test_learns_the_oracles_model_on_many_scripts(data_dir):
    assert_same_model(documents(read_xz(data_dir / "text/multilingual.txt.xz"))[::20], 8000)


def test_the_result_depends_on_the_words_alone(monkeypatch, code_path):
    texts = [PROSE, "".join(random_texts(10_000, 30)), *random_texts(500, 30)]
    expected = trained(texts, 2000, num_threads=1)
    assert json.loads(expected)["model"] == oracles_model(texts, 2000)
    for threads, batch in [(2, 1000), (3, 7), (64, 1000)]:
        monkeypatch.setattr(_train, "_BATCH_TEXTS", batch)
        random.Random(threads).shuffle(texts)
        stream = (text.encode() if len(text) % 2 else text for text in texts)
        assert trained(stream, 2000, num_threads=threads) == expected


def test_special_tokens_in_the_texts_are_cut_out():
    special = [END, "<|end", "中"]
    texts = random_texts(1000, 30)
    parts = texts
    for token in special:
        parts = [part for text in parts for part in text.split(token)]
    ours = json.loads(trained(texts, 2000, special_tokens=special))["model"]
    assert ours == oracles_model(parts, 2000, special_tokens=special)


@pytest.mark.parametrize("special", [[], [END, "<pad>"], ["the"], ["!", "Ġthe", "\n", "é"]])
def test_the_oracle_loads_the_saved_file_to_the_same_ids(tmp_path, special):
    texts = random_texts(500, 30) + documents(PROSE[:30_000])
    tokenizer = Tokenizer.train(texts, 1500, special_tokens=special)
    tokenizer.save(tmp_path / "tokenizer.json")
    oracle = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert [oracle.token_to_id(token) for token in special] == list(range(len(special)))
    assert tokenizer.vocab_size == oracle.get_vocab_size() == 1500 - ("Ġthe" in special)
    unseen = random_texts(500, 30, seed=1) + documents(PROSE[-30_000:])
    assert_same_ids(tokenizer, oracle, unseen)
    if "é" not in special:
        assert tokenizer.decode_batch(tokenizer.encode_batch(unseen)) == unseen


@pytest.mark.parametrize("character", "a ^中")
def test_a_million_equal_characters(character):
    text = character * 1_000_000
    ours, oracle = with_oracle(trained([text], 1000))
    assert len(ours.encode(text)) == 1
    assert_same_ids(ours, oracle, [character * 12_345])


def test_ctrl_c_stops_the_merging():
    trainer = _train._C.BpeTrainer(10**6, [], 0, 1)
    trainer.add((random.Random(0).randbytes(2_000_000).hex(),))
    reports = []

    def interrupt_once_under_way(merges):
        reports.append(merges)
        if merges > 0:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        trainer.finish(interrupt_once_under_way)
    assert 0 < reports[-1] < 500_000


def test_shows_progress_only_if_asked(capsys):
    Tokenizer.train(["abc"], 300)
    assert capsys.readouterr().err == ""
    Tokenizer.train(["abc"], 300, verbose=True)
    assert "Merging" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"texts": "abc"}, TypeError, "pass \\[text\\]"),
        ({"texts": ["a", "b", "c", None]}, TypeError, "text 3: expected str or bytes"),
        ({"texts": ["a", "b", "ok\ud800"]}, ValueError, "text 2: .* position 2"),
        ({"texts": ["a", "b", "c", b"\xff"]}, ValueError, "text 3: invalid UTF-8"),
        ({"vocab_size": 255}, ValueError, "vocab_size to be from 256 to"),
        ({"vocab_size": 300.0}, TypeError, "vocab_size"),
        ({"vocab_size": 256, "special_tokens": [END]}, ValueError, "at least 257"),
        ({"special_tokens": END}, TypeError, "special_tokens"),
        ({"special_tokens": {END}}, TypeError, "special_tokens"),
        ({"special_tokens": [1]}, TypeError, "special_tokens"),
        ({"special_tokens": [END, ""]}, ValueError, "special_tokens\\[1\\]"),
        ({"special_tokens": ["\ud800"]}, ValueError, "special_tokens\\[0\\]"),
        ({"min_frequency": -1}, ValueError, "min_frequency"),
        ({"num_threads": 0}, ValueError, "num_threads"),
    ],
)
def test_names_a_bad_argument(monkeypatch, arguments, error, message):
    monkeypatch.setattr(_train, "_BATCH_TEXTS", 2)
    with pytest.raises(error, match=message):
        Tokenizer.train(**{"texts": ["abc"], "vocab_size": 300} | arguments)


def test_file_names_are_not_texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my corpus").write_text("some text")
    for names in (
        ["my corpus"],
        [b"my corpus", "missing.txt"],
        ["data/*.jsonl.gz"],
        [str(tmp_path)],
        tmp_path.iterdir(),
    ):
        with pytest.raises(ValueError, match="got file names"):
            Tokenizer.train(names, 300)
    assert Tokenizer.train(["my corpus", "see notes.txt"], 260).vocab_size == 260
    with pytest.raises(TypeError, match="special_tokens: expected a list"):
        Tokenizer.train(["text"], 300, special_tokens={"eos_token": "</s>"})


@pytest.mark.parametrize(
    "names",
    [["wiki.train.tokens"], ["~/data/corpus"], ["a.txt\n", "b.txt\n"], ["a.txt", "b.txt", "c.tx"]],
)
def test_names_of_missing_files_are_refused_too(names):
    with pytest.raises(ValueError, match="got file names"):
        Tokenizer.train(names, 300)
    texts = [*names, "one text", "another", "a third"]
    assert Tokenizer.train(texts, 260).vocab_size == 260
