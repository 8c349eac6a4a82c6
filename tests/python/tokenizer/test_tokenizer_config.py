"""The settings that a model's folder keeps beside its tokenizer.json, against transformers."""

import json
import random

import pytest
import tokenizers
import transformers
from interface_samples import real_json, small_json

import hotops

GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
TEXTS = [
    "Hello",
    "Naïve 中文 text, with [SEP] and [PAD] inside",
    "a<new>b <New> c <other> d<third> <|endoftext|> e",
]


def write_folder(path, text, config, /, **other_files):
    (path / "tokenizer.json").write_text(text, "utf-8")
    for name, content in {"tokenizer_config": config, **other_files}.items():
        (path / f"{name}.json").write_text(json.dumps(content))
    return path


def assert_loads_as_in_transformers(folder, texts=TEXTS, **options):
    oracle = transformers.AutoTokenizer.from_pretrained(folder)
    loaded = hotops.Tokenizer.from_pretrained(folder)
    options["padding"] = oracle.pad_token is not None
    for ours in (loaded, hotops.Tokenizer.from_huggingface(oracle)):
        assert ours.vocab_size == len(oracle)
        for columns in ([texts], [texts, texts[::-1]]):
            assert ours(*columns, **options) == dict(oracle(*columns, **options))
        for ids in oracle(texts).input_ids:
            expected = oracle.backend_tokenizer.decode(ids, skip_special_tokens=True)
            assert ours.decode(ids, skip_special_tokens=True) == expected
    return loaded


@pytest.mark.parametrize("tokenizer_class", ["PreTrainedTokenizerFast", "GPT2Tokenizer"])
@pytest.mark.parametrize(
    ("config", "files"),
    [
        ({"pad_token": "<new>", "eos_token": "<other>", "image_token": "<third>"}, {}),
        ({"pad_token": {"__type": "AddedToken", "content": "<new>", "lstrip": True}}, {}),
        ({"additional_special_tokens": ["<other>", "<new>"]}, {}),
        ({"extra_special_tokens": {"a_token": "<new>"}, "additional_special_tokens": []}, {}),
        ({"extra_special_tokens": {}, "additional_special_tokens": ["<new>"]}, {}),
        ({"pad_token": "[SEP]"}, {"special_tokens_map": {"pad_token": {"content": "<new>"}}}),
        ({"pad_token": None}, {"special_tokens_map": {"pad_token": "[SEP]"}}),
        ({}, {"special_tokens_map": {"additional_special_tokens": ["<new>", "<other>"]}}),
        (
            {"extra_special_tokens": ["<third>"]},
            {"special_tokens_map": {"extra_special_tokens": ["<new>"]}},
        ),
        ({"eos_token": "<other>"}, {"added_tokens": {"<new>": 3004, "<other>": 3003}}),
        ({"add_bos_token": True, "add_eos_token": True, "bos_token": "[SEP]"}, {}),
        ({"split_special_tokens": True, "eos_token": "<new>"}, {}),
        ({"model_input_names": ["input_ids", "token_type_ids"], "max_len": 9}, {}),
    ],
)
def test_tokens_and_defaults(tmp_path, tokenizer_class, config, files):
    config = config | {"tokenizer_class": tokenizer_class}
    folder = write_folder(tmp_path, small_json(), config, **files)
    assert_loads_as_in_transformers(folder, truncation=True)


@pytest.mark.parametrize("tokenizer_class", ["PreTrainedTokenizerFast", "GPT2Tokenizer"])
@pytest.mark.parametrize(
    "changes",
    [
        {3003: {"content": "<new>", "special": True}, 3004: {"content": "<other>", "rstrip": True}},
        {3100: {"content": "<new>"}},
        {3001: {"content": "[SEP]", "special": True, "lstrip": True}},
        {3002: {"content": "<new>", "special": True}},
    ],
    ids=["new", "gap", "flags", "renamed"],
)
def test_added_tokens_decoder(tmp_path, tokenizer_class, changes):
    listed = {token.pop("id"): token for token in json.loads(small_json())["added_tokens"]}
    config = {"tokenizer_class": tokenizer_class, "added_tokens_decoder": listed | changes}
    ignored = {"special_tokens_map": {"pad_token": "<third>"}, "added_tokens": {"<third>": 3005}}
    ours = assert_loads_as_in_transformers(write_folder(tmp_path, small_json(), config, **ignored))
    ours.save(tmp_path / "saved.json")
    saved = tokenizers.Tokenizer.from_file(str(tmp_path / "saved.json"))
    assert saved.encode(TEXTS[2]).ids == ours.encode(TEXTS[2])


def test_a_folder_that_agrees_with_its_file_keeps_the_files_bytes(tmp_path):
    write_folder(tmp_path, small_json(), {"tokenizer_class": "GPT2Tokenizer", "pad_token": "[PAD]"})
    hotops.Tokenizer.from_pretrained(tmp_path).save(tmp_path / "saved.json")
    assert (tmp_path / "saved.json").read_text("utf-8") == small_json()


def test_the_files_padding_overrides_the_default(tmp_path):
    backend = tokenizers.Tokenizer.from_str(small_json())
    backend.enable_padding(direction="left", pad_token="[SEP]")
    assert_loads_as_in_transformers(write_folder(tmp_path, backend.to_str(), GENERIC))


