"""Compares the ways to cluster with faiss's k-means: their real error, and their speed.

Every contender runs the same number of iterations on all the rows. The error is the mean squared
distance from an original vector to the centre of the cluster that it was given. faiss runs on the
CPU. embed_sentences.py makes the file for --sentences.

With --gpu-peer it instead times iterations on the GPU beside flash-kmeans.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from common.options import argument_parser, chosen_device
from common.plots import dot_chart
from common.records import OURS
from common.report import Report
from common.timing import wall_times_us
from hotops.pq import KMeans, PQEncoder, PQKMeans
from pq import lloyd
from pq.kmeans_summary import ERROR, FIT, GPU_PEER, ITERATION, PEER

ITERATIONS = 20
# Rows, width and clusters.
SHAPES = [
    (200_000, 128, 1000),
    (50_000, 1024, 1000),
    (40_000, 384, 10_000),
    (20_000, 1024, 10_000),
    (120_000, 128, 100_000),
]
TINY_SHAPE = 200, 16, 10

# Takes rows, a cluster count and a seed. Returns the centres and the labels.
Method = Callable[[NDArray, int, int], tuple[NDArray, NDArray]]


def faiss_kmeans(rows: NDArray, k: int, seed: int, iterations: int = ITERATIONS) -> object:
    import faiss

    # Otherwise it trains on a sample, or warns of too few rows.
    limits = {"max_points_per_centroid": len(rows), "min_points_per_centroid": 1}
    return faiss.Kmeans(rows.shape[1], k, niter=iterations, seed=seed, **limits)


def with_faiss(rows: NDArray, k: int, seed: int) -> tuple[NDArray, NDArray]:
    rows, kmeans = np.float32(rows), faiss_kmeans(rows, k, seed)
    kmeans.train(rows)
    return kmeans.centroids, kmeans.assign(rows)[1]


def with_vectors(device: str, rows: NDArray, k: int, seed: int) -> tuple[NDArray, NDArray]:
    kmeans = KMeans(k, ITERATIONS, tol=0, seed=seed).fit(rows, device=device)
    return kmeans.cluster_centers_, kmeans.labels_


def with_codes(
    device: str, m: int, coded_centers: bool, rows: NDArray, k: int, seed: int
) -> tuple[NDArray, NDArray]:
    encoder = PQEncoder(m=m, seed=seed)
    codes = encoder.fit_transform(rows, verbose=0, device=device)
    if not coded_centers:
        floats = KMeans(k, ITERATIONS, tol=0, seed=seed, encoder=encoder).fit(codes, device=device)
        return floats.cluster_centers_, floats.labels_
    kmeans = PQKMeans(encoder, k, ITERATIONS, tol=0, seed=seed)
    labels = kmeans.fit_predict(codes, device=device)
    return encoder.inverse_transform(kmeans.cluster_centers_, round=False, device=device), labels


def compare_quality(
    report: Report, data: str, rows: NDArray, k: int, ms: list[int], device: str, seeds: int
) -> None:
    def measure(method: Method, seeds: int) -> tuple[float, float]:
        errors, seconds = [], []
        for seed in range(seeds):
            start = time.perf_counter()
            centers, labels = method(rows, k, seed)
            seconds.append(time.perf_counter() - start)
            errors.append(np.square(rows - centers[labels], dtype=np.float64).sum() / len(rows))
        return float(np.mean(errors)), statistics.median(seconds)

    peer = measure(with_faiss, seeds)
    methods = [("KMeans", None, partial(with_vectors, device))]
    for m in ms:
        methods.append(("KMeans on codes", m, partial(with_codes, device, m, False)))
        methods.append(("PQKMeans", m, partial(with_codes, device, m, True)))
    for name, m, method in methods:
        case = {"data": data, "shape": list(rows.shape), "clusters": k, "method": name, "m": m}
        # The methods on codes differ from faiss by far more than two seeds differ.
        ours = measure(method, seeds if m is None else 1)
        for metric, own, theirs in zip((ERROR, FIT), ours, peer, strict=True):
            report.add(metric, case, {OURS: own, PEER: theirs})


def time_iteration(report: Report, shape: tuple[int, int, int], device: str, rounds: int) -> None:
    """An assignment and an update from the same centres, on Gaussian rows."""
    count, width, k = shape
    rows = torch.randn(count, width)
    centers = rows[:k].clone()
    trainers = lloyd.new_trainers(rows.to(device), centers.to(device), 1, rounds)
    peer = faiss_kmeans(rows.numpy(), k, 0, iterations=1)
    ours = wall_times_us(
        {OURS: lambda: trainers.pop().train()}, calls=1, rounds=rounds, warmup_calls=0
    )
    theirs = []
    for _ in range(rounds):
        peer.train(rows.numpy(), init_centroids=centers.numpy())
        theirs.append(peer.iteration_stats[-1]["time"])  # It leaves out the input's checks.
    case = {"rows": count, "width": width, "clusters": k}
    report.add(ITERATION, case, {OURS: ours[OURS] / 1e6, PEER: statistics.median(theirs)})


def compare_with_gpu_peer(out: Path, device: str, rounds: int, tiny: bool) -> None:
    report = Report("kmeans_gpu", out, device, [GPU_PEER])
    torch.manual_seed(0)
    cases = [*product(lloyd.GPU_SHAPES, [0]), *product(lloyd.GROUPED_SHAPES, lloyd.SEPARATIONS)]
    for shape, separation in [(TINY_SHAPE, 3)] if tiny else cases:
        with report.section(f"{shape}, separation {separation}"):
            lloyd.compare_iterations(report, shape, separation, device, rounds)
    with report.section("fit"):
        lloyd.compare_fits(report, TINY_SHAPE if tiny else lloyd.FIT_SHAPE, device, rounds)
    report.finish(dot_chart)


def parse_arguments() -> argparse.Namespace:
    parser = argument_parser(__doc__)
    add = parser.add_argument
    kind = parser.add_mutually_exclusive_group(required=True).add_argument
    kind("--data", type=Path, help="holds mqn.npz and sift10k.npz")
    kind("--gpu-peer", action="store_true", help=f"compare with {GPU_PEER}, on random rows")
    add("--sentences", type=Path, help="a .npy file of sentence embeddings")
    add("--only", choices=["quality", "iteration"], help="the section to run")
    add("--rounds", type=int, default=3, help="the seeds for an error, and the calls for a time")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    device = chosen_device(arguments)
    rounds = 1 if arguments.tiny else arguments.rounds
    if arguments.gpu_peer:
        return compare_with_gpu_peer(arguments.out, device, rounds, arguments.tiny)
    report = Report("kmeans", arguments.out, device, [PEER])
    datasets = [
        ("SIFT", np.load(arguments.data / "sift10k.npz")["vectors"], 100, [8, 32]),
        ("MQN", np.load(arguments.data / "mqn.npz")["fingerprints"], 1000, [6, 14]),
    ]
    if arguments.sentences:
        datasets.append(("sentences", np.load(arguments.sentences), 500, [8, 96]))
    for data, rows, k, ms in datasets if arguments.only != "iteration" else []:
        with report.section(data):
            sized = (rows[:300], 5, ms[:1]) if arguments.tiny else (rows, k, ms)
            compare_quality(report, data, *sized, device, rounds)
    if arguments.only != "quality":
        with report.section("iteration"):
            for shape in [TINY_SHAPE] if arguments.tiny else SHAPES:
                time_iteration(report, shape, device, rounds)
    report.finish()


if __name__ == "__main__":
    main()
