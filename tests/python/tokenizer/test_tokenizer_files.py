import os
import re
import threading

import pytest
from tokenizer_samples import assert_same_ids, edited_json, random_texts, trained_json, with_oracle
from tokenizers import Tokenizer as Oracle

import hotops
from hotops.tokenizer import _file


def with_value(place, value):
    def edit(spec):
        *parents, last = place
        for key in parents:
            spec = spec[key]
        spec[last] = value

    return edited_json(edit)


def template(names):
    parts = [{"Sequence" if name in "AB" else "SpecialToken": {"id": name}} for name in names]
    return {"type": "TemplateProcessing", "single": parts, "special_tokens": {}}


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (["version"], "3.0", "version: 3.0 is not supported"),
        (["normalizer"], {"type": "Novel"}, "normalizer: Novel is not supported"),
        (["pre_tokenizer"], {"type": "Novel"}, "pre_tokenizer: Novel is not supported"),
        (["post_processor"], {"type": "Novel"}, "post_processor: Novel is not supported"),
        (["decoder"], {"type": "Novel"}, "decoder: Novel is not supported"),
        (["model", "type"], "Novel", "model: Novel is not supported"),
        (["model", "dropout"], 0.1, "model.dropout: 0.1 is not supported"),
        (["post_processor"], {"type": "BertProcessing"}, "post_processor.cls: expected a list"),
        (["post_processor"], template("B"), "single[0].Sequence.id: B is not supported"),
        (["post_processor"], template("x"), "post_processor.special_tokens.x: expected an"),
        (["post_processor"], template("A" * 5000), "post_processor: the template is too long"),
        (
            ["post_processor"],
            {"type": "Sequence", "processors": [template("AAA"), template("A")]},
            "post_processor.processors[1]: it must get one or two sequences",
        ),
        (
            ["post_processor"],
            template("x") | {"special_tokens": {"x": {"ids": [1, 2], "tokens": ["x"]}}},
            "special_tokens.x.tokens: expected one token for each id",
        ),
        (["truncation"], {"max_length": 5}, "truncation.strategy: expected a string, got null"),
        (["padding"], {"pad_id": 0, "strategy": {"Fixed": 2**40}}, "Fixed: the limit is 16777216"),
        (["decoder"], {"pattern": {"Regex": "("}, "content": ""}, "decoder.pattern"),
        (["decoder"], {"type": "Strip", "content": "ab", "start": 1, "stop": 0}, "one character"),
        (["added_tokens", 0, "lstrip"], 1, "added_tokens[0].lstrip: expected true or false"),
        (["model", "type"], "Unigram", "model.vocab: expected tokens with scores"),
        (["model"], {"vocab": [["a", 0], ["b"]]}, "model.vocab[1]: expected a token and its score"),
        (["model"], {"vocab": [["a", 0]], "unk_id": 1}, "model.unk_id: it is not in the vocab"),
        (["model"], None, "model: expected an object, got null"),
        (["model", "merges", 7], ["a", "no such"], 'model.merges[7]: "no such" is not in the'),
        (["model", "merges", 7], ["Q", "Q"], 'model.merges[7]: "QQ" is not in the'),
        (["model", "merges", 7], "a b c", "model.merges[7]: expected two tokens"),
        (["model", "merges", 7], 3, "model.merges[7]: expected two tokens"),
        (["model", "vocab", "a"], 2**31 - 1, 'model.vocab["a"]: id 2147483647 is too large'),
        (["model", "vocab", "a"], -1, 'model.vocab["a"]: expected a whole number'),
        (["model", "vocab", "a"], 0, 'model.vocab["a"]: id 0 is also that of "!"'),
        (["added_tokens", 0, "id"], 2**40, "added_tokens[0].id: id 1099511627776 is too large"),
    ],
)
def test_what_cannot_load_is_named(tmp_path, place, value, message):
    path = tmp_path / "tokenizer.json"
    path.write_text(with_value(place, value))
    with pytest.raises(ValueError, match=f"tokenizer.json: .*{re.escape(message)}"):
        hotops.Tokenizer.from_file(path)