@pytest.mark.parametrize(
    ("config", "model", "has_types"),
    [
        ({"pad_token": "[PAD]"}, {}, True),
        (GENERIC, {"type_vocab_size": 2}, True),
        (GENERIC, {"model_type": "llama"}, False),
        ({"model_input_names": ["input_ids"]}, {"type_vocab_size": 2}, False),
    ],
)
def test_type_ids_without_a_class_that_decides(tmp_path, config, model, has_types):
    folder = write_folder(tmp_path, small_json(), config, config=model)
    expected = tokenizers.Tokenizer.from_str(small_json()).encode("a b", "c").type_ids
    found = hotops.Tokenizer.from_pretrained(folder)("a b", "c").get("token_type_ids")
    assert found == (expected if has_types else None)


def test_a_versioned_file(tmp_path):
    config = GENERIC | {"fast_tokenizer_files": ["tokenizer.4.0.0.json"]}
    write_folder(tmp_path, small_json("bert"), config)
    (tmp_path / "tokenizer.4.0.0.json").write_text(small_json("swapped"), "utf-8")
    assert_loads_as_in_transformers(tmp_path)


@pytest.mark.parametrize(
    ("name", "config", "model_type"),
    [
        ("bert-base-uncased", {}, "bert"),
        ("bert-base-uncased", {"do_lower_case": True}, "distilbert"),
        ("bert-base-uncased", {"do_lower_case": False, "tokenize_chinese_chars": False}, "bert"),
        ("bert-base-uncased", {"tokenizer_class": "BertTokenizerFast", "strip_accents": False}, ""),
        ("roberta-base", {"add_prefix_space": True}, "roberta"),
        ("gpt2", {"tokenizer_class": "LlamaTokenizer", "pad_token": "<|endoftext|>"}, "llama"),
        ("llama-2", {"tokenizer_class": "LlamaTokenizerFast", "pad_token": "</s>"}, "llama"),
        ("llama-2", {"tokenizer_class": "LlamaTokenizer", "pad_token": "</s>"}, "phi3"),
        ("llama-2", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}, ""),
        ("mistral-v0.3", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}, ""),
    ],
)
def test_what_the_models_class_implies(data_dir, tmp_path, name, config, model_type):
    files = {"config": {"model_type": model_type}} if model_type else {}
    folder = write_folder(tmp_path, real_json(data_dir, name), config, **files)
    assert_loads_as_in_transformers(folder)


@pytest.mark.parametrize(
    ("tokenizer_class", "option", "first", "second"),
    [
        ("AlbertTokenizer", "do_lower_case", True, False),
        ("AlbertTokenizer", "keep_accents", True, False),
        ("DebertaV2Tokenizer", "split_by_punct", True, False),
        ("MBart50Tokenizer", "src_lang", "fr_XX", "de_DE"),
        ("XLMRobertaTokenizer", "add_prefix_space", False, True),
    ],
)
def test_an_option_that_cannot_be_honoured(tmp_path, tokenizer_class, option, first, second):
    getattr(transformers, tokenizer_class)(**{option: first}).save_pretrained(tmp_path)
    assert_loads_as_in_transformers(tmp_path)
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | {option: second}))
    with pytest.raises(ValueError, match=f"{option}={second!r} disagrees with tokenizer.json"):
        hotops.Tokenizer.from_pretrained(tmp_path)


@pytest.mark.parametrize("has_type", [True, False])
@pytest.mark.parametrize("cleans", [True, False])
@pytest.mark.parametrize("model", ["BPE", "WordLevel"])
def test_clean_up_tokenization_spaces(tmp_path, model, cleans, has_type):
    vocab = {character: id for id, character in enumerate(" n'tvers.?!,m")}
    options = {"merges": []} if model == "BPE" else {"unk_token": "m"}
    backend = tokenizers.Tokenizer(getattr(tokenizers.models, model)(vocab, **options))
    backend.decoder = tokenizers.decoders.Fuse()
    spec = json.loads(backend.to_str())
    if not has_type:
        del spec["model"]["type"]
    write_folder(tmp_path, json.dumps(spec), GENERIC | {"clean_up_tokenization_spaces": cleans})
    oracle = transformers.AutoTokenizer.from_pretrained(tmp_path)
    rng = random.Random(0)
    rows = [rng.choices(range(13), [9, 3, 6, 2, 2, 2] + [1] * 7, k=12) for _ in range(300)]
    expected = oracle.batch_decode(rows)
    assert (expected != backend.decode_batch(rows)) == (cleans and model != "BPE")
    for ours in (
        hotops.Tokenizer.from_pretrained(tmp_path),
        hotops.Tokenizer.from_huggingface(oracle),
    ):
        assert ours.decode_batch(rows) == expected
        stream = ours.decode_stream()
        assert ["".join(map(stream.step, row)) + stream.flush() for row in rows] == expected
        plain = ours.decode_batch(rows, clean_up_tokenization_spaces=False)
        assert plain == backend.decode_batch(rows)
        cleaned = ours.decode_batch(rows, clean_up_tokenization_spaces=True)
        assert cleaned == list(map(oracle.clean_up_tokenization, plain))
