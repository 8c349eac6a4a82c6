"""What a k-means fit records, and when it stops."""

import math
from typing import Any, NamedTuple

from hotops._arguments import checked_int, checked_share

TOLERANCE, OSCILLATION, ITERATION_LIMIT = STOP_REASONS = (
    "tolerance",
    "oscillation",
    "iteration_limit",
)


class Iteration(NamedTuple):
    """One iteration: its assignment's inertia and empty clusters, and what its update changed."""

    inertia: float
    changed_share: float
    empty_clusters: int


def checked_inertia(inertia: object) -> float:
    if not isinstance(inertia, float) or not 0 <= inertia < math.inf:
        raise ValueError(f"expected inertia to be finite and not negative, but got {inertia!r}")
    return inertia


def checked_history(records: Any, clusters: int) -> list[Iteration]:
    return [
        Iteration(
            checked_inertia(inertia),
            checked_share("changed_share", changed_share),
            checked_int("empty_clusters", empty_clusters, 0, clusters - 1),
        )
        for inertia, changed_share, empty_clusters in records
    ]
