"""The arguments that name a command's input vectors."""

import argparse
from pathlib import Path

from hotops.pq._io.vector_files import SUFFIXES


def add_vector_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds `files` and `columns`, which are the arguments of `VectorFiles`."""
    parser.add_argument(
        "files",
        nargs="+",
        type=Path,
        help=f"files or folders, read in order as one table: {', '.join(SUFFIXES)}",
    )
    parser.add_argument(
        "--column",
        action="append",
        default=[],
        dest="columns",
        metavar="NAME",
        help="the Parquet or Arrow column with the vectors, such as embedding or doc.embedding; "
        "repeat the option to join several, also of plain numbers (the only column of vectors)",
    )
