"""The threads that read and encode: order, overlap, memory and failures."""

import itertools
import random
import threading
import time

import pytest

from hotops.data._pipeline import Stream, Task, results_in_order


def stream(calls, is_slow=False, is_pipe=False, is_small=False):
    return Stream((Task(1, call) for call in calls), 1, is_slow, is_pipe, is_small)


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_results_and_failures_come_in_order(tmp_path, threads):
    rng = random.Random(threads)
    numbers = itertools.count()

    def call(number, seconds):
        return lambda: time.sleep(seconds) or (1 / (300 - number) and number)

    streams = [
        stream(
            [call(next(numbers), rng.random() / 2000) for _ in range(rng.choice([0, 1, 40]))],
            rng.random() < 0.7,
            rng.random() < 0.1,
            rng.random() < 0.2,
        )
        for _ in range(50)
    ]
    results = results_in_order(iter(streams), threads, 1, tmp_path)
    assert list(itertools.islice(results, 300)) == list(range(300))
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.parametrize("spills", [False, True])
def test_a_later_stream_is_read_ahead_in_bounded_memory(tmp_path, spills):
    """The first stream waits until the second has ended, or has stopped for lack of room."""
    alive, most, has_ended = set(), [0], threading.Event()

    def make(number):
        result = Result(number)
        alive.add(number)
        result.on_delete = alive.discard
        most[0] = max(most[0], len(alive))
        if number == 99:
            has_ended.set()
        return result

    first = stream([lambda: has_ended.wait(60 if spills else 0.2)])
    second = stream((lambda x=x: make(x) for x in range(100)), is_slow=True)
    results = results_in_order(iter([first, second]), 2, 1, tmp_path if spills else None)
    assert next(results) == spills
    assert [result.number for result in results] == list(range(100))
    assert most[0] <= 12 and not list(tmp_path.iterdir())


class Result:
    on_delete = None

    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        return Result, (self.number,)

    def __del__(self):
        if self.on_delete:
            self.on_delete(self.number)


def test_closing_does_not_wait_for_a_silent_pipe():
    has_data = threading.Event()

    def calls():
        yield lambda: 1
        has_data.wait()

    results = results_in_order(iter([stream(calls(), is_pipe=True)]), 2, 1, None)
    assert next(results) == 1
    results.close()
    has_data.set()


def test_a_failure_to_spill_comes_in_its_turn(tmp_path):
    has_ended = threading.Event()
    second = stream([*[lambda: 2] * 50, has_ended.set], is_slow=True)
    streams = iter([stream([lambda: has_ended.wait(60)]), second])
    results = results_in_order(streams, 2, 1, tmp_path / "missing")
    assert next(results) is True
    with pytest.raises(FileNotFoundError):
        list(results)
