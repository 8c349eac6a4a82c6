"""The file from which an interrupted fit goes on."""

import hashlib
import os
from collections.abc import Callable

from torch import Tensor

from hotops._atomic import FilePath, check_destination
from hotops.pq import _file
from hotops.pq._arguments import checked_int
from hotops.pq._file import Arrays, Fields, Loaded


class Checkpoint:
    """A fit's state, tied to its `settings` and to `evidence`: tensors that stand for its data."""

    def __init__(self, path: FilePath, estimator: str, settings: Fields, *evidence: Tensor) -> None:
        check_destination(path)
        digest = hashlib.sha256()
        for tensor in evidence:
            digest.update(tensor.numpy(force=True).tobytes())
        self._path = path
        self._kind = f"{estimator} checkpoint"
        self._settings = settings
        self._digest = digest.hexdigest()

    def save(self, state: Fields, arrays: Arrays) -> None:
        fields = {"settings": self._settings, "digest": self._digest, "state": state}
        _file.save(self._path, self._kind, fields, arrays)

    def load(self, build: Callable[[Fields, Arrays], Loaded]) -> Loaded | None:
        def build_if_ours(fields: Fields, arrays: Arrays) -> Loaded:
            advice = "delete it or name another file"
            for name, value in self._settings.items():
                if (saved := fields["settings"][name]) != value:
                    raise ValueError(
                        f"the checkpoint has {name} = {saved}, but this fit has {value}: {advice}"
                    )
            if fields["digest"] != self._digest:
                raise ValueError(f"the checkpoint comes from a fit on other data: {advice}")
            return build(fields["state"], arrays)

        if not os.path.exists(self._path):
            return None
        return _file.load(self._path, self._kind, build_if_ours)


def checked_iterations_done(saved: object, limit: int) -> int:
    done = checked_int("the checkpoint's iteration", saved, 1)
    if done > limit:
        raise ValueError(f"the checkpoint is at iteration {done}, past this fit's limit of {limit}")
    return done
