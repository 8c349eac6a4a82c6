"""The file from which an interrupted fit goes on."""

import hashlib
import os
from collections.abc import Callable

from torch import Tensor

from hotops._arguments import checked_int
from hotops._atomic import FilePath, check_destination
from hotops._lockstep import Lockstep
from hotops.pq._io import model_file
from hotops.pq._io.model_file import Arrays, Fields, Loaded


class Checkpoint:
    """A fit's state, tied to its `settings` and to `evidence`: tensors that stand for its data.

    Only rank 0 touches the file, and nothing in it depends on how the rows are sharded.
    """

    def __init__(
        self, ranks: Lockstep, path: FilePath, estimator: str, settings: Fields, *evidence: Tensor
    ) -> None:
        if ranks.leads:
            check_destination(path)
        self._ranks = ranks
        digest = hashlib.sha256()
        for tensor in evidence:
            digest.update(tensor.numpy(force=True).tobytes())
        self._path = path
        self._kind = f"{estimator} checkpoint"
        self._settings = settings
        self._digest = digest.hexdigest()

    def save(self, state: Fields, arrays: Arrays) -> None:
        fields = {"settings": self._settings, "digest": self._digest, "state": state}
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
            if fields["digest"] != self._digest:
                raise ValueError(f"the checkpoint comes from a fit on other data: {advice}")
            build(fields["state"], arrays)  # here, a complaint gets the file's name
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
