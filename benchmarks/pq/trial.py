"""What the PQ benchmark's sections share: the data, the sizes, and how a stage is measured."""

import dataclasses
import functools
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import pq.peers
from common.report import Report
from common.tables import OURS
from common.timing import Call, wall_times_us
from hotops.pq import PQEncoder, PQKMeans
from pq.checks import check_codes, check_labels, squared_error
from pq.inputs import distinct_count, short
from pq.summary import ASSIGN, DISTINCT, ENCODE_DEVICE, ENCODE_HOST, ERROR, TRAIN

FEWEST_ROWS = 2000


@dataclasses.dataclass
class Bench:
    report: Report
    data: Path
    embeddings: Path | None
    device: torch.device
    peers: list[str]
    scale: float
    rounds: int

    def seconds(self, call: Call) -> float:
        """The median wall time of `rounds` calls. The one whose result was checked warmed up."""
        times = wall_times_us({OURS: call}, calls=1, rounds=self.rounds, warmup_calls=0)
        return times[OURS] / 1e6

    def rows(self, full_size: int) -> int:
        return max(FEWEST_ROWS, round(full_size * self.scale))

    def clusters(self, full_size: int) -> int:
        return max(2, round(full_size * self.scale))

    def real(self, file: str, name: str) -> Tensor:
        return torch.from_numpy(np.load(self.data / file)[name]).to(self.device)

    @functools.cached_property
    def mqn(self) -> Tensor:
        return self.real("mqn.npz", "fingerprints")

    @property
    def enamine(self) -> Tensor:
        """The molecules of the library that the published model was fitted on."""
        return self.mqn[:50_240]

    @functools.cached_property
    def published(self) -> PQKMeans:
        arrays = np.load(self.data / "enamine_model.npz")
        kmeans = PQKMeans(PQEncoder.from_codewords(arrays["codewords"]), len(arrays["centers"]))
        kmeans.cluster_centers_ = arrays["centers"]
        return kmeans

    @property
    def chelombus_device(self) -> str:
        return "gpu" if self.device.type == "cuda" else "cpu"

    def ask_peers(self, calls: Mapping[str, Callable[[], float]]) -> dict[str, float | str]:
        """The result of each chosen peer, or why it has none."""
        results: dict[str, float | str] = {}
        for name in filter(self.peers.__contains__, calls):
            try:
                results[name] = calls[name]()
            except Exception as error:
                traceback.print_exc(limit=-2)
                results[name] = f"failed: {error!r}"
        return results

    def add_distinct_share(self, case: str, codes: Tensor) -> None:
        share = 100 * distinct_count(codes) / len(codes)
        self.report.add(DISTINCT, f"{case}, {short(len(codes))}", {OURS: share}, unit="%")

    def train(
        self, case: str, rows: NDArray, m: int, held_out: Tensor, peers: list[str]
    ) -> PQEncoder:
        """Records the time and the held-out error of training on the same rows."""
        encoder = PQEncoder(pq.peers.CODEWORDS, m, pq.peers.ITERATIONS)
        fit = functools.partial(encoder.fit, rows, device=self.device, verbose=0)
        errors = {OURS: squared_error(fit().codewords, held_out)}
        ours = self.seconds(fit)
        trainers = {
            "chelombus": functools.partial(pq.peers.chelombus_train, device=self.chelombus_device),
            "faiss": pq.peers.faiss_train,
            "scikit-learn": pq.peers.scikit_learn_train,
        }

        def train_peer(name: str) -> float:
            codewords, elapsed = trainers[name](rows, m)
            errors[name] = squared_error(codewords, held_out)
            return elapsed

        theirs = self.ask_peers({name: functools.partial(train_peer, name) for name in peers})
        case = f"{case}, {short(len(rows))} rows"
        self.report.add(TRAIN, case, {OURS: ours, **theirs}, unit="s")
        self.report.add(ERROR, case, errors, unit="squared distance")
        return encoder

    def encode(
        self, case: str, encoder: PQEncoder, rows: Tensor, peer_rows: Mapping[str, int]
    ) -> None:
        """Records the rates from the device, and from pageable host memory beside the peers'."""

        def our_rate(source: Tensor | NDArray) -> float:
            call = functools.partial(encoder.transform, source, device=self.device, verbose=0)
            check_codes(encoder, source, call(), self.device)
            return len(rows) / self.seconds(call) / 1e6

        case = f"{case}, {short(len(rows))} rows"
        self.report.add(ENCODE_DEVICE, case, {OURS: our_rate(rows)}, unit="M rows/s")
        on_host = rows.numpy(force=True)
        encoders = {
            "chelombus": functools.partial(pq.peers.chelombus_encode, device=self.chelombus_device),
            "faiss": pq.peers.faiss_encode,
        }

        def peer_rate(name: str) -> float:
            part = on_host[: self.rows(peer_rows[name])]
            return len(part) / encoders[name](encoder.codewords, part) / 1e6

        rates = {OURS: our_rate(on_host)}
        rates |= self.ask_peers({name: functools.partial(peer_rate, name) for name in peer_rows})
        self.report.add(ENCODE_HOST, case, rates, unit="M rows/s")

    def assign_rate(self, kmeans: PQKMeans, codes: Tensor, method: str = "auto") -> float:
        """Codes a second on their own device. Each call also builds its index."""
        call = functools.partial(kmeans.predict, codes, device=codes.device, method=method)
        check_labels(kmeans, codes, call(), self.device)
        return len(codes) / self.seconds(call)

    def assign(
        self, case: str, kmeans: PQKMeans, codes: Tensor, peer_rows: int = 0, method: str = "auto"
    ) -> None:
        def chelombus_rate() -> float:
            part = codes[: self.rows(peer_rows)].numpy(force=True)
            return len(part) / pq.peers.chelombus_assign(kmeans, part, self.chelombus_device) / 1e6

        rates = {OURS: self.assign_rate(kmeans, codes, method) / 1e6}
        rates |= self.ask_peers({"chelombus": chelombus_rate} if peer_rows else {})
        case = f"{case}, {short(len(codes))} codes, {short(kmeans.k)} centres"
        self.report.add(ASSIGN, case, rates, unit="M codes/s")
