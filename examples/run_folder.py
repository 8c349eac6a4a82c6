"""A run's checkpoint and loss log on disk."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from pickle import UnpicklingError
from typing import BinaryIO

import torch

from trainer import Trainer


class RunFolder:
    """`identity` is all that must be the same for a run to continue from a checkpoint."""

    def __init__(self, path: Path, identity: dict[str, object]) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self.checkpoint = path / "checkpoint.pt"
        self.log = path / "losses.json"
        self._identity = identity

    def save(self, trainer: Trainer) -> None:
        log = json.dumps({"run": self._identity, "losses": trainer.losses}, indent=1)
        state = {"run": self._identity, **trainer.state_dict()}
        write_atomically(self.log, lambda file: file.write(log.encode()))
        write_atomically(self.checkpoint, lambda file: torch.save(state, file))

    def restore(self, trainer: Trainer) -> None:
        """Loads the checkpoint, if there is one."""
        if not self.checkpoint.exists():
            return
        advice = f"To start afresh, pass another --out or delete {self.checkpoint}"
        try:
            state = torch.load(self.checkpoint, map_location="cpu")
            saved = {"model": "gpt2"} | state["run"]  # A run that names no model is a GPT-2.
        except (RuntimeError, OSError, EOFError, UnpicklingError, LookupError) as error:
            raise ValueError(f"cannot read the checkpoint: {error!r}. {advice}") from error
        differences = [
            f"{name} was {saved.get(name)} and is now {value}"
            for name, value in self._identity.items()
            if saved.get(name) != value
        ]
        if differences:
            raise ValueError(f"cannot resume: {'; '.join(differences)}. {advice}")
        trainer.load_state_dict(state)


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """A crash leaves either the old file or the new one."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
