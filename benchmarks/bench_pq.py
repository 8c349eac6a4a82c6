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
from common.report import Report, argument_parser, require_gpu
from common.tables import OURS, variant
from hotops.pq import PQEncoder, PQKMeans, select_k
from pq.checks import check_labels
from pq.inputs import perturbed, perturbed_codes, perturbed_on_host, short, without_repeats
from pq.summary import ONE_CORE, SELECTION
from pq.trial import Bench

PEERS = ["chelombus", "faiss", "scikit-learn"]
SCANNED_CODES = 2000


def assign(bench: Bench) -> None:
    kmeans = bench.published
    codes = perturbed_codes(kmeans.encoder, bench.enamine, bench.rows(200_000_000))
    bench.add_distinct_share("Enamine with noise", codes)
    bench.assign("Enamine with noise", kmeans, codes)
    # Cycling spreads the cost of the index as widely, while equal codes stay far apart.
    distinct = without_repeats(codes)
    cycled = distinct.repeat(len(codes) // len(distinct), 1)
    case = f"its {short(len(distinct))} distinct codes"
    bench.assign(f"{case}, shuffled and cycled", kmeans, cycled, peer_rows=500_000)
    # The most that warm caches could give a repeat: every row follows a copy of itself.
    in_a_row = distinct.repeat_interleave(len(codes) // len(distinct), 0)
    bench.assign(f"{case}, each repeated in a row", kmeans, in_a_row)
    real = without_repeats(kmeans.encoder.transform(bench.enamine, verbose=0))
    cycled = real.repeat(max(1, len(codes) // len(real)), 1)
    case = f"the {short(len(real))} distinct codes without noise, shuffled and cycled"
    bench.assign(case, kmeans, cycled)
    uniform = torch.randint_like(codes[: bench.rows(10_000_000)], 256)
    bench.assign("uniform random codes", kmeans, uniform, peer_rows=300_000)
    case = "Gaussian codewords and uniform centres, dense search"
    bench.assign(case, _unprunable(kmeans), uniform, method="dense")


def _unprunable(like: PQKMeans) -> PQKMeans:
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
    bench.add_distinct_share(SELECTION, on_device)
    codes = on_device.numpy(force=True)
    ks = map(bench.clusters, (10_000, 50_000, 100_000, 200_000))
    chosen = select_k(encoder, codes, ks, iteration=10, tol=0, device=bench.device)
    print(chosen)
    sample = on_device[:100_000]
    for trial in chosen.trials:
        labels = trial.model.predict(sample, device=bench.device)
        check_labels(trial.model, sample, labels, bench.device)
        bench.report.add(
            f"{SELECTION} on {short(len(codes))} codes from the host",
            f"{short(trial.k)} centres, {trial.iterations} iterations",
            {OURS: trial.seconds},
            unit="s",
        )


def one_core(bench: Bench) -> None:
    kmeans = bench.published
    codes = perturbed_codes(kmeans.encoder, bench.enamine, bench.rows(1_000_000))
    codes = without_repeats(codes).cpu()
    few = codes[:SCANNED_CODES]

    def chelombus_rate() -> float:
        return len(few) / pq.peers.chelombus_assign(kmeans, few.numpy(), "cpu") / 1e3

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        rates = {
            OURS: bench.assign_rate(kmeans, codes) / 1e3,
            variant("dense scan"): bench.assign_rate(kmeans, few, "dense") / 1e3,
        }
        rates |= bench.ask_peers({"chelombus": chelombus_rate})
    finally:
        torch.set_num_threads(threads)
    case = f"Enamine, distinct, {short(len(codes))} codes, {short(kmeans.k)} centres"
    bench.report.add(ONE_CORE, case, rates, unit="k codes/s")


def sift(bench: Bench) -> None:
    vectors = bench.real("sift10k.npz", "vectors")
    _all_stages(bench, "SIFT", vectors, 8, rows=10_000_000, faiss_rows=50_000)


def embeddings(bench: Bench) -> None:
    if bench.embeddings is None:
        print("Skipped: it needs --embeddings")
        return
    vectors = torch.from_numpy(np.load(bench.embeddings)).to(bench.device)
    name = f"embeddings of {vectors.shape[1]} {str(vectors.dtype).removeprefix('torch.')}"
    for m in (32, 96):
        _all_stages(bench, name, vectors, m, rows=1_000_000, faiss_rows=10_000)


def _all_stages(
    bench: Bench, name: str, real: Tensor, m: int, *, rows: int, faiss_rows: int
) -> None:
    case = f"{name}, m = {m}"
    # A query that shared its real row with a centre would flatter the pruning.
    seen, unseen = real[::2], real[1::2]
    training = perturbed_on_host(seen, bench.rows(rows // 2))
    bench.train(case, training[: bench.rows(faiss_rows)], m, unseen, ["faiss"])
    encoder = bench.train(case, training, m, unseen, [])

    queries = perturbed(unseen, bench.rows(rows))
    bench.encode(case, encoder, queries, {"faiss": 5 * faiss_rows})
    kmeans = PQKMeans(encoder, bench.clusters(10_000), iteration=3)
    kmeans.fit(perturbed_codes(encoder, seen, bench.rows(200_000)), device=bench.device)
    codes = encoder.transform(queries[: bench.rows(rows // 2)], device=bench.device, verbose=0)
    bench.assign(f"{case}, distinct", kmeans, without_repeats(codes))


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
    parser = argument_parser(__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="holds mqn, sift10k and enamine_model.npz")
    add("--embeddings", type=Path, help="a .npy file of real embeddings; 96 must divide the width")
    add("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="the sections to run")
    add("--peers", nargs="*", choices=PEERS, help="also time these peers; all, if none is named")
    add("--scale", type=float, default=1.0, help="multiplies the row and cluster counts")
    add("--rounds", type=int, default=3, help="the timed calls that each median is taken from")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    if arguments.device == "cuda":
        require_gpu()
    bench = Bench(
        Report("pq", arguments.out, echo=True),
        arguments.data,
        arguments.embeddings,
        torch.device(arguments.device),
        [] if arguments.peers is None else arguments.peers or PEERS,
        arguments.scale,
        arguments.rounds,
    )
    for name in arguments.only:
        print(f"\n== {name}", flush=True)
        torch.manual_seed(0)
        torch.cuda.empty_cache()
        with bench.report.section(name):
            SECTIONS[name](bench)
    bench.report.finish()


if __name__ == "__main__":
    main()