def test_broken_files(tmp_path):
    path = tmp_path / "tokenizer.json"
    with pytest.raises(FileNotFoundError):
        hotops.Tokenizer.from_file(path)
    for content, message in [
        (b"", "line 1, column 1"),
        (trained_json()[:5000].encode(), r"line 1, column \d{4}"),
        (b"[" * 100_000 + b"]" * 100_000, "nested too deeply"),
        (b"[]", "expected an object, got a list"),
        (b'{"model": {"vocab": {"a": 0, "a": 1}}}', r'vocab."a".: the token appears twice'),
        (b'{"model": {"vocab": {"a": 0}, "vocab": {}}}', "model.vocab: it appears twice"),
        (b'{"model": {"merges": [], "merges": []}}', "model.merges: it appears twice"),
        (b'{"model": {"vocab": {"a": 0}}, "model": {}}', "model: it appears twice"),
        (b'{"a": "\xff"}', "line 1, column 8.*ill-formed UTF-8"),
        ("é".encode(), "invalid JSON"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            hotops.Tokenizer.from_file(path)


def test_deeply_nested_decoders():
    decoder = {"type": "Fuse"}
    for _ in range(100):
        decoder = {"type": "Sequence", "decoders": [decoder]}
    with pytest.raises(ValueError, match="nested too deeply"):
        hotops.Tokenizer(with_value(["decoder"], decoder))


def test_older_layout():
    def age(spec):
        model = spec["model"]
        del model["type"], model["ignore_merges"], spec["pre_tokenizer"]["use_regex"]
        model["merges"] = ["#version: 0.2", *map(" ".join, model["merges"])]

    assert_same_ids(*with_oracle(edited_json(age)), random_texts(100, 100))


def test_save_writes_a_file_that_the_oracle_loads(tmp_path):
    source, copy = tmp_path / "source.json", tmp_path / "copy.json"
    source.write_text(trained_json(), encoding="utf-8-sig")
    copy.write_text("old")
    hotops.Tokenizer.from_file(str(source)).save(copy)
    assert sorted(tmp_path.iterdir()) == [copy, source]
    pair = hotops.Tokenizer.from_file(copy), Oracle.from_file(str(copy))
    assert_same_ids(*pair, random_texts(20, 100))


def test_failed_save_leaves_nothing_behind(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(IsADirectoryError):
        hotops.Tokenizer(trained_json()).save(tmp_path / "folder")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


@pytest.mark.parametrize(
    "load",
    [hotops.Tokenizer.from_file, lambda path: hotops.Tokenizer.from_tiktoken(path, ".")],
    ids=["json", "tiktoken"],
)
def test_a_huge_file_is_refused(tmp_path, load):
    path = tmp_path / "weights"
    path.touch()
    os.truncate(path, 2**30 + 1)
    with pytest.raises(ValueError, match="weights: the file is larger than 1,073,741,824 bytes"):
        load(path)


@pytest.mark.parametrize("excess", [0, 1])
def test_a_pipe_is_read_up_to_the_limit(tmp_path, monkeypatch, excess):
    path, content = tmp_path / "pipe", trained_json().encode()
    monkeypatch.setattr(_file, "_MAX_BYTES", len(content) - excess)
    os.mkfifo(path)
    threading.Thread(target=path.write_bytes, args=(content,), daemon=True).start()
    if excess:
        with pytest.raises(ValueError, match="the file is larger"):
            hotops.Tokenizer.from_file(path)
    else:
        assert_same_ids(hotops.Tokenizer.from_file(path), Oracle.from_buffer(content), ["a text"])


@pytest.mark.parametrize("name", ["tokenizer_config.json", "special_tokens_map.json"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "invalid JSON"),
        ('{"pad_token": "<', "invalid JSON"),
        ("[" * 10**6, "the JSON is nested"),
    ],
    ids=["empty", "cut", "deep"],
)
def test_a_broken_configuration_is_named(tmp_path, name, content, message):
    (tmp_path / "tokenizer.json").write_text(trained_json())
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=f"{name}: {message}"):
        hotops.Tokenizer.from_pretrained(tmp_path)
