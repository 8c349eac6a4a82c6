"""The formats of a corpus, and which files a run reads in which of them."""

import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from hotops._arguments import checked_choice
from hotops.data._compressed import DECOMPRESSORS
from hotops.data._csv import csv_parts
from hotops.data._folder import MARKER, holds_a_run
from hotops.data._json import json_parts, jsonl_parts
from hotops.data._source import Checksum, Part, ReadOptions, Source
from hotops.data._tables import arrow_parts, parquet_parts
from hotops.data._text import text_parts
from hotops.data._walk import files_under, some_names


@dataclass(frozen=True)
class Format:
    suffixes: tuple[str, ...]
    options: tuple[str, ...]  # the ReadOptions that it uses, besides those that all use
    unit: str  # what a record's number counts. Formats with lines are read from start to end
    parts: Callable[[Source, Checksum], list[Part]]


_FIELDS = "field", "separator"
FORMATS = {
    "text": Format((".txt", ".text", ".md"), ("documents", "encoding"), "line", text_parts),
    "jsonl": Format((".jsonl", ".ndjson"), (*_FIELDS, "encoding"), "line", jsonl_parts),
    "json": Format((".json",), (*_FIELDS, "encoding"), "line", json_parts),
    "csv": Format(
        (".csv", ".tsv"), (*_FIELDS, "encoding", "delimiter", "no_quoting"), "line", csv_parts
    ),
    "parquet": Format((".parquet", ".pq"), _FIELDS, "row", parquet_parts),
    "arrow": Format((".arrow", ".arrows", ".feather"), _FIELDS, "row", arrow_parts),
}

_ARCHIVE = re.compile(r"\.(zip|7z|rar|tgz|tar(\.\w+)?|lz4|lzma|lzo|lz|br|snappy|sz|z)$", re.I)


def warn(message: str) -> None:
    tqdm.write(f"hotops: warning: {message}", sys.stderr)


def find_sources(
    paths: Sequence[Path],
    format: str | None,
    *,
    out: Path | None = None,
    warn: Callable[[str], object] = warn,
    **options: Any,
) -> list[Source]:
    """Finds missing files, unknown formats and options that no file uses, before the long part.

    `options` are the ReadOptions, with None for those that weren't given.
    """
    checked_choice("--format", format, (None, *FORMATS))
    files: list[Path] = []
    for path in paths:
        files += _corpus_files(path, format, out, warn) if path.is_dir() else [path]
    for path in files:
        if not path.exists():
            raise FileNotFoundError(f"{path}: there is no such file")
    formats = [format or _format_of(path) for path in files]
    given = {name: x for name, x in options.items() if x is not None and x is not False}
    for name in given:
        users = [key for key, each in FORMATS.items() if name in each.options]
        if users and files and set(users).isdisjoint(formats):
            raise ValueError(
                f"--{name.replace('_', '-')} applies to the format {' or '.join(users)}, but "
                f"{files[0]} is read as {formats[0]}. Leave the option out, or name the right "
                "--format"
            )
    if (field := given.get("field")) is not None:
        given["field"] = (field,) if isinstance(field, str) else tuple(dict.fromkeys(field))
    reading = ReadOptions(**given)
    if "separator" in given and len(reading.field) == 1:
        raise ValueError("--separator joins several fields. Give --field once for each")
    return [Source(*pair, reading) for pair in zip(files, formats, strict=True)]


def _named_format(path: Path) -> str | None:
    name = (path.stem if path.suffix.lower() in DECOMPRESSORS else path.name).lower()
    return next((key for key, format in FORMATS.items() if name.endswith(format.suffixes)), None)


def _format_of(path: Path) -> str:
    """Goes by the suffix, with no default: JSON read as plain text would give wrong shards."""
    if format := _named_format(path):
        return format
    if archive := _ARCHIVE.search(path.name):
        raise ValueError(
            f"{path}: cannot unpack {archive[0]}, only {', '.join(DECOMPRESSORS)}. Unpack it first"
        )
    raise ValueError(
        f"{path}: cannot tell the format from the name. If it is {', '.join(FORMATS)}, pass that "
        "as --format; otherwise convert it"
    )


def _corpus_files(
    folder: Path, format: str | None, out: Path | None, warn: Callable[[str], object]
) -> list[Path]:
    if holds_a_run(folder):
        advice = ". To finish them, run tokenize again with --resume" * (folder / MARKER).exists()
        raise ValueError(f"{folder}: expected a corpus, but this folder holds token shards{advice}")
    # An archive may hold data, so it is refused later and not left out.
    files, others = files_under(
        folder, lambda path: format or _named_format(path) or _ARCHIVE.search(path.name), out
    )
    names = some_names(folder, others)
    if not files:
        found = f", only {names}. Name the files, or pass --format" if others else ""
        raise ValueError(f"{folder}: the folder has no file of a known format{found}")
    if others:
        warn(f"{folder}: left out as metadata or of no known format: {names}")
    examples = {_named_format(path): path.relative_to(folder) for path in reversed(files)}
    if len(examples) > 1 and not format:  # One of them may be a note, and not data.
        names = ", ".join(repr(str(path)) for path in sorted(examples.values()))
        warn(f"{folder}: reading files of several formats, such as {names}")
    return files
