"""Runs every benchmark, each in a process of its own, and lists the rows where a peer wins."""

import json
import os
import subprocess
import sys
from pathlib import Path

from common.report import argument_parser
from common.tables import tables_of

ALL_DTYPES = "--dtypes", "bfloat16", "float16", "float32"
# Leaves each one-thread measurement a physical core, also where a core has two threads.
CORES_PER_JOB = 3


def commands(data: Path, embeddings: Path | None = None) -> dict[str, list[str | Path]]:
    """By the name of the record that each writes."""
    embeddings = embeddings or next(data.glob("pq/embeddings.npy"), None)
    pq_inputs = ["--data", data / "pq", *(["--embeddings", embeddings] if embeddings else [])]
    jobs = "--jobs", str(max(1, (os.cpu_count() or 1) // CORES_PER_JOB))
    text, tokenizer = data / "text/english.txt.xz", data / "tokenizers/deepseek-v3.json.xz"
    gpt2 = data / "tokenizers/gpt2.json.xz"
    return {
        "nn": ["bench_nn.py", *ALL_DTYPES],
        "nn_widths": ["bench_nn.py", "--widths", *ALL_DTYPES, "--compiled-dtypes", "bfloat16"],
        "step": ["bench_step.py"],
        "loss_gaps": ["loss_curves.py", text, gpt2],
        "example": ["bench_example.py", text, gpt2],
        "ngram": ["bench_ngram.py"],
        "engram": ["bench_engram.py", text, tokenizer],
        "pq": ["bench_pq.py", *pq_inputs, "--peers", "--rounds", "1"],
        "tokenizer": ["bench_tokenizer.py", *jobs, "--scaling-rounds", "11"],
        "bpe_training": ["bench_bpe_training.py", "--threads", "1", "--peer-rounds", "1"],
        "files": ["bench_files.py", *jobs],
    }


def print_losses(record: Path) -> None:
    for table in tables_of(json.loads(record.read_bytes())):
        for row in table.rows:
            advantage = table.advantage(row, table.peers)
            if advantage is not None and advantage < 1:
                print(f"{advantage:.2f} × the best peer: {table.title}, {table.unit}: {row.case}")


def main() -> int:
    names = list(commands(Path()))
    parser = argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--embeddings", type=Path, help="for bench_pq.py; by default the data's pq/embeddings.npy"
    )
    arguments = parser.parse_args()
    if not os.environ.get("HOTOPS_TEST_DATA"):
        parser.error("set HOTOPS_TEST_DATA to the folder of the real data")
    if arguments.embeddings and not arguments.embeddings.is_file():
        parser.error(f"no such file: {arguments.embeddings}")
    scripts = commands(Path(os.environ["HOTOPS_TEST_DATA"]), arguments.embeddings)
    failed = []
    for name in arguments.only:
        script, *options = scripts[name]
        command = [sys.executable, Path(__file__).parent / script, *options, "--out", arguments.out]
        if subprocess.run(command).returncode:
            failed.append(name)
    for name in arguments.only:
        if name in failed:
            print(f"{name} failed")
        else:
            print_losses(arguments.out / f"{name}.json")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
