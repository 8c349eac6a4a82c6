"""The claim on a folder of shards, and the notes beside it from which a stopped run resumes."""

import fcntl
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from hotops._atomic import replacing

CLAIM = "UNFINISHED"
MANIFEST = "manifest.json"

_ADVICE = "Empty it or pass another --out, so that two runs' shards can't mix"
_NOTE = re.compile(rf"{CLAIM}\.(settings|moves|rank\d+)\.json")
_SHARD = re.compile(r"(tokens|offsets)-\d+\.npy(\.rank\d+)?")
# What a kill leaves of `replacing`.
_HALF_WRITTEN = re.compile(
    rf"({_NOTE.pattern}|{_SHARD.pattern}|(manifest|tokenizer)\.json)\.[0-9a-f]{{8}}\.partial"
)


class Note:
    """A JSON value that stays in the folder until the run has finished."""

    def __init__(self, folder: Path, name: str) -> None:
        self.path = folder / f"{CLAIM}.{name}.json"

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
def claimed(folder: Path, settings: Mapping[str, object], *, resume: bool) -> Iterator[None]:
    """Claims before it looks, so that two runs can't both find the folder empty.

    With `resume`, it takes up a stopped run that had these `settings`, and outlasts a failure.
    """
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder}: expected a folder for --out, but this is a file")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        claim, is_new = (folder / CLAIM).open("x"), True
    except FileExistsError:
        if not resume:
            raise FileExistsError(
                f"{folder}: another run is writing to this folder, or was stopped. {_ADVICE}; "
                "or pass --resume to continue a stopped run"
            ) from None
        claim, is_new = (folder / CLAIM).open("a"), False
    with claim:
        note = Note(folder, "settings")
        try:
            _lock(folder, claim, required=resume)
            stopped = note.read() if resume else None
            # A run that wrote no shard, say for a wrong option, binds no later one.
            if stopped is not None and _matching(folder, _SHARD):
                _check_same(folder, stopped, settings)
            else:
                _check_empty(folder, stopped=stopped is not None)
                for path in set(_matching(folder, _NOTE)) - {note.path}:
                    path.unlink()
        except (OSError, ValueError):
            if is_new:
                (folder / CLAIM).unlink(missing_ok=True)
            raise
        for path in _matching(folder, _HALF_WRITTEN):
            path.unlink(missing_ok=True)
        try:
            note.write(settings)
            yield
        except BaseException:
            if not resume:
                _release(folder)
            raise
        _release(folder)


def finished_run(
    folder: Path, files: Sequence[Path], facts: Mapping[str, object]
) -> dict[str, Any] | None:
    """The folder's manifest, if it has these `facts` and files, and none has changed since."""
    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
        names = [shard[key] for shard in manifest["shards"] for key in shard if "_file" in key]
        is_same = (
            all(manifest[key] == value for key, value in facts.items())
            and [source["path"] for source in manifest["sources"]] == list(map(str, files))
            and all((folder / name).is_file() for name in names)
            # Unlike the modification time, this also rises when an older file takes the name.
            and max(x.stat().st_ctime_ns for x in files) <= (folder / MANIFEST).stat().st_mtime_ns
        )
    except (OSError, ValueError, KeyError, TypeError):
        return None  # Claiming the folder says what is wrong with it, if anything.
    if not is_same:
        return None
    _release(folder)  # In case the run was killed just after its manifest.
    return manifest


def _lock(folder: Path, claim: IO[str], *, required: bool) -> None:
    """The lock ends with its process, and so tells a live run from a killed one."""
    try:
        fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise FileExistsError(f"{folder}: another run is still writing to this folder") from None
    except OSError as error:
        if required:
            raise OSError(f"{folder}: --resume needs a file system with locks: {error}") from None


def _matching(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    return [path for path in folder.iterdir() if pattern.fullmatch(path.name)]


def _check_empty(folder: Path, *, stopped: bool) -> None:
    """But for what a run leaves before its first shard."""
    leftovers = {path.name for x in (_NOTE, _HALF_WRITTEN) for path in _matching(folder, x)}
    names = {path.name for path in folder.iterdir()} - leftovers - {CLAIM, "lost+found"}
    if names <= ({"tokenizer.json"} if stopped else set()):
        return
    finished = ", and its manifest says that a run has finished there" * (MANIFEST in names)
    raise FileExistsError(f"{folder}: the folder is not empty{finished}. {_ADVICE}")


def _check_same(folder: Path, stopped: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    for name, ours in settings.items():
        theirs = stopped.get(name)
        if isinstance(ours, list) and isinstance(theirs, list):
            pairs = itertools.zip_longest(ours, theirs, fillvalue="no more")
            ours, theirs = next((pair for pair in pairs if pair[0] != pair[1]), (None, None))
        if ours != theirs:
            raise ValueError(
                f"{folder}: cannot resume, as the runs differ in {name}: the stopped one had "
                f"{theirs}, but this one has {ours}. To start again, empty the folder"
            )


def _release(folder: Path) -> None:
    # The settings go first, as the other notes are trusted while they are there.
    for path in (Note(folder, "settings").path, *_matching(folder, _NOTE)):
        path.unlink(missing_ok=True)
    (folder / CLAIM).unlink(missing_ok=True)
