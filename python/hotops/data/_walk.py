"""Finds the data files in a folder, in an order that is the same on every machine."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from hotops.data._folder import holds_a_run

# What describes a data set, as the Hub, `datasets`, Spark and hotops name it.
_METADATA = re.compile(
    r"(readme([-_][a-z]{2})?|licen[sc]e|copying|notice|changelog|(md5|sha\d+|check)sums?)(\.md|\.txt)?"
    r"|(dataset_(info|infos|dict)|state|manifest|metadata|croissant|tokenizer)\.json"
    r"|cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow|_success|_(common_)?metadata",
    re.I,
)
# Spark's, for the files of unfinished tasks and for a stream's log.
_WORK_FOLDERS = {"_temporary", "_spark_metadata"}


def files_under(
    folder: Path, is_data: Callable[[Path], object], out: Path | None = None
) -> tuple[list[Path], list[Path]]:
    """The data files, and the other files. Neither list has anything from the folder `out`."""
    files: list[Path] = []
    others: list[Path] = []
    for path in _walk(folder, {folder.resolve()} | ({out.resolve()} if out else set())):
        folders = path.relative_to(folder).parts[:-1]
        if "_delta_log" in folders:
            raise ValueError(
                f"{folder}: this holds a Delta table, whose files may include deleted rows. "
                "Export the table, or name its current files"
            )
        is_metadata = _METADATA.fullmatch(path.name) or not _WORK_FOLDERS.isdisjoint(folders)
        (files if not is_metadata and is_data(path) else others).append(path)
    return files, others


def some_names(folder: Path, paths: Sequence[Path]) -> str:
    """For a message."""
    names = ", ".join(repr(str(path.relative_to(folder))) for path in paths[:10])
    return names + f" and {len(paths) - 10:,} more" * (len(paths) > 10)


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """By name, and through links. Leaves out hidden files, and the folders that a run wrote."""
    for name in sorted(os.listdir(folder), key=os.fsencode):
        path = folder / name
        if name.startswith(".") or name in ("__MACOSX", "__pycache__", "lost+found"):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen and not holds_a_run(path):
            seen.add(path.resolve())
            yield from _walk(path, seen)
