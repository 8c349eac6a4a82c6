"""Stores a command's output files so that those on disk always come from one run."""

import os
import shutil
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hotops._atomic import check_destination, exclusive, replacing


def check_apart(outputs: Sequence[Path], inputs: Sequence[Path] = ()) -> None:
    """Refuses an output that can't be written, or that would replace another or an input."""
    used = {path.resolve() for path in inputs}
    for path in outputs:
        if (target := check_destination(path)) in used:
            raise ValueError(f"{path}: each output needs a file of its own, apart from the inputs")
        used.add(target)


@contextmanager
def locked(outputs: Sequence[Path]) -> Iterator[None]:
    """Keeps other jobs away from the outputs."""
    check_apart(outputs)
    with ExitStack() as locks:
        for path in outputs:
            locks.enter_context(exclusive(path))
        yield


class NewFiles:
    """The outputs while they have temporary names."""

    def __init__(self, renames: ExitStack) -> None:
        self._renames = renames
        self._files: list[tuple[Path, Path]] = []
        self._arrays: list[np.memmap[Any, Any]] = []

    def array(self, path: Path, dtype: DTypeLike, *shape: int) -> NDArray[Any]:
        """A .npy file to fill."""
        partial = self._partial(path)
        array: np.memmap[Any, Any] = np.lib.format.open_memmap(partial, "w+", dtype, shape)
        # A write to a mapped page for which the disk has no room would end in SIGBUS.
        with partial.open("rb+") as file:
            os.posix_fallocate(file.fileno(), 0, partial.stat().st_size)
        self._arrays.append(array)
        return array

    def write(self, path: Path, content: bytes) -> None:
        self._partial(path).write_bytes(content)

    def _partial(self, path: Path) -> Path:
        partial = self._renames.enter_context(replacing(path))
        self._files.append((check_destination(path), partial))
        return partial

    def _sync(self) -> None:
        for array in self._arrays:
            array.flush()
        for _, partial in self._files:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())

    def _remove_old(self) -> None:
        for old, partial in self._files[:-1]:
            if old.exists():
                shutil.copymode(old, partial)
                old.unlink()


@contextmanager
def stored_together() -> Iterator[NewFiles]:
    """The files that the block makes replace the old ones if it succeeds.

    Several files can't be replaced in one step. So all are written in full first. The one that was
    made last is renamed first, after the others' old versions have been removed. A kill may leave
    some of the others missing, but never a mix of two runs.
    """
    with ExitStack() as signals, ExitStack() as renames:
        new = NewFiles(renames)
        yield new
        new._sync()
        # Only renames are left, so a request to stop lets them finish.
        for number in (signal.SIGINT, signal.SIGTERM):
            signals.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        new._remove_old()
