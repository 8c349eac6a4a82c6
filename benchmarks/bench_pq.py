"""Times each stage of product quantisation and PQk-means, beside chelombus, faiss and scikit-learn.

Large inputs are real rows plus noise. Assignment is timed on distinct codes in random order, and
a sample of each result is checked by brute force. The section `billion` needs 105 GB of RAM.
The `bench` extra installs the peers except chelombus.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import pq.billion
import pq.peers
from common.options import argument_parser, chosen_device, chosen_peers
from common.records import OURS
from common.report import Report
from common.timing import one_thread
from hotops.pq import PQEncoder, PQKMeans, select_k
from pq.checks import check_labels
from pq.inputs import perturbed, perturbed_codes, perturbed_on_host, without_repeats
from pq.summary import ASSIGN_ONE_CORE, SELECT_K, plot
from pq.trial import Bench

PEERS = ["faiss", "scikit-learn", "chelombus"]
TINY_SCALE = 1e-5
# The exhaustive scans are slow, so they get this few codes.
SCANNED_CODES = 2000


def assign(bench: Bench) -> None:
    kmeans = bench.published
    codes = perturbed_codes(kmeans.encoder, bench.enamine, bench.rows(200_000_000))
    bench.add_distinct_share("assign", codes)
    noisy = {"data": "Enamine with noise"}
    bench.assign(noisy | {"order": "random"}, kmeans, codes)
    # Cycling amortizes building the index over as many rows, and keeps equal codes far apart.
    distinct = without_repeats(codes)
    noisy |= {"distinct": len(distinct)}
    cycled = distinct.repeat(len(codes) // len(distinct), 1)
    bench.assign(noisy | {"order": "distinct, cycled"}, kmeans, cycled, peer_rows=500_000)
    # The best case for the caches: the copies of each code follow one another.
    grouped = distinct.repeat_interleave(len(codes) // len(distinct), 0)
    bench.assign(noisy | {"order": "distinct, grouped"}, kmeans, grouped)
    real = without_repeats(kmeans.encoder.transform(bench.enamine, verbose=0))
    cycled = real.repeat(max(1, len(codes) // len(real)), 1)
    case = {"data": "Enamine", "distinct": len(real), "order": "distinct, cycled"}
    bench.assign(case, kmeans, cycled)
    uniform = torch.randint_like(codes[: bench.rows(10_000_000)], 256)
    bench.assign({"data": "uniform codes", "order": "random"}, kmeans, uniform, peer_rows=300_000)
    case = {"data": "Gaussian codewords", "order": "random"}
    bench.assign(case, _unprunable(kmeans), uniform, method="dense")


def _unprunable(like: PQKMeans) -> PQKMeans:
    """Gaussian codewords and uniform centres, on which the tree search can prune nothing."""
    random = np.random.default_rng(0)
    codewords = random.standard_normal(like.encoder.codewords.shape, np.float32)
    kmeans = PQKMeans(PQEncoder.from_codewords(codewords), like.k)
    kmeans.cluster_centers_ = random.integers(256, size=like.cluster_centers_.shape, dtype=np.uint8)
    return kmeans


def encode(bench: Bench) -> None:
    rows = perturbed(bench.mqn, bench.rows(50_000_000))
    bench.encode("MQN", bench.published.encoder, rows, {"chelombus": 5_000_000})


def train(bench: Bench) -> None:
    held_out = perturbed(bench.mqn, bench.rows(200_000))
    rows = perturbed_on_host(bench.mqn, bench.rows(10_000_000))
    bench.train("MQN", rows, 6, held_out, ["chelombus"])
    bench.train("MQN", rows[: bench.rows(100_000)], 6, held_out, ["scikit-learn"])


def selection(bench: Bench) -> None:
    encoder = bench.published.encoder
    on_device = perturbed_codes(encoder, bench.enamine, bench.rows(100_000_000))
    bench.add_distinct_share("select_k", on_device)
    codes = on_device.numpy(force=True)
    ks = map(bench.clusters, (10_000, 50_000, 100_000, 200_000))
    chosen = select_k(encoder, codes, ks, iteration=10, tol=0, device=bench.device)
    print(chosen)
    sample = on_device[:100_000]
    for trial in chosen.trials:
        labels = trial.model.predict(sample, device=bench.device)
        check_labels(trial.model, sample, labels, bench.device)
        case = {"codes": len(codes), "centres": trial.k, "iterations": trial.iterations}
        bench.report.add(SELECT_K, case, {OURS: trial.seconds})


def one_core(bench: Bench) -> None:
    kmeans = bench.published
    codes = perturbed_codes(kmeans.encoder, bench.enamine, bench.rows(1_000_000))
    codes = without_repeats(codes).cpu()
    few = codes[:SCANNED_CODES]

    def chelombus_rate() -> float:
        return len(few) / pq.peers.chelombus_assign(kmeans, few.numpy(), "cpu") / 1e3

    with one_thread():
        rates = {
            OURS: bench.assign_rate(kmeans, codes) / 1e3,
            f"{OURS}-dense": bench.assign_rate(kmeans, few, "dense") / 1e3,
        }
        rates |= bench.run_peers({"chelombus": chelombus_rate})
    case = {"data": "Enamine with noise", "codes": len(codes), "centres": kmeans.k}
    bench.report.add(ASSIGN_ONE_CORE, case, rates)


def sift(bench: Bench) -> None:
    vectors = bench.real("sift10k.npz", "vectors")
    _all_stages(bench, "SIFT", vectors, 8, rows=10_000_000, faiss_rows=50_000)


def embeddings(bench: Bench) -> None:
    if bench.embeddings is None:
        print("Skipped: it needs --embeddings")
        return
    vectors = torch.from_numpy(np.load(bench.embeddings)).to(bench.device)
    for m in (32, 96):
        _all_stages(bench, "embeddings", vectors, m, rows=1_000_000, faiss_rows=10_000)


def _all_stages(
    bench: Bench, data: str, real: Tensor, m: int, *, rows: int, faiss_rows: int
) -> None:
    # A query that shared its real row with a centre would make pruning too easy.
    seen, unseen = real[::2], real[1::2]
    training = perturbed_on_host(seen, bench.rows(rows // 2))
    bench.train(data, training[: bench.rows(faiss_rows)], m, unseen, ["faiss"])
    encoder = bench.train(data, training, m, unseen, [])

    queries = perturbed(unseen, bench.rows(rows))
    bench.encode(data, encoder, queries, {"faiss": 5 * faiss_rows})
    kmeans = PQKMeans(encoder, bench.clusters(10_000), iteration=3)
    kmeans.fit(perturbed_codes(encoder, seen, bench.rows(200_000)), device=bench.device)
    codes = encoder.transform(queries[: bench.rows(rows // 2)], device=bench.device, verbose=0)
    bench.assign({"data": data, "order": "distinct"}, kmeans, without_repeats(codes))


SECTIONS = {
    "assign": assign,
    "encode": encode,
    "train": train,
    "select_k": selection,
    "sift": sift,
    "embeddings": embeddings,
    "one_core": one_core,
    "billion": pq.billion.run,
}


def parse_arguments() -> argparse.Namespace:
    parser = argument_parser(__doc__, PEERS)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="holds mqn, sift10k and enamine_model.npz")
    add("--embeddings", type=Path, help="a .npy file of real embeddings; 96 must divide the width")
    add("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="the sections to run")
    add("--scale", type=float, default=1.0, help="multiplies the row and cluster counts")
    add("--rounds", type=int, default=3, help="the timed calls that each median is taken from")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    device = chosen_device(arguments)
    bench = Bench(
        Report("pq", arguments.out, device, PEERS),
        arguments.data,
        arguments.embeddings,
        torch.device(device),
        chosen_peers(arguments, PEERS),
        TINY_SCALE if arguments.tiny else arguments.scale,
        1 if arguments.tiny else arguments.rounds,
    )
    for name in arguments.only:
        print(f"\n== {name}", flush=True)
        torch.manual_seed(0)
        torch.cuda.empty_cache()
        with bench.report.section(name):
            SECTIONS[name](bench)
    bench.report.finish(plot)


if __name__ == "__main__":
    main()
