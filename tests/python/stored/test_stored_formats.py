"""Files that earlier versions stored still open, and give the results that they gave then."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import sample_jobs as jobs
import torch
from torch.testing import assert_close

from hotops import Tokenizer, ngram
from hotops.pq import PQEncoder, PQKMeans

SETS = sorted(path.parent for path in Path(__file__).parent.glob("*/results.pt"))


@pytest.fixture(params=SETS, ids=lambda folder: folder.name)
def results(request, tmp_path, monkeypatch):
    """The tests work in a copy of the set, as resuming replaces a checkpoint."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "set"))
    return torch.load("results.pt")


def test_the_first_set_is_there():
    assert SETS[0].name == "v1"


def test_pq_models(results):
    kmeans = PQKMeans.load("kmeans.safetensors")
    for encoder in (PQEncoder.load("encoder.safetensors"), kmeans.encoder):
        np.testing.assert_array_equal(encoder.codewords, results["codewords"])
        np.testing.assert_array_equal(encoder.transform(jobs.ROWS, verbose=0), results["codes"])
    assert torch.equal(kmeans.predict(results["codes"]), results["labels"])


def test_pq_checkpoints(results):
    encoder = jobs.fit_encoder(4, checkpoint="encoder-checkpoint.safetensors")
    np.testing.assert_array_equal(encoder.codewords, results["codewords"])
    kmeans = jobs.fit_kmeans(encoder, 4, checkpoint="kmeans-checkpoint.safetensors")
    assert torch.equal(kmeans.predict(results["codes"]), results["labels"])


def test_pq_modules(results):
    other = PQEncoder.from_codewords(results["codewords"].numpy() * 2)
    encode, assign = other.as_module(), jobs.fit_kmeans(other, 1).as_module()
    for module, state in zip((encode, assign), torch.load("pq-modules.pt"), strict=True):
        module.load_state_dict(state)
    assert torch.equal(encode(torch.from_numpy(jobs.ROWS)), results["codes"])
    assert torch.equal(assign(results["codes"]), results["labels"])


def test_tokenizer(results):
    tokenizer = Tokenizer.from_file("tokenizer.json")
    assert tokenizer.encode_batch(jobs.TEXTS) == results["ids"]
    assert tokenizer.decode_batch(results["ids"]) == jobs.TEXTS


def read_shards(folder):
    """As the manual says to."""
    manifest = json.loads(Path(folder, "manifest.json").read_text())
    documents = []
    for shard in manifest["shards"]:
        tokens, offsets = (np.load(Path(folder, shard[f"{x}_file"])) for x in ("tokens", "offsets"))
        documents += [ids.tolist() for ids in np.split(tokens, offsets[1:-1])]
    return manifest, documents


def test_one_reader_serves_old_and_new_shards(results):
    jobs.tokenize("documents.jsonl", "tokenizer.json", "new")
    (old, old_documents), (new, new_documents) = read_shards("shards"), read_shards("new")
    assert old_documents == new_documents == [[*ids, 0] for ids in results["ids"]]
    assert {key: new[key] for key in old} == old


@pytest.mark.parametrize("moments", ["full", "rowwise"])
def test_a_layer_and_its_optimizer_train_on(results, moments):
    layer, optimizer = jobs.make_layer(2, moments == "rowwise")
    for owner, state in zip((layer, optimizer), torch.load(f"layer-{moments}.pt"), strict=True):
        owner.load_state_dict(state)
    assert_close([jobs.train_step(layer, optimizer) for _ in range(2)], results[moments])


def test_a_model_with_engram_layers(results):
    assert_close(ngram.from_pretrained("model")(jobs.IDS).logits, results["logits"])
