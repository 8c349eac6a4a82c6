"""Files of format 2.0 give the results that write_format2_samples.py recorded from 1.x."""

import json
import pickle
from pathlib import Path

import pytest
from tokenizer_samples import read_xz

import hotops
from hotops.compat.tokenizers import Tokenizer as Compatible

LINES = read_xz(Path(__file__).with_name("format2_samples.jsonl.xz")).splitlines()
SAMPLES = {sample["name"]: sample for sample in map(json.loads, LINES)}
REAL = [name for name, sample in SAMPLES.items() if "is_real" in sample]


def check(sample, file):
    tokenizer = hotops.Tokenizer(json.dumps(file))
    compatible = Compatible(tokenizer)
    texts, ids = sample["texts"], sample["ids"]
    assert [tokenizer.encode(text) for text in texts] == ids
    assert [compatible.encode(text).ids for text in texts] == ids
    assert [tokenizer.encode(x, split_special_tokens=True) for x in texts] == sample["split_ids"]
    assert tokenizer.decode_batch(ids, skip_special_tokens=True) == sample["decoded"]
    compatible.no_padding()
    compatible.no_truncation()
    pair = compatible.encode(*texts[:2])
    assert [pair.ids, pair.type_ids] == sample["pair"]
    assert len(pair.offsets) == len(pair.ids)
    return tokenizer


def old_and_new(name, data_dir):
    old = json.loads(read_xz(data_dir / "tokenizers" / f"{name}.json.xz"))
    new = json.loads(json.dumps(SAMPLES[name]["file"]))
    new["model"] |= {key: old["model"][key] for key in ("vocab", "merges") if key in old["model"]}
    if name == "t5-small":
        new["normalizer"] = old["normalizer"]
    return old, new | {"added_tokens": old["added_tokens"]}


def test_small_files_give_the_recorded_results():
    for name, sample in SAMPLES.items():
        if name not in REAL:
            print(name)
            check(sample, sample["file"])


@pytest.mark.parametrize("name", REAL)
def test_real_files_give_the_recorded_results(name, data_dir):
    check(SAMPLES[name], old_and_new(name, data_dir)[1])


def test_a_stream_takes_added_tokens_as_text():
    sample = SAMPLES["always only_space"]
    tokenizer = hotops.Tokenizer(json.dumps(sample["file"]))
    stream = tokenizer.decode_stream(skip_special_tokens=True)
    assert [stream.step(ids) + stream.flush() for ids in sample["ids"]] == sample["decoded"]


def test_a_file_stays_in_its_format(tmp_path):
    sample = SAMPLES["first any_unicode"]
    tokenizer = pickle.loads(pickle.dumps(hotops.Tokenizer(json.dumps(sample["file"]))))
    tokenizer.save(tmp_path / "tokenizer.json")
    assert json.loads((tmp_path / "tokenizer.json").read_text()) == sample["file"]
    compatible = Compatible(tokenizer)
    compatible.add_tokens(["<new>"])
    again = Compatible.from_str(compatible.to_str())
    assert again.encode(sample["texts"][0] + "<new>").ids[-1] == tokenizer.vocab_size


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("roberta-base", {"tokenizer_class": "RobertaTokenizer", "add_prefix_space": True}),
        ("mistral-v0.3", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
    ],
)
def test_a_models_folder_gives_the_same_in_both_formats(name, config, data_dir, tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"pad_token": "<new>"}))
    texts, results = ["Hello world", "Hi"], []
    for file in old_and_new(name, data_dir):
        (tmp_path / "tokenizer.json").write_text(json.dumps(file))
        tokenizer = hotops.Tokenizer.from_pretrained(tmp_path)
        tokens = Compatible(tokenizer).encode(texts[0]).tokens
        token_map = hotops.ngram.compress_vocab(tokenizer).tolist()
        results.append((tokenizer(texts, padding=True), tokens, token_map))
    assert results[0] == results[1]
    assert tokenizer.encode("Hi") != hotops.Tokenizer(json.dumps(file)).encode("Hi")


def regex(pattern, syntax="fancy_regex"):
    return {"type": "Split", "pattern": {"Regex": {"pattern": pattern, "syntax": syntax}}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": "2.1"}, "version: 2.1 is not supported"),
        ({"piece_normalizer": {"type": "Other"}}, "piece_normalizer: Other is not supported"),
        ({"pre_tokenizer": {"type": "Metaspace"}}, "can't follow a piece_normalizer"),
        ({"pre_tokenizer": regex("a", "pcre")}, "Regex.syntax: pcre is not supported"),
        ({"pre_tokenizer": regex("((?i)a)b")}, "an option in a group"),
        ({"post_processor": {"single": [{"ids": [-1]}]}}, r"single\[0\].ids\[0\]"),
        ({"post_processor": {"single": [{"seq": "B"}]}}, "seq: B is not supported"),
    ],
)
def test_what_is_not_supported_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        hotops.Tokenizer(json.dumps(SAMPLES["first any_unicode"]["file"] | change))
