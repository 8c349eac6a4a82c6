"""What all commands share: options that can't override each other, and the way to exit."""

import argparse
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hotops.data._formats import FORMATS


class _StoreOnce(argparse.Action):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # The values so far belong to one parse, which is known by its namespace.
        self._namespace: argparse.Namespace | None = None

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        earlier = getattr(namespace, self.dest)
        if self._namespace is namespace and earlier != values:
            raise argparse.ArgumentError(self, f"expected one value, got {earlier} and {values}")
        self._namespace = namespace
        setattr(namespace, self.dest, values)


def refuse_repeats(parser: argparse.ArgumentParser) -> None:
    """Makes it an error to give an option two different values, where argparse keeps the last.

    Call it before the parser's `add_argument`.
    """
    for name in (None, "store"):
        parser.register("action", name, _StoreOnce)


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the options that say how to read a corpus. `reading_options` collects their values."""
    add = parser.add_argument
    add("--format", choices=FORMATS, help="of all the files (by each one's name)")
    add(
        "--field",
        action="append",
        help="the field or column with the text, such as body or doc.body; repeat the option to "
        "join several (text)",
    )
    add("--separator", type=_unescaped, help=r"what to put between several fields (\n\n)")
    add(
        "--documents",
        choices=["file", "paragraph", "line"],
        help="what one document is in a text file; blank lines separate paragraphs (file)",
    )
    add("--encoding", help="of text, JSON and CSV files (utf-8)")
    add("--delimiter", type=_unescaped, help="of CSV files (the header's , ; | or tab)")
    add("--no-quoting", action="store_true", help="read the quotes in CSV files as plain text")
    add(
        "--skip-bad-records",
        action="store_true",
        help="leave out, count and list the records that can't be read, instead of stopping",
    )
    add(
        "--max-document-bytes",
        type=int,
        default=256 << 20,
        metavar="BYTES",
        help="refuse a longer document, since each is held in memory whole (256 MiB)",
    )


def reading_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments for `read_documents`."""
    names = ["format", "field", "separator", "documents", "encoding", "delimiter", "no_quoting"]
    names += ["max_document_bytes", "skip_bad_records"]
    return {name: getattr(arguments, name) for name in names}


def _unescaped(text: str) -> str:
    """Shells make it awkward to type a line end or a tab."""
    return re.sub(r"\\([nt\\])", lambda x: {"n": "\n", "t": "\t"}.get(x[1], x[1]), text)


@contextmanager
def exiting_cleanly(command: str) -> Iterator[None]:
    """Turns a failure into a one-line message, and Ctrl-C or SIGTERM into an exit status."""
    # Schedulers and torchrun stop a job with SIGTERM. An exit unwinds, and so cleans up.
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"hotops {command}: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, handler)
