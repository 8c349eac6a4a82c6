"""Runs every benchmark, each in a process of its own, and lists the rows where a peer wins."""

import json
import os
import subprocess
import sys
from pathlib import Path

from report import argument_parser
from tables import tables_of

ALL_DTYPES = "--dtypes", "bfloat16", "float16", "float32"


def commands(data: Path) -> dict[str, list[str | Path]]:
    """By the name of the record that each writes."""
    text, tokenizer = data / "text/english.txt.xz", data / "tokenizers/deepseek-v3.json.xz"
    return {
        "nn": ["bench_nn.py", *ALL_DTYPES],
        "nn_widths": ["bench_nn.py", *ALL_DTYPES, "--widths"],
        "step": ["bench_step.py"],
        "ngram": ["bench_ngram.py"],
        "engram": ["bench_engram.py", text, tokenizer],
        "pq": ["bench_pq.py", "--data", data / "pq"],
        "tokenizer": ["bench_tokenizer.py"],
        "bpe_training": ["bench_bpe_training.py"],
        "files": ["bench_files.py"],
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
    arguments = parser.parse_args()
    if not os.environ.get("HOTOPS_TEST_DATA"):
        parser.error("set HOTOPS_TEST_DATA to the folder of the real data")
    failed = []
    for name in arguments.only:
        script, *options = commands(Path(os.environ["HOTOPS_TEST_DATA"]))[name]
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
