"""Loading from a folder, a Hub name, or a tokenizer of Hugging Face's."""

import codecs
import json
import pickle
import sys

import pytest
import tokenizers
from huggingface_hub.errors import LocalEntryNotFoundError
from interface_samples import WORDS, small_json
from tokenizer_samples import assert_same_ids, random_texts
from transformers import PreTrainedTokenizerFast

import hotops
from hotops.compat import tokenizers as compat

TEXTS = random_texts(50, 30, fragments=WORDS)
CONFIG = {
    "pad_token": "<|endoftext|>",
    "padding_side": "left",
    "truncation_side": "left",
    "model_max_length": 12,
}


@pytest.fixture
def oracle():
    backend = tokenizers.Tokenizer.from_str(small_json())
    return PreTrainedTokenizerFast(tokenizer_object=backend, **CONFIG)


def assert_same_defaults(ours, oracle):
    for options in ({}, {"padding": True}, {"padding": "max_length", "truncation": True}):
        assert ours(TEXTS, **options) == dict(oracle(TEXTS, **options))


def test_folder(tmp_path, oracle):
    oracle.save_pretrained(tmp_path / "inner")
    ours = hotops.Tokenizer.from_pretrained(tmp_path / "inner")
    assert_same_defaults(ours, oracle)
    assert_same_defaults(pickle.loads(pickle.dumps(ours)), oracle)
    assert_same_defaults(hotops.Tokenizer.from_pretrained(str(tmp_path), subfolder="inner"), oracle)


def test_folder_saved_on_windows(tmp_path, oracle):
    oracle.save_pretrained(tmp_path)
    for path in tmp_path.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert_same_defaults(hotops.Tokenizer.from_pretrained(tmp_path), oracle)


def test_folder_of_an_older_transformers(tmp_path, oracle):
    config = CONFIG.copy()
    tokens = {"pad_token": {"content": config.pop("pad_token"), "lstrip": False}}
    (tmp_path / "tokenizer.json").write_text(small_json(), "utf-8")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(tokens))
    assert_same_defaults(hotops.Tokenizer.from_pretrained(tmp_path), oracle)


def test_hub_name(tmp_path, oracle):
    """Through the real client, from a cache laid out as its downloads are."""
    repository, commit = tmp_path / "models--someone--model", "0" * 40
    oracle.save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    options = {"cache_dir": tmp_path, "local_files_only": True}
    ours = hotops.Tokenizer.from_pretrained("someone/model", revision="v2", **options)
    assert_same_defaults(ours, oracle)
    with pytest.raises(LocalEntryNotFoundError):
        hotops.Tokenizer.from_pretrained("someone/model", **options)


def test_hub_name_without_the_client(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match="pip install huggingface-hub"):
        hotops.Tokenizer.from_pretrained("someone/model")


def test_bad_folders(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such folder"):
        hotops.Tokenizer.from_pretrained(str(tmp_path / "missing"))
    with pytest.raises(FileNotFoundError, match=r"has no tokenizer\.json"):
        hotops.Tokenizer.from_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text(small_json(), "utf-8")
    with pytest.raises(NotADirectoryError, match="use from_file"):
        hotops.Tokenizer.from_pretrained(tmp_path / "tokenizer.json")
    for text, message in (('{"pad_token": ', "line 1 column 15"), ("[]", "a JSON object")):
        (tmp_path / "tokenizer_config.json").write_text(text)
        with pytest.raises(ValueError, match=rf"tokenizer_config\.json: .*{message}"):
            hotops.Tokenizer.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model_max_length", "512"),
        ("model_max_length", float("nan")),
        ("padding_side", "LEFT"),
        ("truncation_side", ""),
        ("pad_token", ["<pad>"]),
    ],
)
def test_bad_configuration(tmp_path, key, value):
    (tmp_path / "tokenizer.json").write_text(small_json(), "utf-8")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({key: value}))
    with pytest.raises(ValueError, match=f"configuration, {key}: expected"):
        hotops.Tokenizer.from_pretrained(tmp_path)


@pytest.mark.parametrize("library", [tokenizers, compat])
def test_from_tokenizers(library):
    live, oracle = (each.Tokenizer.from_str(small_json()) for each in (library, tokenizers))
    for tokenizer in (live, oracle):
        tokenizer.add_tokens(["Hello"])
        tokenizer.enable_truncation(10)
    ours = hotops.Tokenizer.from_huggingface(live)
    live.add_tokens(["world"])
    assert_same_ids(ours, oracle, TEXTS)


def test_from_transformers_forgets_its_last_call(oracle):
    oracle.add_tokens(["Hello"])
    oracle(TEXTS, truncation=True, padding=True, max_length=5)
    ours = hotops.Tokenizer.from_huggingface(oracle)
    assert ours.encode_batch(TEXTS) == oracle(TEXTS).input_ids
    assert_same_defaults(ours, oracle)


def test_from_something_else():
    with pytest.raises(TypeError, match=r"expected a Hugging Face tokenizer .* got str"):
        hotops.Tokenizer.from_huggingface("gpt2")
