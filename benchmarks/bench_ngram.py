"""Times the n-gram hash and lookup beside the same formula in torch ops and in NumPy."""

import functools
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from common.report import Report, argument_parser, require_gpu
from common.tables import CEILING, OURS
from common.timing import Call, ceiling_us, device_time_us, wall_times_us
from hotops.ngram import NGramEmbedding, NGramHasher

# DeepSeek-V3's sizes. The ids are uniform, which is harder on the caches than text.
VOCAB_SIZE = 128_815
COMPRESSED_VOCAB_SIZE = 98_627
TWO_LAYERS = {"orders": (2, 3, 4), "layer_ids": (1, 14), "table_size": 16_000_000}
CASES = [
    ("4 × 2048", (4, 2048), {}),
    ("64 × 8192", (64, 8192), {}),
    ("63 × 8191", (63, 8191), {}),
    ("64 × 8192, 7 heads", (64, 8192), {"heads": 7}),
    ("64 × 8192, 2 layers of 3 orders", (64, 8192), TWO_LAYERS),
]
HEAD_DIM = 64
# The layers that run before the lookup's result is needed.
EARLIER_WORK_SHAPE, EARLIER_PRODUCTS = (8192, 4096), 8


def hash_in_torch(hasher: NGramHasher, input_ids: Tensor, history: Tensor | None = None) -> Tensor:
    span, length = max(hasher.orders), input_ids.shape[1]
    if history is None:
        padded = torch.nn.functional.pad(input_ids, (span - 1, 0), value=hasher.pad_id)
    else:
        padded = torch.cat([history, input_ids], 1)
    ids = hasher.token_map[padded]
    mixes = []
    for back in range(span):
        term = ids.narrow(1, span - 1 - back, length)[..., None] * hasher.multipliers[:, back]
        mixes.append(mixes[-1] ^ term if mixes else term)
    mixed = torch.stack([mixes[order - 1] for order in hasher.orders], -1)
    primes = hasher.primes.unflatten(1, (-1, hasher.heads))
    return (mixed[..., None] % primes).flatten(-2) + hasher.offsets


