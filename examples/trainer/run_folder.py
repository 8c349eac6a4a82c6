"""A run's checkpoint and loss log on disk."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import torch

from trainer.step import Trainer


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Creates a run's folder, and keeps other jobs out until the block or the process ends."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise OSError(f"another job is writing to {path}. Pass another --out") from None
    with lock:
        yield


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Writes to a temporary file and renames it, so a kill or a full disk leaves the old file."""
    partial = Path(f"{path.resolve()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path.resolve())
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


class RunFolder:
    """Reads the checkpoint in `path`, if there is one, and writes the next."""

    def __init__(self, path: Path) -> None:
        self.checkpoint = path / "checkpoint.pt"
        self.log = path / "losses.json"
        self.saved_run: dict[str, Any] = {}
        self._saved_state: dict[str, Any] = {}
        self.identity: dict[str, object] = {}
        self._advice = f"To start afresh, pass another --out or delete {self.checkpoint}"
        if self.checkpoint.exists():
            with self._reading():
                self._saved_state = torch.load(self.checkpoint, map_location="cpu")
                self.saved_run = dict(self._saved_state["run"])

    def start(self, trainer: Trainer, identity: dict[str, object]) -> None:
        """Resumes the saved run, if any. `identity` is all that must be the same for that."""
        self.identity = identity
        if not self.saved_run:
            return
        differences = [
            f"{name} was {self.saved_run.get(name)} and is now {value}"
            for name, value in identity.items()
            if self.saved_run.get(name) != value
        ]
        if differences:
            raise ValueError(f"cannot resume: {'; '.join(differences)}. {self._advice}")
        with self._reading():
            trainer.load_state_dict(self._saved_state)
        self._saved_state = {}

    def save(self, trainer: Trainer) -> None:
        state = {"run": self.identity, **trainer.state_dict()}
        log: dict[str, object] = {"run": self.identity, "losses": trainer.losses}
        if trainer.held_out_losses:
            log["held_out_losses"] = trainer.held_out_losses
        with replacing(self.log) as file:
            file.write(json.dumps(log, indent=1).encode())
        with replacing(self.checkpoint) as file:
            try:
                torch.save(state, file)
            except RuntimeError as error:
                # On a full disk torch fails again as it closes its archive. Raise the first error.
                raise error.__context__ or error from None

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, torch.OutOfMemoryError):
            raise  # The checkpoint is fine, so don't advise deleting it.
        except Exception as error:  # What torch raises depends on where the damage is.
            raise ValueError(f"cannot read the checkpoint: {error!r}. {self._advice}") from error
