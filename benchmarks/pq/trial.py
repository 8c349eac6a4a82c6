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
from common.records import OURS, Columns, Failure, Results
from common.report import Report
from common.timing import Call, wall_time_us
from hotops.pq import PQEncoder, PQKMeans
from pq.checks import Array, check_codes, check_labels, squared_error
from pq.inputs import distinct_count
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
        """The median wall time of `rounds` calls. The caller's checked call is the warm-up."""
        return wall_time_us(call, calls=1, rounds=self.rounds, warmup_calls=0) / 1e6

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

    def run_peers(self, calls: Mapping[str, Callable[[], float]]) -> Results:
        """The result of each chosen peer, or why it has none."""
        results: Results = {}
        for name in filter(self.peers.__contains__, calls):
            try:
                results[name] = calls[name]()
            except Exception as error:
                traceback.print_exc(limit=-2)
                results[name] = Failure.of(error)
        return results

    def add_distinct_share(self, section: str, codes: Tensor) -> None:
        share = 100 * distinct_count(codes) / len(codes)
        self.report.add(DISTINCT, {"section": section, "codes": len(codes)}, {OURS: share})

    def train(
        self, data: str, rows: NDArray, m: int, held_out: Tensor, peers: list[str]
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

        theirs = self.run_peers({name: functools.partial(train_peer, name) for name in peers})
        case = _columns(data, rows, m)
        self.report.add(TRAIN, case, {OURS: ours, **theirs})
        self.report.add(ERROR, case, errors)
        return encoder

    def encode(
        self, data: str, encoder: PQEncoder, rows: Tensor, peer_rows: Mapping[str, int]
    ) -> None:
        """Records the rates for rows on the device, and for rows in pageable host memory."""

        def our_rate(source: Array) -> float:
            call = functools.partial(encoder.transform, source, device=self.device, verbose=0)
            check_codes(encoder, source, call(), self.device)
            return len(rows) / self.seconds(call) / 1e6

        case = _columns(data, rows, len(encoder.codewords))
        self.report.add(ENCODE_DEVICE, case, {OURS: our_rate(rows)})
        on_host = rows.numpy(force=True)
        encoders = {
            "chelombus": functools.partial(pq.peers.chelombus_encode, device=self.chelombus_device),
            "faiss": pq.peers.faiss_encode,
        }

        def peer_rate(name: str) -> float:
            part = on_host[: self.rows(peer_rows[name])]
            return len(part) / encoders[name](encoder.codewords, part) / 1e6

        rates = {OURS: our_rate(on_host)}
        rates |= self.run_peers({name: functools.partial(peer_rate, name) for name in peer_rows})
        self.report.add(ENCODE_HOST, case, rates)

    def assign_rate(self, kmeans: PQKMeans, codes: Tensor, method: str = "auto") -> float:
        """Codes per second, on the device that holds them. Each call also builds its index."""
        call = functools.partial(kmeans.predict, codes, device=codes.device, method=method)
        check_labels(kmeans, codes, call(), self.device)
        return len(codes) / self.seconds(call)

    def assign(
        self,
        case: Columns,
        kmeans: PQKMeans,
        codes: Tensor,
        peer_rows: int = 0,
        method: str = "auto",
    ) -> None:
        def chelombus_rate() -> float:
            part = codes[: self.rows(peer_rows)].numpy(force=True)
            return len(part) / pq.peers.chelombus_assign(kmeans, part, self.chelombus_device) / 1e6

        rates = {OURS: self.assign_rate(kmeans, codes, method) / 1e6}
        rates |= self.run_peers({"chelombus": chelombus_rate} if peer_rows else {})
        case = case | {
            "method": method,
            "m": codes.shape[1],
            "codes": len(codes),
            "centres": kmeans.k,
        }
        self.report.add(ASSIGN, case, rates)


def _columns(data: str, rows: Array, m: int) -> Columns:
    dtype = str(rows.dtype).removeprefix("torch.")
    return {"data": data, "width": rows.shape[1], "dtype": dtype, "m": m, "rows": len(rows)}