def hash_in_numpy(hasher: NGramHasher, input_ids: Tensor, *, by_division: bool) -> Tensor:
    """The first layer's rows. NumPy has SIMD code for dividing by one number, but none for %."""
    span, (batch, length) = max(hasher.orders), input_ids.shape
    padded = np.full((batch, span - 1 + length), hasher.pad_id)
    padded[:, span - 1 :] = input_ids.numpy()
    ids = hasher.token_map.numpy().take(padded)
    mixes = []
    for back, multiplier in enumerate(hasher.multipliers[0].tolist()):
        term = ids[:, span - 1 - back :][:, :length] * multiplier
        mixes.append(mixes[-1] ^ term if mixes else term)
    columns = np.empty((hasher.primes.shape[1], batch, length), np.int64)
    for index, prime in enumerate(hasher.primes[0].tolist()):
        mix, column = mixes[hasher.orders[index // hasher.heads] - 1], columns[index]
        if by_division:
            np.floor_divide(mix.view(np.uint64), np.uint64(prime), out=column.view(np.uint64))
            column *= -prime
            column += mix
        else:
            np.remainder(mix, prime, out=column)
    rows = np.add(columns.transpose(1, 2, 0), hasher.offsets[0].numpy(), order="C")
    return torch.from_numpy(rows[:, :, None])


def look_up_in_torch(embedding: NGramEmbedding, input_ids: Tensor, history: Tensor) -> Tensor:
    rows = hash_in_torch(embedding.hasher, input_ids, history)
    return torch.nn.functional.embedding(rows, embedding.weight).flatten(2)


def agreed_result(case: str, calls: Mapping[str, Call]) -> Tensor:
    expected = calls[OURS]()
    for name, call in calls.items():
        if not torch.equal(call(), expected):
            raise SystemExit(f"{case}: {name} differs from {OURS}")
    return expected


def captured(call: Call) -> Call:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def run_case(report: Report, case: str, hasher: NGramHasher, input_ids: Tensor) -> None:
    torch.compiler.reset()
    compiled = torch.compile(hash_in_torch, fullgraph=True, dynamic=False)
    calls = {
        OURS: functools.partial(hasher, input_ids),
        "eager": functools.partial(hash_in_torch, hasher, input_ids),
        "compile": functools.partial(compiled, hasher, input_ids),
    }
    expected = agreed_result(case, calls)
    report.add("n-gram hash wall time", case, wall_times_us(calls))
    if input_ids.is_cuda:
        times = {name: device_time_us(call) for name, call in calls.items()}
        times[CEILING] = ceiling_us(input_ids.nbytes + expected.nbytes)
        report.add("n-gram hash GPU time", case, times)


def run_one_core(report: Report, hasher: NGramHasher) -> None:
    case, input_ids = "4 × 2048", torch.randint(VOCAB_SIZE, (4, 2048))
    calls = {
        OURS: functools.partial(hasher, input_ids),
        "NumPy, %": functools.partial(hash_in_numpy, hasher, input_ids, by_division=False),
        "NumPy, //": functools.partial(hash_in_numpy, hasher, input_ids, by_division=True),
    }
    agreed_result(case, calls)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    report.add("n-gram hash on one CPU core", case, wall_times_us(calls, calls=20))
    torch.set_num_threads(threads)


def run_decoding(report: Report, embedding: NGramEmbedding) -> None:
    case, ids = "8 × 1", torch.randint(VOCAB_SIZE, (8, 3), device=embedding.weight.device)
    token, history = ids[:, 2:].contiguous(), ids[:, :2].contiguous()
    compiled = torch.compile(look_up_in_torch, fullgraph=True, dynamic=False)
    calls = {
        OURS: functools.partial(embedding, token, history=history),
        "eager": functools.partial(look_up_in_torch, embedding, token, history),
        "compile": functools.partial(compiled, embedding, token, history),
    }
    agreed_result(case, calls)
    report.add("decoding step's hash and gather", case, wall_times_us(calls))
    if token.is_cuda:
        replays = {name: captured(call) for name, call in calls.items()}
        report.add("decoding step's hash and gather", f"{case}, graph", wall_times_us(replays))


def run_host_table(report: Report, on_gpu: NGramEmbedding) -> None:
    on_host = NGramEmbedding(on_gpu.hasher, HEAD_DIM, pin_memory=True, device="meta").bfloat16()
    on_host.load_state_dict(on_gpu.state_dict(), assign=True)
    input_ids = torch.randint(VOCAB_SIZE, (4, 2048), device="cuda")
    hidden = torch.randn(EARLIER_WORK_SHAPE, device="cuda", dtype=torch.bfloat16)
    weight = hidden[: hidden.shape[1]]

    def step(embedding: NGramEmbedding, products: int, *, prefetch: bool = False) -> Tensor:
        if prefetch:
            embedding.prefetch(input_ids)
        for _ in range(products):
            torch.mm(hidden, weight)
        return embedding(input_ids)

    for products in (0, EARLIER_PRODUCTS):
        case = f"4 × 2048, after {products} products"
        calls = {
            OURS: functools.partial(step, on_host, products, prefetch=True),
            "no prefetch": functools.partial(step, on_host, products),
            CEILING: functools.partial(step, on_gpu, products),
        }
        agreed_result(case, calls)
        times = wall_times_us(calls, calls=10, rounds=5)
        report.add("host table (ceiling: a GPU table)", case, times)


@torch.no_grad()
def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    if arguments.device == "cuda":
        require_gpu()
    torch.manual_seed(0)
    token_map = torch.randint(COMPRESSED_VOCAB_SIZE, (VOCAB_SIZE,))
    report = Report("ngram", arguments.out, echo=True)
    for case, shape, options in CASES if arguments.device == "cuda" else CASES[:1]:
        hasher = NGramHasher(token_map=token_map, **options).to(arguments.device)
        run_case(report, case, hasher, torch.randint(VOCAB_SIZE, shape, device=arguments.device))
    hasher = NGramHasher(token_map=token_map)
    run_one_core(report, hasher)
    embedding = NGramEmbedding(hasher, HEAD_DIM, device=arguments.device, dtype=torch.bfloat16)
    run_decoding(report, embedding)
    if arguments.device == "cuda":
        run_host_table(report, embedding)
    report.finish()


if __name__ == "__main__":
    main()
