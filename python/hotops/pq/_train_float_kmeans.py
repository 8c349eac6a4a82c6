"""k-means on float32 vectors: assignment and centre update in turn, on integer sums."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hotops.pq._assigner import Assigner
from hotops.pq._codebook import MAX_CODEWORDS, checked_float_centers
from hotops.pq._io.checkpoint import Checkpoint, LockedPath
from hotops.pq._io.checksum import ValueChecksum
from hotops.pq._io.model_file import Arrays, stored_array
from hotops.pq._io.source import Source
from hotops.pq._io.stream import GPU_BYTES
from hotops.pq._lloyd import State, Update, run_lloyd
from hotops.pq._rescaling import Rescaling
from hotops.pq._run import Run
from hotops.pq._sampling import STARTING_CENTERS, RowDraw
from hotops.pq._shard import Shard
from hotops.pq._start import choose_centers, sample_size
from hotops.pq._sums import ClusterSums, Tally, fixed_point_scales
from hotops.pq._survey import Surveyor
from hotops.pq._vector_space import Decoder, VectorSpace, VectorStream

# For each value of the centres: three versions of them, the index, the sums and the means.
_CENTER_BYTES = 48
_LARGE_CHUNK_BYTES = 2 << 30
# Iteration i re-seeds with the draws STARTING_CENTERS + i and _GREEDY_DRAWS + i.
_GREEDY_DRAWS = 1 << 40


@dataclass(frozen=True)
class Settings:
    k: int
    iterations: int
    tol: float
    metric: str
    seed: int


class Trainer:
    """Reads the source once when it is made. With a `decoder`, the source holds codes."""

    def __init__(
        self,
        source: Source,
        shard: Shard,
        run: Run,
        decoder: Decoder | None,
        settings: Settings,
        path: LockedPath | None,
    ) -> None:
        self._source, self._shard, self._run = source, shard, run
        self._settings = settings
        self._path = path
        self._decoder = decoder
        k, seed = settings.k, settings.seed
        surveyor = Surveyor(shard, k, sample_size(k), seed, checksum=path is not None)
        if settings.metric == "l2" and decoder is None:
            self.stream, _, survey = surveyor.fit_to_float32(1, self._stream, self._coarse_centers)
        else:
            rescaling = None
            if settings.metric == "l2" and decoder is not None:
                known = checked_float_centers(decoder.rows, len(decoder.rows))
                rescaling = VectorSpace.around(known, "l2", decoder, run.device)[0].rescaling
            self.stream = self._stream(rescaling)
            survey = surveyor.survey(self.stream)
        self._sample: Tensor | None = survey.sample
        self._checksum = survey.checksum
        self._scales = fixed_point_scales(survey.sample, survey.magnitudes, shard.total_rows)
        self._assign = Assigner(self.stream)
        self._tally = Tally(k, run.device)
        self._sums: ClusterSums | None = None
        self._labels: dict[int, Tensor] = {}  # of each held chunk, as the sums have it

    def train(self) -> State:
        """The centres are in the units of `stream`."""
        settings, shard, checkpoint = self._settings, self._shard, None
        if self._path is not None:
            fixed = {**vars(settings), "rows": shard.total_rows}
            fixed["method"] = "kmeans" if self._decoder is None else "kmeans-codes"
            del fixed["iterations"]
            inputs = [self._scales, *(self.stream.space.rescaling or ())]
            total = int(shard.add_up(self._checksum.view(1)))
            checkpoint = Checkpoint(shard.ranks, self._path, "KMeans", fixed, inputs, total)
        return run_lloyd(
            self._start,
            self._update,
            self._read_centers,
            checkpoint,
            limit=settings.iterations,
            tol=settings.tol,
            verbose=self._run.verbose,
        )

    def _stream(self, rescaling: Rescaling | None) -> VectorStream:
        k = self._settings.k
        space = VectorSpace(self._settings.metric, self._decoder, rescaling)
        width = space.width(self._source)
        scratch = ValueChecksum.SCRATCH_BYTES * width
        # Large chunks save the host's time, but their scratch must not crowd the rows out.
        count, budget = self._source.count, self._run.budget
        is_roomy = count is not None and count * (self._source.row_bytes + 8 * width) <= budget // 3
        stream = VectorStream(
            self._source,
            self._run,
            space,
            k,
            row_scratch=scratch,
            row_download=4,
            gpu_bytes=_LARGE_CHUNK_BYTES if is_roomy else GPU_BYTES,
        )
        held = (_CENTER_BYTES * k + 16 * sample_size(k)) * width
        stream.keep_resident(reserved_bytes=self._run.index_budget + held)
        return stream

    def _coarse_centers(self, sample: Tensor) -> Tensor:
        """As codewords, for the test of whether float32 keeps the rows apart."""
        count = min(self._settings.k, MAX_CODEWORDS)
        return self._chosen(sample, count)[None]

    def _chosen(self, sample: Tensor, count: int) -> Tensor:
        """If the sample has too few distinct rows, the spare centres repeat some and stay empty."""
        distinct = choose_centers(self._run, sample, count, self._settings.seed, _GREEDY_DRAWS)
        return distinct[torch.arange(count, device=distinct.device) % len(distinct)]

    def _start(self) -> Tensor:
        sample, self._sample = self._sample, None
        assert sample is not None
        return self._chosen(sample, self._settings.k)

    def _update(self, state: State, description: str) -> Update:
        self._sample = None
        centers, number, tally = state.centers, state.next_number, self._tally
        # Integer sums are exact, so it is enough to move the rows whose label has changed.
        sums = self._sums or ClusterSums(len(centers), self._scales)
        tally.clear()
        for first_row, rows, labels, distances in self._assign(centers, description):
            sums.add(rows, labels, self._labels.get(first_row))
            tally.add(labels, distances)
            if self._assign.holds_rows:
                self._sums, self._labels[first_row] = sums, labels
        tally.add_up(self._shard)

        means = sums.means(self._shard, tally.sizes)
        # Rows that all equal their centre keep it exactly, whatever the fixed point rounds.
        is_exact = stays = tally.exact_matches == tally.sizes
        if self._settings.metric == "cosine":
            means = torch.ops.hotops._pq_normalize(means)
            stays = stays | means[:, 0].isnan()  # The rows cancel each other.
        updated = torch.where(stays[:, None], centers, means.float())
        # Queued before the first wait for the GPU, these steps don't leave it idle.
        changes, is_empty = state.changes(updated), tally.sizes == 0
        if number < self._settings.iterations:
            self._assign.expect(updated)
        if (empty := int(is_empty.count_nonzero())) > 0 and not is_exact.all():
            fresh = self._fresh_centers(updated[~is_empty], empty, number)
            updated = updated.index_copy(0, is_empty.nonzero()[: len(fresh), 0], fresh)
            changes = state.changes(updated)
        return Update(updated, changes, self.stream.space.in_own_units(tally.inertia()), empty)

    def _fresh_centers(self, live: Tensor, count: int, number: int) -> Tensor:
        """Chooses among rows that are drawn in proportion to their distance from `live`."""
        seed = self._settings.seed
        far = RowDraw(self._shard, sample_size(count), seed, STARTING_CENTERS + number, live[:0])
        for first_row, rows, _, distances in self._assign(live, "Re-seeding"):
            far.offer(first_row, rows, distances)
        return choose_centers(self._run, far.rows(), count, seed, _GREEDY_DRAWS + number, live)

    def _read_centers(self, arrays: Arrays, name: str) -> Tensor:
        centers = stored_array(arrays, name, "float32", (self._settings.k, self.stream.width))
        return checked_float_centers(centers, len(centers)).to(self._run.device, torch.float32)
