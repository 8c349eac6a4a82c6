"""Times the n-gram hash and lookup beside the same formula in torch ops and in NumPy."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from common.options import argument_parser, chosen_device, chosen_peers
from common.plots import dot_chart
from common.records import CEILING, OURS, Columns
from common.report import Report
from common.tables import describe
from common.timing import Call, device_time_us, memory_ceiling_us, one_thread, wall_times_us
from hotops.ngram import NGramEmbedding, NGramHasher
from ngram.hash_peers import PlainHasher, hash_in_numpy, hash_in_torch, look_up_in_torch
from ngram.summary import DECODING_STEP, HASH_GPU_TIME, HASH_ONE_CORE, HASH_WALL_TIME, HOST_TABLE

PEERS = ["eager", "compile", "numpy-remainder", "numpy-division"]
# DeepSeek-V3's sizes. The ids are uniform, which is harder on the caches than text.
VOCAB_SIZE = 128_815
COMPRESSED_VOCAB_SIZE = 98_627
BATCH = (4, 2048)
# The shape of the ids, and the hasher's options.
CASES = [
    (BATCH, {}),
    ((64, 8192), {}),
    ((63, 8191), {}),
    ((64, 8192), {"heads": 7}),
    ((64, 8192), {"orders": (2, 3, 4), "layer_ids": (1, 14), "table_size": 16_000_000}),
]
TINY_CASES = [((2, 16), {"table_size": 1000})]
HEAD_DIM = 64
# Matmuls that stand for the layers that run before the lookup's result is needed.
EARLIER_MATMULS, EARLIER_MATMUL_SHAPE = 8, (8192, 4096)


def checked_result(case: Columns, calls: Mapping[str, Call]) -> Tensor:
    """The result that all the calls give. Exits if they disagree."""
    expected = calls[OURS]()
    for name, call in calls.items():
        if not torch.equal(call(), expected):
            raise SystemExit(f"{describe(case)}: {name} differs from {OURS}")
    return expected


def torch_peers(
    peers: list[str], function: Callable[..., Tensor], *inputs: object
) -> dict[str, Call]:
    functions = {"eager": function} if "eager" in peers else {}
    if "compile" in peers:
        torch.compiler.reset()
        functions["compile"] = torch.compile(function, fullgraph=True, dynamic=False)
    return {name: functools.partial(call, *inputs) for name, call in functions.items()}


def as_cuda_graph(call: Call) -> Call:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def time_hash(report: Report, peers: list[str], hasher: NGramHasher, ids: Tensor) -> None:
    case = {
        "shape": list(ids.shape),
        "layers": len(hasher.primes),
        "orders": len(hasher.orders),
        "heads": hasher.heads,
    }
    calls = {
        OURS: functools.partial(hasher, ids),
        **torch_peers(peers, hash_in_torch, PlainHasher.of(hasher), ids),
    }
    rows = checked_result(case, calls)
    report.add(HASH_WALL_TIME, case, wall_times_us(calls))
    if ids.is_cuda:
        times = {name: device_time_us(call, "cuda") for name, call in calls.items()}
        times[CEILING] = memory_ceiling_us(ids.nbytes + rows.nbytes, "cuda")
        report.add(HASH_GPU_TIME, case, times)


def time_one_core(report: Report, peers: list[str], hasher: NGramHasher, ids: Tensor) -> None:
    case = {"shape": list(ids.shape)}
    calls, plain = {OURS: functools.partial(hasher, ids)}, PlainHasher.of(hasher)
    for name, by_division in ("numpy-remainder", False), ("numpy-division", True):
        if name in peers:
            calls[name] = functools.partial(hash_in_numpy, plain, ids, by_division=by_division)
    checked_result(case, calls)
    with one_thread():
        report.add(HASH_ONE_CORE, case, wall_times_us(calls, calls=20))


def time_decoding(report: Report, peers: list[str], embedding: NGramEmbedding) -> None:
    ids = torch.randint(VOCAB_SIZE, (8, 3), device=embedding.weight.device)
    token, history = ids[:, 2:].contiguous(), ids[:, :2].contiguous()
    case = {"shape": list(token.shape), "cuda_graph": False}
    hasher = PlainHasher.of(embedding.hasher)
    calls = {
        OURS: functools.partial(embedding, token, history=history),
        **torch_peers(peers, look_up_in_torch, hasher, embedding.weight, token, history),
    }
    checked_result(case, calls)
    report.add(DECODING_STEP, case, wall_times_us(calls))
    if token.is_cuda:
        replays = {name: as_cuda_graph(call) for name, call in calls.items()}
        report.add(DECODING_STEP, case | {"cuda_graph": True}, wall_times_us(replays))


def time_host_table(report: Report, on_gpu: NGramEmbedding) -> None:
    on_host = NGramEmbedding(on_gpu.hasher, HEAD_DIM, pin_memory=True, device="meta").bfloat16()
    on_host.load_state_dict(on_gpu.state_dict(), assign=True)
    ids = torch.randint(VOCAB_SIZE, BATCH, device="cuda")
    hidden = torch.randn(EARLIER_MATMUL_SHAPE, device="cuda", dtype=torch.bfloat16)
    weight = hidden[: hidden.shape[1]]

    def step(embedding: NGramEmbedding, matmuls: int, *, prefetch: bool = False) -> Tensor:
        if prefetch:
            embedding.prefetch(ids)
        for _ in range(matmuls):
            torch.mm(hidden, weight)
        return embedding(ids)

    for matmuls in (0, EARLIER_MATMULS):
        case = {"shape": list(BATCH), "earlier_matmuls": matmuls}
        calls = {
            OURS: functools.partial(step, on_host, matmuls, prefetch=True),
            f"{OURS}-no-prefetch": functools.partial(step, on_host, matmuls),
            CEILING: functools.partial(step, on_gpu, matmuls),
        }
        checked_result(case, calls)
        report.add(HOST_TABLE, case, wall_times_us(calls, calls=10, rounds=5))


@torch.no_grad()
def main() -> None:
    parser = argument_parser(__doc__, PEERS)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    device, peers = chosen_device(arguments), chosen_peers(arguments, PEERS)
    cases = TINY_CASES if arguments.tiny else CASES if device == "cuda" else CASES[:1]
    torch.manual_seed(0)
    token_map = torch.randint(COMPRESSED_VOCAB_SIZE, (VOCAB_SIZE,))
    report = Report("ngram", arguments.out, device, PEERS)
    for shape, options in cases:
        hasher = NGramHasher(token_map=token_map, **options).to(device)
        time_hash(report, peers, hasher, torch.randint(VOCAB_SIZE, shape, device=device))
    shape, options = cases[0]
    hasher = NGramHasher(token_map=token_map, **options)
    time_one_core(report, peers, hasher, torch.randint(VOCAB_SIZE, shape))
    embedding = NGramEmbedding(hasher, HEAD_DIM, device=device, dtype=torch.bfloat16)
    time_decoding(report, peers, embedding)
    if device == "cuda":
        time_host_table(report, embedding)
    report.finish(dot_chart)


if __name__ == "__main__":
    main()
