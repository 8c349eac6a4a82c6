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
# The files of each --export.
EXPORTS = {"megatron": ("megatron.bin", "megatron.idx"), "nanogpt": ("train.bin",)}

_NOTE = re.compile(rf"{MARKER}\.(settings|owners|moves|merge|rank\d+)\.json")
_SHARD = re.compile(r"(?:tokens|offsets)-(\d+)\.npy(?:\.rank(\d+))?")
_EXPORT = re.compile("|".join(re.escape(name) for names in EXPORTS.values() for name in names))
# The temporary files of `replacing`, which a kill leaves behind.
_PARTIAL = re.compile(
    rf"({_NOTE.pattern}|{_SHARD.pattern}|{_EXPORT.pattern}|(manifest|tokenizer)\.json)"
    r"\.[0-9a-f]{8}\.partial"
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
            own = {TOKENIZER, *(path.name for path in _matching(folder, _EXPORT))}
            _check_empty(folder, ignored=own if stopped is not None else set())
            _clear(folder)
        elif resume:
            _check_same(folder, stopped, settings)
        else:
            raise FileExistsError(
                f"{folder}: another run was stopped in this folder. {ADVICE}; "
                "or pass --resume to continue that run"
            )
        _delete(folder, _PARTIAL)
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


@contextmanager
def finished_run(folder: Path, *, will_write: bool) -> Iterator[None]:
    """Removes what a kill left beside the manifest. Locks the folder only if it will change."""
    if not (will_write or (folder / MARKER).exists() or (folder / LOCK_NAME).exists()):
        yield
        return
    with exclusive(folder):
        _delete(folder, _PARTIAL)
        _remove_notes(folder)
        yield


def holds_a_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in (MARKER, "tokens-000000.npy"))


def delete_shards(folder: Path, rank: int, first: int) -> None:
    """Deletes a rank's shards from number `first` on."""
    for path in sorted(folder.iterdir()):
        match = _SHARD.fullmatch(path.name)
        if match and int(match[2] or 0) == rank and int(match[1]) >= first:
            path.unlink()


def delete_exports(folder: Path) -> None:
    _delete(folder, _EXPORT)


def has_shards(folder: Path) -> bool:
    return bool(_matching(folder, _SHARD))


def _matching(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    return [path for path in folder.iterdir() if pattern.fullmatch(path.name)]


def _delete(folder: Path, pattern: re.Pattern[str]) -> None:
    for path in _matching(folder, pattern):
        path.unlink()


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
    delete_exports(folder)
    _remove_notes(folder)


def _remove_notes(folder: Path) -> None:
    """Also removes the later ranks' own shards, which the final ones have replaced."""
    _delete(folder, re.compile(r"(tokens|offsets)-\d+\.npy\.rank\d+"))
    _delete(folder, _NOTE)
    (folder / MARKER).unlink(missing_ok=True)
