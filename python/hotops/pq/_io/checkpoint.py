"""The file from which an interrupted fit resumes."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from hotops._arguments import checked_int
from hotops._atomic import FilePath, check_destination, exclusive
from hotops._lockstep import Lockstep
from hotops.pq._io import model_file
from hotops.pq._io.model_file import Arrays, Fields, Loaded


@dataclass(frozen=True)
class LockedPath:
    """A checkpoint's path whose lock is already held."""

    path: str

    def __fspath__(self) -> str:
        return self.path


@contextlib.contextmanager
def locking(ranks: Lockstep, path: FilePath | None) -> Iterator[LockedPath | None]:
    """Keeps other jobs away from a checkpoint. Rank 0 holds the lock for all ranks of its job."""
    if path is None or isinstance(path, LockedPath):
        yield path
        return
    with contextlib.ExitStack() as stack:
        if ranks.leads:
            check_destination(path)
            stack.enter_context(exclusive(path))
        yield LockedPath(os.fspath(path))


class Checkpoint:
    """A fit's state, which only a fit with the same settings and data may resume.

    Only rank 0 touches the file, and nothing in it depends on how the rows are sharded.

    Args:
        inputs: Tensors that are derived from the fit's inputs. The file stores their hash.
        checksum: Of all rows, if `inputs` doesn't cover them. The first release stored none.
    """

    def __init__(
        self,
        ranks: Lockstep,
        path: LockedPath,
        estimator: str,
        settings: Fields,
        inputs: list[Tensor],
        checksum: int | None = None,
    ) -> None:
        self._ranks = ranks
        digest = hashlib.sha256()
        for tensor in inputs:
            digest.update(tensor.numpy(force=True).tobytes())
        self._path = path.path
        self._kind = f"{estimator} checkpoint"
        self._settings = settings
        self._hashes: Fields = {"digest": digest.hexdigest()}
        if checksum is not None:
            self._hashes["checksum"] = checksum

    def save(self, state: Fields, arrays: Arrays) -> None:
        fields = {"settings": self._settings, **self._hashes, "state": state}
        if self._ranks.leads:
            model_file.save(self._path, self._kind, fields, arrays)

    def load(self, build: Callable[[Fields, Arrays], Loaded]) -> Loaded | None:
        def checked(fields: Fields, arrays: Arrays) -> tuple[Fields, Arrays]:
            advice = "delete it or name another file"
            for name, value in self._settings.items():
                if (saved := fields["settings"][name]) != value:
                    raise ValueError(
                        f"the checkpoint has {name} = {saved}, but this fit has {value}: {advice}"
                    )
            checksum = self._hashes.get("checksum")
            if (
                fields["digest"] != self._hashes["digest"]
                or fields.get("checksum", checksum) != checksum
            ):
                raise ValueError(
                    f"the checkpoint comes from a fit on other data or other codewords: {advice}"
                )
            build(fields["state"], arrays)  # raises here, where the error gets the file's name
            return fields["state"], arrays

        saved = None
        if self._ranks.leads and os.path.exists(self._path):
            saved = model_file.load(self._path, self._kind, checked)
        saved = self._ranks.from_leader(saved)
        return None if saved is None else build(*saved)


def checked_iterations_done(saved: object, limit: int) -> int:
    done = checked_int("the checkpoint's iteration", saved, 1)
    if done > limit:
        raise ValueError(f"the checkpoint is at iteration {done}, past this fit's limit of {limit}")
    return done
