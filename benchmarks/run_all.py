"""Runs every benchmark, each in a process of its own, and lists the rows where a peer wins."""

import os
import subprocess
import sys
from pathlib import Path

from common.options import argument_parser, data_folder
from common.records import Record
from common.tables import describe, heading

ALL_DTYPES = "--dtypes", "bfloat16", "float16", "float32"
# Gives each one-thread measurement a physical core, even with hyper-threading.
CORES_PER_JOB = 3


def commands(data: Path, embeddings: Path | None = None) -> dict[str, list[str | Path]]:
    """Each benchmark's script and options, by the name of the record that it writes."""
    embeddings = embeddings or next(data.glob("pq/embeddings.npy"), None)
    pq_inputs = ["--data", data / "pq", *(["--embeddings", embeddings] if embeddings else [])]
    sentences = [f"--sentences={path}" for path in data.glob("pq/sentences.npy")]
    jobs = "--jobs", str(max(1, (os.cpu_count() or 1) // CORES_PER_JOB))
    text, tokenizer = data / "text/english.txt.xz", data / "tokenizers/deepseek-v3.json.xz"
    gpt2 = data / "tokenizers/gpt2.json.xz"
    return {
        "nn": ["bench_nn.py", *ALL_DTYPES],
        "nn_widths": ["bench_nn.py", "--widths", *ALL_DTYPES, "--compiled-dtypes", "bfloat16"],
        "step": ["bench_step.py"],
        "families": ["bench_step.py", "--families"],
        "loss_gaps": ["loss_curves.py", text, gpt2],
        "example": ["bench_example.py", text, gpt2],
        "gemm": ["bench_gemm.py"],
        "moe": ["bench_moe.py"],
        "moe_portable": ["bench_moe.py", "--portable"],
        "optim": ["bench_optim.py"],
        "ngram": ["bench_ngram.py"],
        "engram": ["bench_engram.py", text, tokenizer],
        "pq": ["bench_pq.py", *pq_inputs, "--peers", "--rounds", "1"],
        "kmeans": ["bench_kmeans.py", "--device", "cpu", "--data", data / "pq", *sentences],
        "kmeans_gpu": ["bench_kmeans.py", "--gpu-peer"],
        "dedup": ["bench_dedup.py", "--device", "cpu", "--rows", "1000000", *sentences],
        "dedup_gpu": ["bench_dedup.py"],
        "tokenizer": ["bench_tokenizer.py", *jobs, "--scaling-rounds", "11"],
        "tokenizer_gpu": ["bench_tokenizer_gpu.py"],
        "bpe_training": ["bench_bpe_training.py", "--threads", "1", "--peer-rounds", "1"],
        "loader": ["bench_loader.py"],
        "files": ["bench_files.py", *jobs],
        "corpus": ["bench_files.py", "--corpus"],
    }


def print_peer_wins(record: Record) -> None:
    for table in record.tables:
        for row in table.rows:
            if (speedup := table.speedup(row)) and speedup < 1:
                print(f"{speedup:.2f} × the best peer: {heading(table)}: {describe(row.case)}")


def main() -> int:
    names = list(commands(Path()))
    parser = argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--embeddings", type=Path, help="for bench_pq.py; by default the data's pq/embeddings.npy"
    )
    arguments = parser.parse_args()
    if arguments.embeddings and not arguments.embeddings.is_file():
        parser.error(f"no such file: {arguments.embeddings}")
    scripts = commands(data_folder(), arguments.embeddings)
    shared = ["--out", arguments.out, *(["--tiny"] if arguments.tiny else [])]
    failed = []
    for name in arguments.only:
        script, *options = scripts[name]
        command = [sys.executable, Path(__file__).parent / script, *options, *shared]
        if subprocess.run(command).returncode:
            failed.append(name)
    for name in arguments.only:
        if name in failed:
            print(f"{name} failed")
        else:
            print_peer_wins(Record.read(arguments.out / f"{name}.json"))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
