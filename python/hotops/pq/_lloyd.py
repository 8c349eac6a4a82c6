"""The loop that both k-means share: iterate, save, report, and decide when to stop."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from hotops._arguments import checked_choice
from hotops.pq._history import (
    ITERATION_LIMIT,
    OSCILLATION,
    STOP_REASONS,
    TOLERANCE,
    Iteration,
    checked_history,
)
from hotops.pq._io.checkpoint import Checkpoint, checked_iterations_done
from hotops.pq._io.model_file import Arrays, Fields


@dataclass(frozen=True)
class State:
    """`stop_reason` is the iteration limit for as long as nothing else has ended the fit."""

    centers: Tensor
    previous_centers: Tensor
    history: list[Iteration]
    stop_reason: str

    @property
    def next_number(self) -> int:
        return len(self.history) + 1

    def changes(self, centers: Tensor) -> Tensor:
        """How many values of `centers` differ from the centres, and from the previous ones."""
        olds = self.centers, self.previous_centers
        return torch.stack([(centers != old).count_nonzero() for old in olds])


class Update(NamedTuple):
    """The new centres, and the inertia and the number of empty clusters under the old ones."""

    centers: Tensor
    changes: Tensor  # State.changes(centers)
    inertia: float
    empty_clusters: int


def run_lloyd(
    start: Callable[[], Tensor],
    update: Callable[[State, str], Update],
    read_centers: Callable[[Arrays, str], Tensor],
    checkpoint: Checkpoint | None,
    *,
    limit: int,
    tol: float,
    verbose: bool,
) -> State:
    """Runs Lloyd's algorithm from the checkpoint, if there is one, or else from `start()`.

    Args:
        update: Takes the state, and a title for its progress bar.
        read_centers: Checks an array of a checkpoint, and returns it on the computing device.
    """

    def restore(saved: Fields, arrays: Arrays) -> State:
        centers = read_centers(arrays, "centers")
        history = checked_history(saved["history"], len(centers))
        checked_iterations_done(len(history), limit)
        stop_reason = checked_choice("stop_reason", saved["stop_reason"], STOP_REASONS)
        return State(centers, read_centers(arrays, "previous_centers"), history, stop_reason)

    state = None if checkpoint is None else checkpoint.load(restore)
    if state is None:
        centers = start()
        state = State(centers, centers, [], ITERATION_LIMIT)
    while len(state.history) < limit and state.stop_reason == ITERATION_LIMIT:
        state = _after(state, update(state, f"Clustering, {state.next_number}/{limit}"), tol)
        if checkpoint is not None:
            checkpoint.save(
                {"history": state.history, "stop_reason": state.stop_reason},
                {
                    "centers": state.centers.numpy(force=True),
                    "previous_centers": state.previous_centers.numpy(force=True),
                },
            )
        if verbose:
            _report(state, limit)
    return state


def _after(state: State, update: Update, tol: float) -> State:
    centers = update.centers
    from_last, from_previous = update.changes.tolist()
    changed_share = from_last / centers.numel()
    stop_reason = ITERATION_LIMIT
    if changed_share <= tol:
        stop_reason = TOLERANCE
    elif from_previous == 0:
        stop_reason = OSCILLATION
    history = [*state.history, Iteration(update.inertia, changed_share, update.empty_clusters)]
    return State(centers, state.centers, history, stop_reason)


def _report(state: State, limit: int) -> None:
    last = state.history[-1]
    stop = "" if state.stop_reason == ITERATION_LIMIT else f"; stopped by {state.stop_reason}"
    tqdm.write(
        f"Iteration {len(state.history)}/{limit}: inertia {last.inertia:.6g}, "
        f"{last.changed_share:.2%} changed, {last.empty_clusters} empty{stop}",
        file=sys.stderr,
    )
