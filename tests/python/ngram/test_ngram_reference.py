"""The hash against recorded outputs of DeepSeek's and Qwen's own code, and transformers'."""

import hashlib
import json
import lzma
from types import SimpleNamespace

import pytest
import torch

import hotops
from hotops.ngram import NGramEmbedding, NGramHasher


@pytest.fixture(scope="module")
def token_map(data_dir, tmp_path_factory):
    path = tmp_path_factory.mktemp("deepseek") / "tokenizer.json"
    path.write_bytes(lzma.decompress((data_dir / "tokenizers/deepseek-v3.json.xz").read_bytes()))
    return hotops.ngram.compress_vocab(path)


def digest(tensor):
    return hashlib.sha256(tensor.cpu().numpy().astype("<i8").tobytes()).hexdigest()


def checked_hasher(reference, token_map):
    config = reference["config"]
    hasher = NGramHasher(
        token_map=token_map,
        orders=range(2, config["max_ngram_size"] + 1),
        heads=config["n_head_per_ngram"],
        table_size=config["engram_vocab_size"],
        layer_ids=config["layer_ids"],
        pad_id=config["pad_id"],
        seed=config["seed"],
    )
    assert digest(hasher.token_map) == reference["lookup_table_sha256_le_int64"]
    for name in ("multipliers", "primes", "offsets"):
        expected = torch.tensor([reference[name][str(layer)] for layer in hasher.layer_ids])
        assert torch.equal(getattr(hasher, name), expected.flatten(1)), name
    return hasher


def test_reproduces_the_default_configuration(device, data_dir, token_map):
    reference = json.loads((data_dir / "ngram/deepseek_default.json").read_text())
    hasher = checked_hasher(reference, token_map).to(device)

    def hashes_by_layer(ids):
        hashes = hasher(torch.as_tensor(ids, device=device)) - hasher.offsets
        return zip(map(str, hasher.layer_ids), hashes.unbind(2), strict=True)

    for case in reference["cases"]:
        hashes = {layer: rows.tolist() for layer, rows in hashes_by_layer(case["input_ids"])}
        assert hashes == case["hash_ids"], case["name"]
    ids = (torch.arange(4 * 2048).view(4, 2048) * 2654435761 + 12345) % len(token_map)
    digests = {layer: digest(rows) for layer, rows in hashes_by_layer(ids)}
    assert digests == reference["large_case"]["hash_ids_sha256_le_int64"]


def test_reproduces_v41(device, data_dir, token_map):
    reference = json.loads((data_dir / "ngram/deepseek_v41.json").read_text())
    added = torch.arange(int(token_map.max()) + 1, reference["compressed_vocab_size"])
    hasher = checked_hasher(reference, torch.cat([token_map, added])).to(device)
    for case in reference["cases"]:
        rows = hasher(torch.tensor(case["input_ids"], device=device))
        assert rows.tolist() == case["row_ids"]
        assert digest(rows) == case["row_ids_sha256_le_int64"]


def test_reproduces_qwen(device, data_dir):
    reference = json.loads((data_dir / "ngram/qwen.json").read_text())
    config = reference["config"]
    hasher = NGramHasher(
        config["vocab_size"],
        orders=range(2, config["ngram_size"] + 1),
        heads=config["heads_per_ngram"],
        table_size=config["ngram_vocab_size_base"],
        seed=config["seed"],
        scheme="qwen",
        eos_id=config["eos_token_id"],
    ).to(device)
    for name in ("multipliers", "primes", "offsets"):
        assert getattr(hasher, name).tolist() == [reference[name]], name
    for case in reference["cases"]:
        rows = hasher(torch.tensor(case["input_ids"], device=device))
        assert rows[:, :, 0].tolist() == case["row_ids"]
    multiple = config["make_ngram_vocab_size_divisible_by"]
    embedding = NGramEmbedding(hasher, 256, pad_rows_to=multiple, device="meta")
    assert embedding.weight.shape == (reference["padded_rows"], 256)


@pytest.mark.parametrize("given_constants", [False, True])
@pytest.mark.parametrize("index, layer_id", [(0, 5), (1, 2)])
def test_equals_transformers_qwen_embedding(device, index, layer_id, given_constants):
    qwen = pytest.importorskip("transformers.models.qwen4_exp.modeling_qwen4_exp")
    config = SimpleNamespace(
        ngram_size=4,
        heads_per_ngram=2,
        vocab_size=11,
        ngram_vocab_size_base=101,
        seed=1234,
        eos_token_id=3,
        make_ngram_vocab_size_divisible_by=128,
    )
    theirs = qwen.Qwen4ExpTextNGramEmbedding(config, 6 * 5, layer_id, index).to(device)
    if given_constants:
        constants = {
            "multipliers": theirs.layer_multipliers,
            "primes": theirs.ngram_heads_vocab_sizes,
            "offsets": theirs.ngram_heads_offsets,
            "layer_ids": (layer_id,),
        }
    else:
        constants = {"seed": 1234, "table_size": 101, "layer_ids": (5, 2)}
    hasher = NGramHasher(11, orders=(2, 3, 4), heads=2, scheme="qwen", eos_id=3, **constants)
    ours = NGramEmbedding(hasher, 5, layer_id=layer_id, pad_rows_to=128, device=device)
    ours.load_state_dict({"weight": theirs.ngram_embedding.weight}, strict=False)

    ids = torch.randint(11, (3, 111), device=device)
    rows, expected = ours(ids), theirs(ids, None)
    assert torch.equal(rows, expected)
    grad = torch.randint_like(rows, -9, 9)  # Integers add up exactly in any order.
    torch.autograd.backward([rows, expected], [grad, grad])
    assert torch.equal(ours.weight.grad, theirs.ngram_embedding.weight.grad)
