"""Batches of shards keep documents apart in transformers' models."""

import pytest
import torch
import transformers
from shard_samples import write_shards

import hotops
from hotops.data import TokenDataset, TokenLoader

LENGTH = 12


@pytest.fixture
def dataset(tmp_path):
    documents = [torch.randint(50, (length,)).tolist() for length in (5, 9, 1, 14, 4, 8, 7)]
    return TokenDataset(write_shards(tmp_path / "shards", [documents[:2], documents[2:]]), LENGTH)


@pytest.fixture(params=["plain", "patched", "engram", "patched engram"])
def model(request, device):
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.3,
    )
    model = transformers.LlamaForCausalLM(config)
    if "engram" in request.param:
        known = set(model.parameters())
        hasher = hotops.ngram.NGramHasher(50, table_size=101, layer_ids=(1,))
        hotops.ngram.attach(model, hasher, head_dim=4)
        for parameter in set(model.parameters()) - known:
            torch.nn.init.normal_(parameter, std=0.3)
    if "patched" in request.param:
        hotops.patch(model)
    return model.to(device)


@torch.no_grad()
def loss_of_separate_documents(model, dataset):
    losses = []
    for item in dataset:
        starts = (item["position_ids"] == 0).nonzero()[1:, 0]
        for ids in item["input_ids"].to(model.device).tensor_split(starts):
            logits = model(ids[None]).logits[0]
            losses.append(torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none"))
    return pytest.approx(torch.cat(losses).mean().item(), rel=1e-4)


def test_a_loop_keeps_documents_apart(model, dataset, device):
    (batch,) = TokenLoader(dataset, len(dataset), device=device)
    expected = loss_of_separate_documents(model, dataset)
    assert model(**batch, use_cache=False).loss.item() == expected
    assert model(batch["input_ids"], labels=batch["labels"]).loss.item() != expected


def test_trainer_keeps_documents_apart(model, dataset, device, tmp_path):
    expected = loss_of_separate_documents(model, dataset)
    arguments = transformers.TrainingArguments(
        tmp_path / "run",
        max_steps=1,
        per_device_train_batch_size=len(dataset),
        save_strategy="no",
        use_cpu=device == "cpu",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=dataset, eval_dataset=dataset)
    assert trainer.evaluate()["eval_loss"] == expected
    assert trainer.train().training_loss == expected
