"""The command-line options that all benchmarks share."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

import torch


def argument_parser(description: str | None, peers: Sequence[str] = ()) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs/benchmarks"), help="the folder for the results")
    add("--tiny", action="store_true", help="a quick dry run on the CPU; its times mean nothing")
    if peers:
        add(
            "--peers",
            nargs="*",
            choices=[*peers, "none"],
            help=f"the libraries to time beside hotops (default: all, or {peers[0]} with --tiny)",
        )
    return parser


def chosen_peers(arguments: argparse.Namespace, peers: Sequence[str]) -> list[str]:
    if arguments.peers:
        return [name for name in peers if name in arguments.peers]
    return list(peers[:1] if arguments.tiny else peers)


def chosen_device(arguments: argparse.Namespace) -> str:
    """The CPU with --tiny or --device cpu. Otherwise the GPU, which must exist."""
    if arguments.tiny or getattr(arguments, "device", None) == "cpu":
        return "cpu"
    # Counting doesn't initialize CUDA, so the caller may still fork.
    if not torch.cuda.device_count():
        raise SystemExit(
            "this benchmark needs a GPU, and torch finds none; --tiny runs without one"
        )
    return "cuda"


def data_folder() -> Path:
    if not os.environ.get("HOTOPS_TEST_DATA"):
        raise SystemExit("set HOTOPS_TEST_DATA to the data folder: see docs/benchmarks.md")
    return Path(os.environ["HOTOPS_TEST_DATA"])
