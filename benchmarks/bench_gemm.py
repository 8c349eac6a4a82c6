"""Times the plain GEMM beside cuBLAS, on the three matmuls of a training step's linear layers."""

import functools

import torch
from torch import Tensor

import hotops  # noqa: F401
from common.options import argument_parser, chosen_device
from common.records import OURS, Failure, Results
from common.report import Report
from common.timing import sustained_times_us
from gemm.summary import GEMM_RATE

PEER = "cublas"
TOLERANCE = 0.01
# Tokens, inputs and outputs. A head takes its tokens in chunks.
LAYERS = {
    ("Llama 1B", "q"): (8192, 2048, 2048),
    ("Llama 1B", "gate"): (8192, 2048, 8192),
    ("Llama 1B", "down"): (8192, 8192, 2048),
    ("Llama 1B", "head"): (4224, 2048, 128256),
    ("Llama 8B", "q"): (8192, 4096, 4096),
    ("Llama 8B", "gate"): (8192, 4096, 14336),
    ("Llama 8B", "down"): (8192, 14336, 4096),
}


def matmuls(sizes: tuple[int, ...], device: str) -> dict[str, tuple[Tensor, Tensor]]:
    tokens, inputs, outputs = sizes
    x, weight, dy = (
        torch.randn(shape, device=device, dtype=torch.bfloat16)
        for shape in [(tokens, inputs), (outputs, inputs), (tokens, outputs)]
    )
    return {"forward": (x, weight.T), "input gradient": (dy, weight), "weight gradient": (dy.T, x)}


def measure(a: Tensor, b: Tensor, device: str) -> Results:
    calls = {PEER: functools.partial(torch.mm, a, b)}
    results: Results = {}
    try:
        error = (torch.ops.hotops._gemm(a, b) - a @ b).norm() / (a @ b).norm()
    except RuntimeError as refusal:
        results[OURS] = Failure("unsupported", str(refusal))
    else:
        if error < TOLERANCE:
            calls = {OURS: functools.partial(torch.ops.hotops._gemm, a, b)} | calls
        else:
            results[OURS] = Failure("wrong", f"it differs from cuBLAS by {error:.1%}")
    flops = 2 * a.numel() * b.shape[1]
    times = sustained_times_us(calls, device, rounds=15, turn_us=8000)
    return results | {name: flops / time / 1e6 for name, time in times.items()}


def main() -> None:
    arguments = argument_parser(__doc__).parse_args()
    device = chosen_device(arguments)
    report = Report("gemm", arguments.out, device, [PEER])
    for (model, layer), sizes in LAYERS.items():
        with report.section(f"{model}, {layer}"):
            for name, (a, b) in matmuls((8, 16, 24) if arguments.tiny else sizes, device).items():
                shape = [*a.shape, b.shape[1]]
                case = {"model": model, "layer": layer, "matmul": name, "M × K × N": shape}
                report.add(GEMM_RATE, case, measure(a, b, device))
    report.finish()


if __name__ == "__main__":
    main()
