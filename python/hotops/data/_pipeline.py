"""Runs the tasks of several streams on threads, and yields their results in order.

A stream, such as a gzip file, makes its tasks one after another. A free thread takes the next task
from the earliest stream that no other thread is reading, and then runs it. So the streams after
the first are read when the first can't keep all threads busy. Their results wait in memory up to
a budget, and then on disk.
"""

import pickle
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple


class Task(NamedTuple):
    size: int  # about the memory that it and its result take
    run: Callable[[], Any]


class Stream(NamedTuple):
    tasks: Generator[Task, None, None]
    task_size: int  # a guess, which counts while a task is being made
    is_slow: bool  # whether it is worth reading ahead onto the disk
    is_pipe: bool  # it may wait for ever, or until the streams before it have been read
    is_small: bool  # the caller's thread runs it, as others would only compete for the GIL


def results_in_order(
    streams: Iterator[Stream], threads: int, task_size: int, spill_folder: Path | None
) -> Generator[Any, None, None]:
    """An exception comes in its task's turn. Without a `spill_folder`, nothing waits on disk."""
    pipeline = _Pipeline(threads, 2 * threads * task_size, spill_folder)
    close = weakref.finalize(pipeline, pipeline.close)  # At exit, unless it was called before.
    try:
        yield from pipeline.results(streams)
    finally:
        close()


@dataclass
class _Slot:
    size: int
    is_ready: bool = False
    # Returns the result, or raises the task's exception. None marks the end of a stream.
    fetch: Callable[[], Any] | None = None


class _Spill:
    """Results on disk. The file has no name, so a kill leaves nothing behind."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def store(self, result: Any, folder: Path) -> Callable[[], Any]:
        with self._lock:
            file = self._file = self._file or tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            start = file.seek(0, 2)
            pickle.dump(result, file, pickle.HIGHEST_PROTOCOL)
            file.flush()

        def fetch() -> Any:
            with self._lock:
                file.seek(start)
                return pickle.load(file)

        return fetch

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # On a full disk, closing fails again as `store` did.
                self._file.close()


@dataclass
class _Lane:
    """A stream that has been started."""

    stream: Stream
    slots: deque[_Slot] = field(default_factory=deque)
    spill: _Spill = field(default_factory=_Spill)
    held: int = 0  # the size of its slots that are in memory
    is_being_read: bool = False
    has_ended: bool = False  # as far as the workers go


class _Pipeline:
    def __init__(self, threads: int, budget: int, spill_folder: Path | None) -> None:
        self._threads = threads
        self._budget = budget
        self._spill_folder = spill_folder
        self._lanes: deque[_Lane] = deque()
        self._held = 0
        self._workers: list[threading.Thread] = []
        self._on_pipes: set[threading.Thread] = set()  # These may never come back.
        self._idle = 0
        self._is_closed = False
        self._lock = threading.Lock()
        self._has_work = threading.Condition(self._lock)
        self._has_result = threading.Condition(self._lock)

    def results(self, streams: Iterator[Stream]) -> Iterator[Any]:
        while True:
            while len(self._lanes) < 2 * self._threads and (stream := next(streams, None)):
                with self._lock:
                    self._lanes.append(_Lane(stream, has_ended=stream.is_small))
                    self._offer_work()
            if not self._lanes:
                return
            lane = self._lanes[0]
            if lane.stream.is_small:
                yield from (task.run() for task in lane.stream.tasks)
                lane.slots.append(_Slot(0, is_ready=True))
            with self._lock:
                while not (lane.slots and lane.slots[0].is_ready):
                    self._has_result.wait()
                slot = lane.slots.popleft()
                self._resize(lane, slot, 0)
                if slot.fetch is None:
                    self._lanes.popleft()
                self._offer_work()
            if slot.fetch is None:
                lane.spill.close()
            else:
                yield slot.fetch()

    def close(self) -> None:
        """Waits for the workers: one that is inside torch when Python exits aborts the process."""
        if threading.current_thread() in self._workers:  # The garbage collector runs anywhere.
            threading.Thread(target=self.close).start()
            return
        with self._lock:
            self._is_closed = True
            self._has_work.notify_all()
            workers = set(self._workers) - self._on_pipes
        for worker in workers:
            worker.join()
        for lane in self._lanes:
            if not lane.is_being_read:
                lane.stream.tasks.close()
            lane.spill.close()

    def _offer_work(self) -> None:
        if self._is_closed or self._next_lane() is None:
            return
        if self._idle:
            self._has_work.notify()
        elif len(self._workers) < self._threads:
            worker = threading.Thread(target=self._work, name="hotops-reader", daemon=True)
            worker.start()
            self._workers.append(worker)

    def _next_lane(self) -> _Lane | None:
        ahead = self._held_ahead()
        for index, lane in enumerate(self._lanes):
            if lane.is_being_read or lane.has_ended:
                continue
            # The first lane has a budget of its own, so that the others can't starve it.
            if index == 0:
                if lane.held < self._budget:
                    return lane
            elif not lane.stream.is_pipe and ahead < self._budget * (1 + self._may_spill(lane)):
                return lane
        return None

    def _held_ahead(self) -> int:
        return self._held - self._lanes[0].held if self._lanes else 0

    def _may_spill(self, lane: _Lane) -> bool:
        return lane.stream.is_slow and self._spill_folder is not None

    def _resize(self, lane: _Lane, slot: _Slot, size: int) -> None:
        lane.held += size - slot.size
        self._held += size - slot.size
        slot.size = size

    def _work(self) -> None:
        while True:
            with self._lock:
                while not self._is_closed and (lane := self._next_lane()) is None:
                    self._idle += 1
                    self._has_work.wait()
                    self._idle -= 1
                if self._is_closed or lane is None:
                    return
                slot = _Slot(0)
                lane.slots.append(slot)
                self._resize(lane, slot, lane.stream.task_size)
                lane.is_being_read = True
                if lane.stream.is_pipe:
                    self._on_pipes.add(threading.current_thread())
                self._offer_work()
            self._fill(lane, slot)

    def _fill(self, lane: _Lane, slot: _Slot) -> None:
        task, failure = _attempt(lambda: next(lane.stream.tasks, None))
        with self._lock:
            self._on_pipes.discard(threading.current_thread())
            lane.is_being_read, lane.has_ended = False, task is None
            self._resize(lane, slot, task.size if task else 0)
            self._offer_work()
        fetch, is_on_disk = failure, False
        if task and not self._is_closed:
            result, failure = _attempt(task.run)
            fetch = failure or (lambda: result)
            with self._lock:
                is_ahead = lane is not self._lanes[0] and self._held_ahead() > self._budget
            if is_ahead and not failure and self._may_spill(lane) and self._spill_folder:
                folder = self._spill_folder
                stored, failure = _attempt(lambda: lane.spill.store(result, folder))
                fetch, is_on_disk = failure or stored, True
        with self._lock:
            slot.fetch, slot.is_ready = fetch, True
            if is_on_disk:
                self._resize(lane, slot, 0)
            if lane is self._lanes[0] and slot is lane.slots[0]:
                self._has_result.notify()


def _attempt(call: Callable[[], Any]) -> tuple[Any, Callable[[], Any] | None]:
    """The call's result, or a function that raises its exception."""
    try:
        return call(), None
    except BaseException as error:

        def fail(error: BaseException = error) -> None:
            raise error

        return None, fail
