"""Makes all ranks of a process group raise when one does, so that none is left waiting."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeAlias, TypeVar

import torch.distributed as dist

Group: TypeAlias = "dist.ProcessGroup | None"
_Value = TypeVar("_Value")


class OtherRankError(RuntimeError):
    """This rank stops because another has failed."""


def gathered(value: _Value, group: Group) -> list[_Value]:
    """Each rank's small, picklable value. Without a group, this process is the only rank."""
    if group is None:
        return [value]
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values


def check_agreement(group: Group, **settings: object) -> None:
    """Raises on every rank unless all have equal settings."""
    first, *others = gathered(settings, group)
    for rank, theirs in enumerate(others, 1):
        for name in {**first, **theirs}:
            if first.get(name) != theirs.get(name):
                raise ValueError(
                    f"the ranks disagree on {name}: rank 0 has {first.get(name)!r}, "
                    f"but rank {rank} has {theirs.get(name)!r}"
                )


def carries(group: "dist.ProcessGroup", device_type: str) -> bool:
    """Whether the group has a backend for tensors on such a device."""
    return f"{device_type}:" in dist.get_backend_config(group)


def failing_together(group: Group) -> contextlib.AbstractContextManager[None]:
    """If the body raises on any rank, all raise. A body with collective calls needs a Lockstep."""
    return Lockstep(group).failing_together()


class Lockstep:
    """Runs a block with collective calls so that either all ranks finish it or all raise.

    Every collective call starts with `exchange`. A rank that fails therefore knows what the others
    call next, and joins that call to send its error. Without a group, there is only this rank.
    """

    def __init__(self, group: Group) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "expected process_group to be a torch.distributed.ProcessGroup that this rank "
                f"belongs to, but got {group!r}"
            )
        self.group = group
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()
        self._all_know_of_failure = False
        self._disconnected = False

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        try:
            yield
            self.wait()
        except Exception as error:
            if not self._disconnected:
                if not self._all_know_of_failure:
                    gathered((f"{type(error).__name__}: {error}", None), self.group)
                # torchrun stops all ranks once one exits, so let each finish tidying up first.
                gathered(None, self.group)
            raise

    def exchange(self, value: _Value) -> list[_Value]:
        """Each rank's small, picklable value."""
        with self._watching_connection():
            reports: list[tuple[str | None, _Value]] = gathered((None, value), self.group)
        for rank, (failure, _) in enumerate(reports):
            if failure is not None:
                self._all_know_of_failure = True
                raise OtherRankError(f"rank {rank} failed with {failure}")
        return [theirs for _, theirs in reports]

    def wait(self) -> None:
        self.exchange(None)

    @contextlib.contextmanager
    def collective(self) -> Iterator[None]:
        """For a body that holds nothing but torch.distributed's calls."""
        self.wait()
        with self._watching_connection():
            yield

    def agree(self, **settings: object) -> None:
        self.wait()
        check_agreement(self.group, **settings)

    def from_leader(self, value: _Value) -> _Value:
        values: list[Any] = [value]
        if self.group is not None:
            with self.collective():
                dist.broadcast_object_list(values, group=self.group, group_src=0)
        leaders: _Value = values[0]
        return leaders

    @contextlib.contextmanager
    def _watching_connection(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._disconnected = True
            raise
