"""Shows what ten times the input costs, in CPU time and peak memory, for each kind of file.

All the inputs are synthetic. Each measurement has a process of its own, and one thread.
"""

import base64
import contextlib
import functools
import io
import itertools
import json
import multiprocessing
import re
import runpy
import statistics
import string
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import transformers
from pyarrow import parquet

from common.report import Entry, Report, argument_parser
from hotops import Tokenizer, ngram
from hotops.pq import PQEncoder, PQKMeans

Step = Callable[[Path], object]

WIDTH = 32
DOCUMENT_BYTES = 1000
WARMUP_SHARE = 100
TABLES = ("CPU time", "ms"), ("peak memory", "MiB")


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
    with pa.output_stream(path) as file:  # It compresses as the name says.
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
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=100, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    ngram.attach(model, ngram.NGramHasher(100, heads=1, table_size=rows // 2), WIDTH)
    model.save_pretrained(path.parent)


def read_engram_model(path: Path) -> None:
    for weights in ngram.from_pretrained(path.parent).parameters():
        weights.sum()  # They are mapped, and read at their first use.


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


# Each file's name, the count of tokens, documents or rows in the smaller one, and its two steps.
CASES: dict[str, tuple[int, Callable[[Path, int], None], Step]] = {
    "tokenizer.json": (40_000, write_tokenizer, resave_tokenizer),
    "large-tokenizer.json": (200_000, write_tokenizer, resave_tokenizer),
    "tokenizer_config.json": (
        20_000,
        write_tokenizer_config,
        lambda path: Tokenizer.from_pretrained(path.parent),
    ),
    "ranks.tiktoken": (20_000, write_ranks, read_ranks),
    "large-ranks.tiktoken": (200_000, write_ranks, read_ranks),
    "one-document.txt": (4000, write_documents, tokenize),
    "documents.jsonl": (4000, write_documents, tokenize),
    "large-documents.jsonl": (40_000, write_documents, tokenize),
    "documents.jsonl.bz2": (1000, write_documents, tokenize),
    "documents.parquet": (4000, write_documents, tokenize),
    "large-documents.parquet": (40_000, write_documents, tokenize),
    "vectors.npy": (100_000, write_vectors, cluster),
    "vectors.fvecs": (100_000, write_vectors, cluster),
    "pq.safetensors": (100_000, write_pq_model, lambda path: PQKMeans.load(path).save(path)),
    "model.safetensors": (100_000, write_engram_model, read_engram_model),
    "table-and-optimizer.pt": (30_000, write_table_state, read_table_state),
}


def write_input(name: str, folder: Path, count: int) -> None:
    folder.mkdir()
    CASES[name][1](folder / name, count)


def cost(name: str, warmup_folder: Path, folder: Path) -> tuple[float, float]:
    """CPU milliseconds, and the MiB that the process's peak lies above its size before."""
    step = CASES[name][2]
    step(warmup_folder / name)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before, start = mebibytes("VmRSS"), time.process_time()
    step(folder / name)
    return (time.process_time() - start) * 1e3, mebibytes("VmHWM") - before


def mebibytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def in_a_child(function: Callable[..., Any], *arguments: object) -> Any:
    """This process stays small, so that no child finds freed memory to use again."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def measure(name: str, rounds: int) -> list[tuple[float, float, float]]:
    """The file's MB, and the median cost, at one size and at ten times that."""
    count = CASES[name][0]
    with tempfile.TemporaryDirectory() as scratch:
        counts = count // WARMUP_SHARE, count, 10 * count
        warmup, *folders = (Path(scratch, str(count)) for count in counts)
        for folder, count in zip((warmup, *folders), counts, strict=True):
            in_a_child(write_input, name, folder, count)
        results = []
        for folder in folders:
            costs = [in_a_child(cost, name, warmup, folder) for _ in range(rounds)]
            medians = map(statistics.median, zip(*costs, strict=True))
            results.append(((folder / name).stat().st_size / 1e6, *medians))
        return results


def entries(name: str, rounds: int) -> list[Entry]:
    (size, *small), (_, *large) = measure(name, rounds)
    return [
        Entry(title, f"{name} of {size:.2g} MB", {"1×": once, "10×": tenfold}, unit)
        for (title, unit), once, tenfold in zip(TABLES, small, large, strict=True)
    ]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--files", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="files measured at once")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    transformers.LlamaForCausalLM  # noqa: B018  (imports it once, for all the children)

    report = Report("files", arguments.out, echo=True, gpu=False)
    report.add_sections(
        {name: functools.partial(entries, name, arguments.rounds) for name in arguments.files},
        arguments.jobs,
    )
    report.finish()


if __name__ == "__main__":
    main()
