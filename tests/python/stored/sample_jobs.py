"""Small jobs that store one file of each format.

`python sample_jobs.py FOLDER` writes a new set, for when a format's version rises. The sets
here stand for users' files, so they are never written again.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import transformers

from hotops import Tokenizer, ngram
from hotops.pq import PQEncoder, PQKMeans

TEXTS = ["the cat sat on the mat", "", "naïve 猫 🐈\n", "the end of the cat"]
QUIET_CPU = {"device": "cpu", "verbose": False}
ROWS = (torch.arange(200 * 6) ** 2 % 251).view(200, 6).to(torch.int16).numpy()
IDS = (torch.arange(24) ** 2 % 29).view(2, 12)
HIDDEN = torch.arange(2 * 12 * 8.0).sin().view(2, 12, 8)


def fit_encoder(iterations, **options):
    return PQEncoder(8, 3, iterations).fit(ROWS, **QUIET_CPU, **options)


def fit_kmeans(encoder, iterations, **options):
    codes = encoder.transform(ROWS, **QUIET_CPU)
    return PQKMeans(encoder, 7, iterations, tol=0).fit(codes, device="cpu", **options)


def tokenize(documents, tokenizer, out):
    options = "--shard-tokens", "12", "--end-token", "<end>", "--quiet"
    command = "-m", "hotops", "tokenize", documents, "--tokenizer", tokenizer, "--out", out
    subprocess.run([sys.executable, *command, *options], check=True)


def make_hasher(seed):
    return ngram.NGramHasher(token_map=torch.arange(30) // 2, heads=2, table_size=11, seed=seed)


def make_layer(seed, rowwise):
    layer = ngram.Engram(ngram.NGramEmbedding(make_hasher(seed), 4, sparse=True), 8)
    return layer, ngram.SparseRowAdam(layer.embedding.parameters(), lr=0.1, rowwise=rowwise)


def train_step(layer, optimizer):
    optimizer.zero_grad()
    output = layer(HIDDEN, IDS)
    output.square().sum().backward()
    optimizer.step()
    return output.detach()


def write_pq():
    fit_encoder(1, checkpoint="encoder-checkpoint.safetensors")
    encoder = fit_encoder(4)
    encoder.save("encoder.safetensors")
    fit_kmeans(encoder, 1, checkpoint="kmeans-checkpoint.safetensors")
    kmeans = fit_kmeans(encoder, 4)
    kmeans.save("kmeans.safetensors")
    torch.save([encoder.as_module().state_dict(), kmeans.as_module().state_dict()], "pq-modules.pt")
    codes = encoder.transform(ROWS, **QUIET_CPU)
    labels = kmeans.predict(codes, device="cpu")
    results = {"codewords": encoder.codewords, "codes": codes, "labels": labels}
    return {name: torch.tensor(array) for name, array in results.items()}


def write_tokens():
    tokenizer = Tokenizer.train(TEXTS, 270, special_tokens=["<end>"])
    tokenizer.save("tokenizer.json")
    Path("documents.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in TEXTS))
    tokenize("documents.jsonl", "tokenizer.json", "shards")
    return {"ids": tokenizer.encode_batch(TEXTS)}


def write_tables():
    results = {}
    for moments in ("full", "rowwise"):
        layer, optimizer = make_layer(1, moments == "rowwise")
        train_step(layer, optimizer)
        torch.save([layer.state_dict(), optimizer.state_dict()], f"layer-{moments}.pt")
        results[moments] = [train_step(layer, optimizer) for _ in range(2)]
    return results


def write_model():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=30, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    ngram.attach(model, make_hasher(1), 4)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    model.save_pretrained("model")
    return {"logits": model(IDS).logits.detach()}


if __name__ == "__main__":
    os.mkdir(sys.argv[1])
    os.chdir(sys.argv[1])
    torch.manual_seed(0)
    torch.save(write_pq() | write_tokens() | write_tables() | write_model(), "results.pt")
