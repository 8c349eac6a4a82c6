"""Safe output: files that are replaced atomically, and locks that keep a second job out."""

import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

FilePath: TypeAlias = str | os.PathLike[str]

# An output folder's lock file, which is inside it. An output file's lock is beside the file.
LOCK_NAME = ".hotops-lock"

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """Yields a temporary file that replaces `path` atomically if the block succeeds."""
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
        # The error from a failed write has no file name, so add it.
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


@contextmanager
def exclusive(path: FilePath) -> Iterator[None]:
    """Locks an output for the block, or raises FileExistsError if another job has locked it.

    `path` is a folder that exists, or a file that need not. The kernel frees the lock however the
    process ends. Only a kill leaves the empty lock file behind, and the next job reuses it.
    """
    if Path(path).is_dir():
        lock = Path(path).resolve() / LOCK_NAME
    else:
        target = check_destination(path)
        lock = target.with_name(f".{target.name}{LOCK_NAME}")
    while True:
        with _locked(lock, path) as descriptor:
            # The last holder may have removed the file between our opening and locking it.
            if not _is_at(descriptor, lock):
                continue
            try:
                yield
            finally:
                lock.unlink(missing_ok=True)
            return


@contextmanager
def _locked(lock: Path, output: FilePath) -> Iterator[int]:
    try:
        file, is_new = lock.open("xb"), True
    except FileExistsError:
        file, is_new = lock.open("ab"), False
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"{output}: another job is still writing to this") from None
        except OSError as error:
            # Some cluster file systems have no locks. There, creating the file is the lock.
            if not is_new:
                raise FileExistsError(
                    f"{output}: another job is writing to this, or was killed; this file system "
                    f"has no locks to tell ({error.strerror}). If no job is running, remove {lock}"
                ) from None
        yield file.fileno()


def _is_at(descriptor: int, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False
