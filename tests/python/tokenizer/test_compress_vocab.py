import hashlib
import json
import os
import subprocess
import sys

import pytest
import torch
import xxhash
from tokenizer_samples import (
    CHARACTERS,
    REAL_TOKENIZERS,
    documents,
    random_texts,
    read_xz,
    trained_json,
)
from tokenizers import Regex, decoders, models, normalizers
from tokenizers import Tokenizer as Oracle

import hotops
from hotops.ngram import compress_vocab

# As in DeepSeek's Engram.
NORMALIZER = normalizers.Sequence(
    [
        normalizers.NFKC(),
        normalizers.NFD(),
        normalizers.StripAccents(),
        normalizers.Lowercase(),
        normalizers.Replace(Regex(r"[ \t\r\n]+"), " "),
        normalizers.Replace(Regex(r"^ $"), "\ue000"),
        normalizers.Strip(),
        normalizers.Replace("\ue000", " "),
    ]
)


def reference_keys(oracle):
    keys = []
    for id in range(max(oracle.get_vocab().values()) + 1):
        text = oracle.decode([id], skip_special_tokens=False)
        if "\ufffd" in text:
            keys.append(oracle.id_to_token(id))
        else:
            keys.append(NORMALIZER.normalize_str(text) or text)
    return keys


def hashed(keys, bits):
    return [xxhash.xxh3_64_intdigest(key.encode()) % 2**bits for key in keys]


def digest(token_map):
    return hashlib.sha256(token_map.numpy().astype("<i8").tobytes()).hexdigest()


def word_level(tokens):
    vocab = {token: id for id, token in enumerate(dict.fromkeys(tokens))}
    return Oracle(models.WordLevel(vocab, unk_token="?"))


@pytest.fixture
def trained_path(tmp_path):
    path = tmp_path / "tokenizer.json"
    path.write_text(trained_json(), encoding="utf-8")
    return path


def test_both_methods_from_every_kind_of_tokenizer(trained_path):
    from transformers import PreTrainedTokenizerFast

    oracle = Oracle.from_str(trained_json())
    keys = reference_keys(oracle)
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    for tokenizer in (
        trained_path,
        str(trained_path),
        hotops.Tokenizer.from_file(trained_path),
        oracle,
        PreTrainedTokenizerFast(tokenizer_object=oracle),
    ):
        dense = compress_vocab(tokenizer)
        assert dense.dtype == torch.int64
        assert dense.tolist() == [numbers[key] for key in keys]
        assert compress_vocab(tokenizer, "xxhash").tolist() == hashed(keys, 24)


def test_the_files_decoder_counts_where_transformers_replaces_it(trained_path):
    from transformers import LlamaTokenizer

    loaded = LlamaTokenizer.from_pretrained(trained_path.parent)
    assert not isinstance(loaded.backend_tokenizer.decoder, decoders.ByteLevel)
    keys = reference_keys(Oracle.from_str(trained_json()))
    assert compress_vocab(loaded, "xxhash").tolist()[: len(keys)] == hashed(keys, 24)


def test_every_code_point_and_awkward_white_space():
    everything = "".join(CHARACTERS).replace("\ufffd", "")
    awkward = random_texts(5000, 6, fragments=" \t\r\n\xa0\x85\x1c\u3000\ue000\u0301\ufffdAΣİ¨ﬁ한")
    oracle = word_level(documents(everything, 64) + awkward)
    assert compress_vocab(oracle, "xxhash", 63).tolist() == hashed(reference_keys(oracle), 63)


def test_unigram_and_ids_without_a_token():
    unigram = Oracle(models.Unigram([("▁The", -1.0), ("thé", -2.0), ("▁", -3.0), ("x", -4.0)]))
    unigram.decoder = decoders.Metaspace()
    assert compress_vocab(unigram).tolist() == [0, 0, 1, 2]
    gapped = Oracle(models.WordLevel({"a": 0, "A": 3}, unk_token="a"))
    assert compress_vocab(gapped).tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("name", REAL_TOKENIZERS)
def test_real_tokenizers(data_dir, tmp_path, name):
    path = tmp_path / "tokenizer.json"
    path.write_text(read_xz(data_dir / f"tokenizers/{name}.json.xz"), encoding="utf-8")
    keys = reference_keys(Oracle.from_file(str(path)))
    assert compress_vocab(path, "xxhash", bits=63).tolist() == hashed(keys, 63)


def test_deepseeks_released_maps(data_dir):
    default, v41 = (
        json.loads((data_dir / f"ngram/deepseek_{name}.json").read_text())
        for name in ("default", "v41")
    )
    tokenizer = Oracle.from_str(read_xz(data_dir / "tokenizers/deepseek-v3.json.xz"))
    token_map = compress_vocab(tokenizer)
    assert token_map.max() + 1 == default["compressed_vocab_size"]
    assert digest(token_map) == default["lookup_table_sha256_le_int64"]
    # V4.1 has V3's vocabulary and more added tokens, each with a key of its own.
    extra = v41["vocab_size"] - len(token_map)
    tokenizer.add_special_tokens([f"<extra {index}>" for index in range(extra)])
    assert digest(compress_vocab(tokenizer)) == v41["lookup_table_sha256_le_int64"]


def test_same_maps_under_another_hash_seed(trained_path):
    script = (
        "import sys; from hotops.ngram import compress_vocab; "
        "print([compress_vocab(sys.argv[1], method).tolist() for method in ('dense', 'xxhash')])"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script, trained_path], env=os.environ | {"PYTHONHASHSEED": "4321"}
    )
    expected = [compress_vocab(trained_path, method).tolist() for method in ("dense", "xxhash")]
    assert json.loads(output) == expected


def test_bad_arguments(trained_path):
    with pytest.raises(ValueError, match="method"):
        compress_vocab(trained_path, "md5")
    for bits in (0, 64, 2.5):
        with pytest.raises(ValueError, match="bits"):
            compress_vocab(trained_path, "xxhash", bits)
    with pytest.raises(TypeError, match="got dict"):
        compress_vocab({"a": 0})
    trained_path.write_text("{}")
    with pytest.raises(ValueError, match=r"tokenizer\.json: model: expected an object"):
        compress_vocab(trained_path)
