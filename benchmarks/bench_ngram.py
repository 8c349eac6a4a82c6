"""Times the n-gram hash beside the same formula in torch ops, and the copy ceiling."""

import functools

import torch
from torch import Tensor

from harness import ceiling_us, device_time_us, wall_times_us
from hotops.ngram import NGramHasher
from report import CEILING, OURS, Report, argument_parser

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


def hash_in_torch(hasher: NGramHasher, input_ids: Tensor) -> Tensor:
    span, length = max(hasher.orders), input_ids.shape[1]
    ids = hasher.token_map[torch.nn.functional.pad(input_ids, (span - 1, 0), value=hasher.pad_id)]
    mixes = []
    for back in range(span):
        term = ids.narrow(1, span - 1 - back, length)[..., None] * hasher.multipliers[:, back]
        mixes.append(mixes[-1] ^ term if mixes else term)
    mixed = torch.stack([mixes[order - 1] for order in hasher.orders], -1)
    primes = hasher.primes.unflatten(1, (-1, hasher.heads))
    return (mixed[..., None] % primes).flatten(-2) + hasher.offsets


def run_case(report: Report, case: str, hasher: NGramHasher, input_ids: Tensor) -> None:
    torch.compiler.reset()
    compiled = torch.compile(hash_in_torch, fullgraph=True, dynamic=False)
    calls = {
        OURS: functools.partial(hasher, input_ids),
        "eager": functools.partial(hash_in_torch, hasher, input_ids),
        "compile": functools.partial(compiled, hasher, input_ids),
    }
    expected = calls["eager"]()
    for name, call in calls.items():
        if not torch.equal(call(), expected):
            raise SystemExit(f"{case}: {name} differs from torch eager")

    report.add("n-gram hash wall time", case, wall_times_us(calls))
    if input_ids.is_cuda:
        times = {name: device_time_us(call) for name, call in calls.items()}
        times[CEILING] = ceiling_us(input_ids.nbytes + expected.nbytes)
        report.add("n-gram hash GPU time", case, times)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    token_map = torch.randint(COMPRESSED_VOCAB_SIZE, (VOCAB_SIZE,))
    report = Report("ngram", arguments.out)
    for case, shape, options in CASES if arguments.device == "cuda" else CASES[:1]:
        hasher = NGramHasher(token_map=token_map, **options).to(arguments.device)
        run_case(report, case, hasher, torch.randint(VOCAB_SIZE, shape, device=arguments.device))
    report.finish()


if __name__ == "__main__":
    main()
