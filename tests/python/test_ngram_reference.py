"""NGramHasher against recorded outputs of DeepSeek's own code."""

import hashlib
import json
import lzma

import pytest
import torch

import hotops
from hotops.ngram import NGramHasher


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
