"""The command line: python -m hotops."""

import argparse

from hotops import build_info
from hotops.pq._command import add_cluster_arguments, run_cluster
from hotops.tokenizer._command import add_tokenize_arguments, run_tokenize


def _print_info(_: argparse.Namespace) -> None:
    for name, value in build_info().items():
        text = " ".join(value) if isinstance(value, list) else value
        print(f"{name.replace('_', ' '):<20}{text or 'none'}")


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hotops")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="print the build's facts").set_defaults(run=_print_info)
    cluster = commands.add_parser("cluster", help="cluster the vectors of .npy or .fvecs files")
    add_cluster_arguments(cluster)
    cluster.set_defaults(run=run_cluster)
    tokenize = commands.add_parser(
        "tokenize", help="turn text, JSON Lines or Parquet files into .npy token shards"
    )
    add_tokenize_arguments(tokenize)
    tokenize.set_defaults(run=run_tokenize)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    _main()
