"""PQk-means: assignment and centre update in turn, on integer sums and counts."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hotops.pq._codebook import checked_centers, for_clustering
from hotops.pq._io.checkpoint import Checkpoint, LockedPath
from hotops.pq._io.checksum import CodeChecksum
from hotops.pq._io.model_file import Arrays
from hotops.pq._io.output import Output, allocate
from hotops.pq._io.source import Source
from hotops.pq._lloyd import State, Update, run_lloyd
from hotops.pq._passes import assignments, code_stream
from hotops.pq._run import Run
from hotops.pq._sampling import STARTING_CENTERS, DistinctCodeDraw
from hotops.pq._shard import Shard


@dataclass(frozen=True)
class Settings:
    k: int
    iteration: int
    tol: float
    seed: int
    empty_clusters: str


class Inertia:
    """A sum of distances in fixed point, which is the same in any order.

    It uses two int64 words. With one, a single far codeword would make the scale so coarse that
    ordinary distances round to zero.
    """

    def __init__(self, largest_distance: float, shard: Shard, device: torch.device) -> None:
        self._shard = shard
        _, distance_bits = math.frexp(largest_distance)
        self._word = 1 << (62 - shard.total_rows.bit_length())
        self._scale = math.ldexp(self._word, -distance_bits)
        self._sums = torch.zeros(2, dtype=torch.int64, device=device)

    def add(self, distances: Tensor) -> None:
        scaled = distances.double().mul_(self._scale)
        self._sums[0].add_(scaled.long().sum())
        self._sums[1].add_(scaled.frac_().mul_(self._word).long().sum())

    def total(self) -> float:
        """The sum over all ranks."""
        whole, fraction = map(int, self._shard.add_up(self._sums.clone()).tolist())
        return (whole + fraction / self._word) / self._scale


class Trainer:
    def __init__(
        self,
        source: Source,
        shard: Shard,
        run: Run,
        codewords: Tensor,
        settings: Settings,
        method: str,
    ) -> None:
        self._shard = shard
        self._run = run
        codewords, self._scale = for_clustering(codewords)
        self._codewords = codewords = codewords.to(run.device)
        self._settings = settings
        self._method = method
        self._tables = torch.ops.hotops._pq_tables(codewords)
        self._largest_distance = math.fsum(self._tables.amax((1, 2)).tolist())
        self._stream = code_stream(source, run, settings.k, torch.int32.itemsize)
        m, k, _ = codewords.shape
        # The ranks add up their histograms block by block, so all need the same blocks.
        self._histogram_budget = min(shard.ranks.exchange(run.histogram_budget))
        histogram_bytes = min(self._histogram_budget, settings.k * m * k * torch.int64.itemsize)
        self._stream.keep_resident(run.index_budget + histogram_bytes + self._tables.nbytes)

    def train(self, path: LockedPath | None) -> State:
        settings = self._settings
        checksum = CodeChecksum(self._run.device, skip=path is None)
        centers = self._starting_centers(checksum)
        checkpoint = None
        if path is not None:
            fixed = {**vars(settings), "rows": self._count}
            del fixed["iteration"]
            inputs = [self._codewords, self._shard.add_up(checksum.total.view(1))]
            if self._scale != 1:
                inputs.append(torch.tensor(self._scale, dtype=torch.float64))
            checkpoint = Checkpoint(self._shard.ranks, path, "PQKMeans", fixed, inputs)
        return run_lloyd(
            lambda: centers,
            self._iterate,
            self._read_centers,
            checkpoint,
            limit=settings.iteration,
            tol=settings.tol,
            verbose=self._run.verbose,
        )

    def measure(self, centers: Tensor, output: Output | None) -> tuple[float, Tensor]:
        """The inertia and the cluster sizes under `centers`. The labels go to `output`."""
        inertia = Inertia(self._largest_distance, self._shard, self._run.device)
        sizes = centers.new_zeros(len(centers), dtype=torch.int64)
        for first_row, _, labels, distances in assignments(
            self._stream, self._codewords, centers, self._method, "Assigning"
        ):
            inertia.add(distances)
            sizes.index_add_(0, labels, torch.ones_like(labels, dtype=torch.int64))
            if output is not None:
                output.put(first_row, labels)
        return inertia.total() / self._scale / self._scale, self._shard.add_up(sizes)

    @property
    def _count(self) -> int:
        return self._shard.total_rows

    def _starting_centers(self, checksum: CodeChecksum) -> Tensor:
        k = self._settings.k
        none_taken = self._codewords.new_empty((0, len(self._codewords)), dtype=torch.uint8)
        distinct = self._draw(STARTING_CENTERS, none_taken, "Choosing centres", checksum)
        return distinct[torch.arange(k, device=distinct.device) % len(distinct)]

    def _draw(
        self, draw: int, taken: Tensor, description: str, checksum: CodeChecksum | None = None
    ) -> Tensor:
        k = self._settings.k
        drawn = DistinctCodeDraw(self._shard, k, self._settings.seed, draw, taken)
        for first_row, codes in self._stream.chunks(description):
            drawn.offer(first_row, codes)
            if checksum is not None:
                checksum.add(self._shard.start + first_row, codes)
        if self._count < k:
            raise ValueError(f"expected at least k = {k} rows to fit on, but got {self._count}")
        return drawn.rows()

    def _iterate(self, state: State, description: str) -> Update:
        centers, empty, inertia = self._update(state.centers, description)
        (vacant,) = torch.where(empty)
        if self._settings.empty_clusters == "reseed" and len(vacant) > 0:
            fresh = self._draw(STARTING_CENTERS + state.next_number, centers[~empty], "Re-seeding")
            centers[vacant[: len(fresh)]] = fresh[: len(vacant)]
        return Update(centers, state.changes(centers), inertia, len(vacant))

    def _update(self, centers: Tensor, description: str) -> tuple[Tensor, Tensor, float]:
        """The new centres, which clusters are empty, and the inertia under the old centres."""
        m, k, _ = self._codewords.shape
        dtype = torch.int32 if self._count < 2**31 else torch.int64
        block = min(len(centers), max(1, self._histogram_budget // (m * k * dtype.itemsize)))
        histogram = centers.new_zeros((block, m, k), dtype=dtype)
        # The first block is counted during the search; the others need its labels again.
        kept_labels = None
        checksum = CodeChecksum(self._run.device, skip=self._stream.source.is_one_table)
        if block < len(centers):
            on_host = allocate((self._stream.source.count or 0,), torch.int32, torch.device("cpu"))
            kept_labels = Output(self._stream.source, on_host, torch.int32)

        inertia = Inertia(self._largest_distance, self._shard, self._run.device)
        for first_row, codes, labels, distances in assignments(
            self._stream, self._codewords, centers, self._method, description
        ):
            torch.ops.hotops._pq_count_codes(codes, labels, 0, histogram)
            inertia.add(distances)
            if kept_labels is not None:
                kept_labels.put(first_row, labels)
                checksum.add(first_row, codes)
        if kept_labels is not None:
            kept_labels.finish()

        updated, empty = [], []
        for first_center in range(0, len(centers), block):
            old = centers[first_center : first_center + block]
            counts = histogram[: len(old)]
            if first_center > 0:
                self._recount(on_host, first_center, counts, checksum)
            self._shard.add_up(counts)
            updated.append(torch.ops.hotops._pq_update_centers(counts, self._tables, old))
            empty.append(counts[:, 0].amax(-1) == 0)
        return torch.cat(updated), torch.cat(empty), inertia.total() / self._scale / self._scale

    def _recount(
        self, host_labels: Tensor, first_center: int, histogram: Tensor, expected: CodeChecksum
    ) -> None:
        histogram.zero_()
        checksum = CodeChecksum(self._run.device, skip=expected.skip)
        for first_row, codes in self._stream.chunks("Updating centres"):
            column = host_labels[first_row : first_row + len(codes), None]
            labels = self._stream.upload(column, torch.int32).flatten()
            torch.ops.hotops._pq_count_codes(codes, labels, first_center, histogram)
            checksum.add(first_row, codes)
        if checksum.total != expected.total:
            raise ValueError(
                "expected codes to give the same rows in the same order each time that it is "
                "read, but they changed: turn off any shuffling"
            )

    def _read_centers(self, arrays: Arrays, name: str) -> Tensor:
        m, k, _ = self._codewords.shape
        centers = checked_centers(arrays[name], self._settings.k, m, k)
        return torch.from_numpy(centers).to(self._run.device)
