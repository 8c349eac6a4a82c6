"""Times near_duplicates on rows in host memory, and checks its recall against brute force.

The random rows have no structure for the clusters to find, and their planted pairs lie between the
threshold and 1, half of them right at it. embed_sentences.py makes the real rows for
--sentences. At the default size it needs 35 GB of RAM.
"""

import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from common.options import argument_parser, chosen_device
from common.records import OURS, Columns
from common.report import Report
from hotops.pq import near_duplicates
from pq.dedup_summary import MISSED, REMOVED, TIME

CHUNK_ROWS = 1 << 17
PLANTED_SHARE = 0.1
FLOOD_SHARE = 0.1
CHECKED_ROWS = 10_000
# More than float32's error in a similarity.
MARGIN = 1e-4


def moved(rows: Tensor, similarities: Tensor) -> Tensor:
    """Unit rows that have these similarities to the unit `rows`, in random directions."""
    noise = torch.randn_like(rows)
    across = F.normalize(noise - (noise * rows).sum(1, keepdim=True) * rows)
    return similarities * rows + (1 - similarities.square()).sqrt() * across


def put(rows: NDArray, places: Tensor, values: Tensor) -> None:
    staged = torch.empty(values.shape, pin_memory=values.is_cuda).copy_(values)
    torch.from_numpy(rows).index_copy_(0, places, staged)


def random_rows(count: int, width: int, threshold: float, device: str) -> NDArray:
    """Shuffled, with planted pairs."""
    rows = np.empty((count, width), np.float32)
    for places in torch.randperm(count).split(CHUNK_ROWS):
        chunk = F.normalize(torch.randn(len(places), width, device=device))
        if pairs := int(len(chunk) * PLANTED_SHARE):
            shares = (2 * torch.rand(pairs, 1, device=device) - 1).clamp(min=0)
            least = threshold + MARGIN
            chunk[-pairs:] = moved(chunk[:pairs], least + shares * (1 - least))
        put(rows, places, chunk)
    return rows


def add_flood(rows: NDArray, device: str) -> None:
    """Makes a share of the rows near-duplicates of each other."""
    center = torch.tensor(rows[:1], device=device)
    for places in torch.randperm(len(rows))[: int(len(rows) * FLOOD_SHARE)].split(CHUNK_ROWS):
        flood = moved(center.expand(len(places), -1), center.new_tensor(0.995))
        put(rows, places, flood)


def check(rows: NDArray, representatives: NDArray, threshold: float) -> None:
    removed = np.flatnonzero(representatives != np.arange(len(rows)))
    removed = np.random.default_rng(0).permutation(removed)[:CHECKED_ROWS]
    kept = representatives[removed]
    similarities = F.cosine_similarity(*(torch.tensor(rows[x]).double() for x in (removed, kept)))
    if (representatives[kept] != kept).any() or (similarities < threshold - MARGIN).any():
        raise AssertionError("a removed row is not near a kept row")


def measure(report: Report, data: str, rows: NDArray, threshold: float, device: str) -> None:
    """The clock stops where the report's check of the recall starts."""
    steps = sys.modules[near_duplicates.__module__]
    count_found, ends = steps.count_found, []

    def stop_and_count(*arguments: object) -> tuple[int, int]:
        ends.append(time.perf_counter())
        return count_found(*arguments)

    options = {"return_report": True, "other_thresholds": [], "recall_rows": CHECKED_ROWS}
    with mock.patch.object(steps, "count_found", stop_and_count):
        start = time.perf_counter()
        representatives, found = near_duplicates(rows, threshold, device=device, **options)
    seconds = ends[0] - start
    check(rows, representatives, threshold)
    print(found)
    case: Columns = {"data": data, "shape": list(rows.shape), "threshold": threshold}
    report.add(TIME, case | {"clusters": found.clusters, "probes": found.probes}, {OURS: seconds})
    report.add(REMOVED, case, {OURS: 100 * found.removed[threshold] / len(rows)})
    if found.recall is not None:
        report.add(MISSED, case | {"pairs": found.recall_pairs}, {OURS: 100 * (1 - found.recall)})


def main() -> None:
    parser = argument_parser(__doc__)
    add = parser.add_argument
    add("--rows", type=int, default=10_000_000, help="of the random data")
    add("--width", type=int, default=768, help="of the random data")
    add("--threshold", type=float, default=0.95, help="a cosine similarity")
    add("--no-flood", action="store_true", help="skip the data with many nearly equal rows")
    add("--sentences", type=Path, help="a .npy file of sentence embeddings")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    device, threshold = chosen_device(arguments), arguments.threshold
    count, width = (21_000, 32) if arguments.tiny else (arguments.rows, arguments.width)
    report = Report("dedup_gpu" if arguments.device == "cuda" else "dedup", arguments.out, device)
    torch.manual_seed(0)
    rows = random_rows(count, width, threshold, device)
    near_duplicates(rows[:1000], threshold, clusters=10, device=device)  # Loads the kernels.
    with report.section("random"):
        measure(report, "random", rows, threshold, device)
    if not arguments.no_flood:
        with report.section("flood"):
            add_flood(rows, device)
            measure(report, "random, a tenth nearly equal", rows, threshold, device)
    if arguments.sentences:
        with report.section("sentences"):
            rows = np.array(np.load(arguments.sentences, "r")[: count if arguments.tiny else None])
            measure(report, "sentences", rows, threshold, device)
    report.finish()


if __name__ == "__main__":
    main()
