"""The files of bench_files.py: how to write each kind, and the work that reads it."""

import base64
import contextlib
import io
import itertools
import json
import runpy
import string
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet

from hotops import Tokenizer, ngram
from hotops.pq import PQEncoder, PQKMeans

WIDTH = 32
DOCUMENT_BYTES = 1000


def write_ranks(path: Path, count: int) -> None:
    letters = string.ascii_lowercase.encode()
    words = (word for length in range(2, 6) for word in itertools.product(letters, repeat=length))
    tokens = map(bytes, itertools.chain(zip(range(256)), itertools.islice(words, count)))
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    path.write_bytes(b"".join(lines))


def read_ranks(path: Path) -> Tokenizer:
    return Tokenizer.from_tiktoken(path, r" ?\w+|\W")


def write_tokenizer(path: Path, count: int) -> None:
    write_ranks(path, count)
    read_ranks(path).save(path)


def write_tokenizer_config(path: Path, count: int) -> None:
    write_tokenizer(path.with_name("tokenizer.json"), 100)
    added = {id: {"content": f"<{id}>", "special": True} for id in range(count)}
    path.write_text(json.dumps({"added_tokens_decoder": added}))


def write_documents(path: Path, count: int) -> None:
    write_tokenizer(path.with_name("tokenizer.json"), 1000)
    random = np.random.default_rng(0)
    words = ["".join(word) for word in random.choice(list(string.ascii_lowercase), (5000, 4))]
    picks = random.integers(len(words), size=(count, DOCUMENT_BYTES // 5))
    texts = [" ".join(words[i] for i in row.tolist()) for row in picks]
    if path.suffix == ".parquet":
        parquet.write_table(pa.table({"text": texts}), path)
        return
    lines = texts if path.suffix == ".txt" else (json.dumps({"text": text}) for text in texts)
    with pa.output_stream(path) as file:  # Compresses according to the suffix.
        file.write("\n".join(lines).encode())


def tokenize(path: Path) -> None:
    tokenizer, out = path.with_name("tokenizer.json"), tempfile.mkdtemp(dir=path.parent)
    run_command("tokenize", path, "--tokenizer", tokenizer, "--out", out)


def write_vectors(path: Path, count: int) -> None:
    vectors = np.random.default_rng(0).random((count, WIDTH), np.float32)
    if path.suffix == ".npy":
        np.save(path, vectors)
    else:
        np.insert(vectors.view(np.int32), 0, WIDTH, axis=1).tofile(path)


def cluster(path: Path) -> None:
    outputs = "--labels", path.with_name("labels.npy"), "--model", path.with_name("model")
    work = "-k 16 --codewords 16 --encoder-iterations 1 --iterations 1 --tol 0 --device cpu"
    run_command("cluster", path, *outputs, *work.split())


def write_pq_model(path: Path, count: int) -> None:
    random = np.random.default_rng(0)
    kmeans = PQKMeans(PQEncoder.from_codewords(random.random((WIDTH, 256, 1))), count)
    kmeans.cluster_centers_ = random.integers(256, size=(count, WIDTH), dtype=np.uint8)
    kmeans.save(path)


def write_engram_model(path: Path, rows: int) -> None:
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=100, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    ngram.attach(model, ngram.NGramHasher(100, heads=1, table_size=rows // 2), WIDTH)
    model.save_pretrained(path.parent)


def read_engram_model(path: Path) -> None:
    for weights in ngram.from_pretrained(path.parent).parameters():
        weights.sum()  # The weights are memory-mapped, so this is what reads them.


def sparse_table(rows: int) -> ngram.NGramEmbedding:
    hasher = ngram.NGramHasher(100, heads=1, table_size=rows // 2)
    return ngram.NGramEmbedding(hasher, WIDTH, sparse=True)


def write_table_state(path: Path, rows: int) -> None:
    table = sparse_table(rows)
    optimizer = ngram.SparseRowAdam(table.parameters())
    table(torch.arange(100)[None]).sum().backward()
    optimizer.step()
    torch.save((rows, table.state_dict(), optimizer.state_dict()), path)


def read_table_state(path: Path) -> None:
    rows, table_state, optimizer_state = torch.load(path)
    table = sparse_table(rows)
    table.load_state_dict(table_state)
    ngram.SparseRowAdam(table.parameters()).load_state_dict(optimizer_state)


def run_command(*words: object) -> None:
    sys.argv = ["hotops", *map(str, words), "--quiet"]
    with contextlib.redirect_stdout(io.StringIO()):
        runpy.run_module("hotops", run_name="__main__")


def resave_tokenizer(path: Path) -> None:
    Tokenizer.from_file(path).save(path)


class Case(NamedTuple):
    # The tokens, documents or rows in the smaller file.
    count: int
    write: Callable[[Path, int], None]
    read: Callable[[Path], object]


# By the file's name.
CASES = {
    "tokenizer.json": Case(40_000, write_tokenizer, resave_tokenizer),
    "large-tokenizer.json": Case(200_000, write_tokenizer, resave_tokenizer),
    "tokenizer_config.json": Case(
        20_000,
        write_tokenizer_config,
        lambda path: Tokenizer.from_pretrained(path.parent),
    ),
    "ranks.tiktoken": Case(20_000, write_ranks, read_ranks),
    "large-ranks.tiktoken": Case(200_000, write_ranks, read_ranks),
    "one-document.txt": Case(4000, write_documents, tokenize),
    "documents.jsonl": Case(4000, write_documents, tokenize),
    "large-documents.jsonl": Case(40_000, write_documents, tokenize),
    "documents.jsonl.bz2": Case(1000, write_documents, tokenize),
    "documents.parquet": Case(4000, write_documents, tokenize),
    "large-documents.parquet": Case(40_000, write_documents, tokenize),
    "vectors.npy": Case(100_000, write_vectors, cluster),
    "vectors.fvecs": Case(100_000, write_vectors, cluster),
    "pq.safetensors": Case(100_000, write_pq_model, lambda path: PQKMeans.load(path).save(path)),
    "model.safetensors": Case(100_000, write_engram_model, read_engram_model),
    "table-and-optimizer.pt": Case(30_000, write_table_state, read_table_state),
}
