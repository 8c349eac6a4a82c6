import re

import pytest
from tokenizer_samples import assert_same_ids, edited_json, random_texts, trained_json, with_oracle
from tokenizers import Tokenizer as Oracle

import hotops


def with_value(place, value):
    def edit(spec):
        *parents, last = place
        for key in parents:
            spec = spec[key]
        spec[last] = value

    return edited_json(edit)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (["normalizer"], {"type": "NFC"}, "normalizer: NFC is not supported"),
        (["pre_tokenizer"], {"type": "Metaspace"}, "pre_tokenizer: Metaspace is not"),
        (["pre_tokenizer"], None, "pre_tokenizer: null is not"),
        (["pre_tokenizer", "use_regex"], False, "pre_tokenizer.use_regex: false is not"),
        (["post_processor"], {"type": "BertProcessing"}, "post_processor: BertProcessing is not"),
        (["decoder"], {"type": "Novel"}, "decoder: Novel is not"),
        (["decoder"], {"type": "Replace", "pattern": {"Regex": "a"}}, "pattern: Regex is not"),
        (["truncation"], {"max_length": 5}, "truncation: "),
        (["padding"], {"pad_id": 0}, "padding: "),
        (["model", "type"], "WordPiece", "model: WordPiece is not"),
        (["model", "dropout"], 0.1, "model.dropout: 0.1 is not"),
        (["model", "ignore_merges"], True, "model.ignore_merges: true is not"),
        (["model", "end_of_word_suffix"], "</w>", "model.end_of_word_suffix: </w> is not"),
        (["model", "continuing_subword_prefix"], "##", "model.continuing_subword_prefix: ## is"),
        (["added_tokens", 0, "lstrip"], True, "added_tokens[0].lstrip: true is not"),
        (["added_tokens", 0, "rstrip"], True, "added_tokens[0].rstrip: true is not"),
        (["added_tokens", 0, "single_word"], True, "added_tokens[0].single_word: true is not"),
        (["model"], {"vocab": {"a": 0}, "merges": []}, "without a token for byte 0"),
        (["model"], None, "model: expected an object, got null"),
        (["model", "merges", 7], ["a", "no such"], 'model.merges[7]: "no such" is not in the'),
        (["model", "merges", 7], ["Q", "Q"], 'model.merges[7]: "QQ" is not in the'),
        (["model", "merges", 7], "a b c", "model.merges[7]: expected two tokens"),
        (["model", "merges", 7], 3, "model.merges[7]: expected a list, got 3"),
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
        (b"[" * 100_000 + b"]" * 100_000, "expected an object, got a list"),
        (b'{"a": "\xff"}', "position 7"),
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
