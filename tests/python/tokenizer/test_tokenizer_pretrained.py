"""Loading from a folder, a Hub name, or a tokenizer of Hugging Face's."""

import codecs
import hashlib
import json
import pickle
import sys
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import tokenizers
import torch
from huggingface_hub import constants
from huggingface_hub.errors import LocalEntryNotFoundError
from interface_samples import WORDS, small_json
from tokenizer_samples import assert_same_ids, random_texts
from transformers import PreTrainedTokenizerFast

import hotops
from hotops.compat import tokenizers as compat
from hotops.integrations.transformers import AutoTokenizer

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


@pytest.fixture
def hub(tmp_path, monkeypatch, oracle):
    """A Hub on the loopback interface. It answers 503 for the names in the set that it yields."""
    folder, failing = tmp_path / "served", set()
    oracle.save_pretrained(folder)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = folder / self.path.rsplit("/", 1)[1]
            status = 503 if path.name in failing else 200 if path.is_file() else 404
            body = path.read_bytes() if status == 200 else b""
            self.send_response(status)
            # Mirrors of the Hub leave this header out.
            if status == 404 and "mirror" not in self.path:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # The client waits to retry.
        yield failing
        server.shutdown()


@pytest.mark.parametrize(
    "name", ["tokenizer_config.json", "config.json", "special_tokens_map.json", "added_tokens.json"]
)
def test_a_hub_outage_is_not_a_missing_file(tmp_path, oracle, hub, name):
    load = partial(
        hotops.Tokenizer.from_pretrained, "someone/model", cache_dir=tmp_path / "cache", token=False
    )
    hub.add(name)
    with pytest.raises(OSError, match=f"could not get {name}"):
        load()
    with pytest.raises(OSError, match="could not get tokenizer"):
        load(local_files_only=True)
    hub.clear()
    assert_same_defaults(load(), oracle)
    # Once the cache has the files, and knows which are missing, an outage does no harm.
    hub.add(name)
    assert_same_defaults(load(), oracle)
    assert_same_defaults(load(local_files_only=True), oracle)


def test_a_mirrors_plain_404_is_a_missing_file(tmp_path, oracle, hub):
    ours = hotops.Tokenizer.from_pretrained("mirror/model", cache_dir=tmp_path, token=False)
    assert_same_defaults(ours, oracle)


def test_a_hub_outage_stops_our_auto_tokenizer(tmp_path, hub):
    hub.add("tokenizer_config.json")
    with pytest.raises(OSError, match=r"could not get tokenizer_config\.json"):
        AutoTokenizer.from_pretrained("someone/model", cache_dir=tmp_path, token=False)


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
        ("split_special_tokens", "false"),
        ("model_input_names", "input_ids"),
        ("added_tokens_decoder", ["<pad>"]),
        ("extra_special_tokens", "<pad>"),
    ],
)
def test_bad_configuration(tmp_path, key, value):
    (tmp_path / "tokenizer.json").write_text(small_json(), "utf-8")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({key: value}))
    with pytest.raises(ValueError, match=f"configuration, .*{key}"):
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


def test_split_special_tokens_is_the_default_of_every_call(tmp_path, oracle):
    text = "a[SEP]b"
    whole, oracle.split_special_tokens = oracle.encode(text), True
    split = oracle.encode(text)
    assert split != whole
    (tmp_path / "tokenizer.json").write_text(small_json(), "utf-8")
    (tmp_path / "tokenizer_config.json").write_text('{"split_special_tokens": true}')
    for loaded in (
        hotops.Tokenizer.from_pretrained(tmp_path),
        hotops.Tokenizer.from_huggingface(oracle),
        hotops.Tokenizer.from_huggingface(oracle.backend_tokenizer),
    ):
        ours = pickle.loads(pickle.dumps(loaded))
        packed = torch.tensor(list(text.encode()), dtype=torch.uint8), torch.tensor([0, len(text)])
        assert ours.split_special_tokens
        assert ours.encode(text) == ours(text).input_ids == ours.encode_batch([text])[0] == split
        assert ours.encode_packed([text])[0].tolist() == split
        assert ours.as_module()(*packed)[0].tolist() == split
        assert compat.Tokenizer(ours).encode(text).ids == split
        assert ours.encode(text, split_special_tokens=False) == whole


def test_from_something_else():
    with pytest.raises(TypeError, match=r"expected a Hugging Face tokenizer .* got str"):
        hotops.Tokenizer.from_huggingface("gpt2")
