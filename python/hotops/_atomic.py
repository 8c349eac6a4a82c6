"""Replaces a file in one step: a reader sees all of the old one, or all of the new."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

FilePath: TypeAlias = str | os.PathLike[str]

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """Gives a new file that takes the place of `path` once the block has filled it."""
    target = check_destination(path)
    partial = Path(f"{target}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        # A failed write names no file.
        if error.errno in _NO_ROOM and error.filename is None:
            error.filename = os.fspath(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def check_destination(path: FilePath) -> Path:
    """The file that `path` names, past any links, if it can be replaced."""
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path}: expected a file's name, but this is a folder")
    if target.exists() and not target.is_file():
        raise OSError(f"{path}: expected a regular file, but this is a device, pipe or socket")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{path}: the folder {target.parent} does not exist")
    return target
