"""The output folder while a run is unfinished: its lock, and the notes from which it resumes."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hotops._atomic import LOCK_NAME, exclusive, replacing

MARKER = "UNFINISHED"
MANIFEST = "manifest.json"
TOKENIZER = "tokenizer.json"
ADVICE = "Empty it or pass another --out, so that two runs' shards can't mix"

_NOTE = re.compile(rf"{MARKER}\.(settings|owners|moves|rank\d+)\.json")
_SHARD = re.compile(r"(tokens|offsets)-\d+\.npy(\.rank\d+)?")
# The temporary files of `replacing`, which a kill leaves behind.
_PARTIAL = re.compile(
    rf"({_NOTE.pattern}|{_SHARD.pattern}|(manifest|tokenizer)\.json)\.[0-9a-f]{{8}}\.partial"
)


class Note:
    """A JSON value that stays in the folder until the run has finished."""

    def __init__(self, folder: Path, name: str) -> None:
        self.path = folder / f"{MARKER}.{name}.json"

    def read(self) -> Any:
        """None if there is no such note."""
        try:
            return json.loads(self.path.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise ValueError(f"{self.path}: cannot resume, as this is damaged: {error}") from None

    def write(self, value: object) -> None:
        with replacing(self.path) as partial:
            partial.write_bytes(json.dumps(value).encode())


@contextmanager
def unfinished_run(
    folder: Path, settings: Mapping[str, object], *, resume: bool, is_only_writer: bool
) -> Iterator[None]:
    """Locks the folder and marks it as unfinished until the block succeeds.

    The folder must be empty or, with `resume`, hold a stopped run that had these `settings`.
    """
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder}: expected a folder for --out, but this is a file")
    folder.mkdir(parents=True, exist_ok=True)
    with exclusive(folder):
        note = Note(folder, "settings")
        stopped = note.read()
        # If the stopped run wrote no shard, start afresh, so that a wrong option can be corrected.
        if stopped is None or not has_shards(folder) or (folder / MANIFEST).exists():
            _check_empty(folder, ignored={TOKENIZER} if stopped is not None else set())
            _clear(folder)
        elif resume:
            _check_same(folder, stopped, settings)
        else:
            raise FileExistsError(
                f"{folder}: another run was stopped in this folder. {ADVICE}; "
                "or pass --resume to continue that run"
            )
        for path in _matching(folder, _PARTIAL):
            path.unlink()
        try:
            (folder / MARKER).touch()
            note.write(settings)
            yield
        except BaseException:
            # Another rank may be about to finish a shard, which is no use without the notes.
            if is_only_writer and not has_shards(folder) and not (folder / MANIFEST).exists():
                _clear(folder)
            raise
        _remove_notes(folder)


def tidy_finished_run(folder: Path) -> None:
    """Removes what is left of a run that was killed just after it wrote its manifest."""
    if (folder / MARKER).exists() or (folder / LOCK_NAME).exists():
        with exclusive(folder):
            _remove_notes(folder)


def has_shards(folder: Path) -> bool:
    return bool(_matching(folder, _SHARD))


def _matching(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    return [path for path in folder.iterdir() if pattern.fullmatch(path.name)]


def _check_empty(folder: Path, ignored: set[str]) -> None:
    ignored = ignored | {MARKER, LOCK_NAME, "lost+found"}
    ignored |= {path.name for pattern in (_NOTE, _PARTIAL) for path in _matching(folder, pattern)}
    if names := {path.name for path in folder.iterdir()} - ignored:
        finished = ", and its manifest says that a run has finished there" * (MANIFEST in names)
        raise FileExistsError(f"{folder}: the folder is not empty{finished}. {ADVICE}")


def _check_same(
    folder: Path, stopped: Mapping[str, object], settings: Mapping[str, object]
) -> None:
    for name, value in settings.items():
        if stopped.get(name) != value:
            raise ValueError(
                f"{folder}: cannot resume, as the runs differ in {name}: the stopped one had "
                f"{stopped.get(name)}, but this one has {value}. To start again, empty the folder"
            )


def _clear(folder: Path) -> None:
    """Removes all that a run writes before its first shard."""
    (folder / TOKENIZER).unlink(missing_ok=True)
    _remove_notes(folder)


def _remove_notes(folder: Path) -> None:
    for path in _matching(folder, _NOTE):
        path.unlink()
    (folder / MARKER).unlink(missing_ok=True)
