"""The command line: python -m hotops."""

import argparse

from hotops._cli import cluster, dedup, info, tokenize, train_tokenizer


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hotops")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="print the build's facts").set_defaults(run=info.run)
    command = commands.add_parser("cluster", help="cluster the vectors in files or folders")
    cluster.add_arguments(command)
    command.set_defaults(run=cluster.run)
    command = commands.add_parser("dedup", help="find the near-duplicates among vectors")
    dedup.add_arguments(command)
    command.set_defaults(run=dedup.run)
    command = commands.add_parser("tokenize", help="turn a corpus into token shards")
    tokenize.add_arguments(command)
    command.set_defaults(run=tokenize.run)
    command = commands.add_parser("train-tokenizer", help="learn a byte-level BPE from a corpus")
    train_tokenizer.add_arguments(command)
    command.set_defaults(run=train_tokenizer.run)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    _main()
