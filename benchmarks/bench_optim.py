"""Times AdamW with and without clipping, beside torch's fused AdamW and clip_grad_norm_."""

import itertools
import statistics
import time

import torch
from torch import Tensor, nn

import hotops.optim
from common.options import argument_parser, chosen_device
from common.records import CEILING, OURS, Columns
from common.report import Report
from common.timing import Call, device_time_us, memory_ceiling_us
from optim.summary import GPU_TIME, HOST_TIME, PEER

Shape = tuple[int, ...]


def projections(width: int, inner: int, queries: int, keys: int) -> list[Shape]:
    attention = [(queries, width), (keys, width), (keys, width), (width, queries)]
    return [*attention, (inner, width), (inner, width), (width, inner)]


LLAMA_LAYER = projections(2048, 8192, 2048, 512)
QWEN_LAYER = [*projections(1024, 3072, 2048, 1024), (128,), (128,), (1024,), (1024,)]
LLAMA = [(128256, 2048), *[*LLAMA_LAYER, (2048,), (2048,)] * 16, (2048,)]
QWEN = [(151936, 1024), *QWEN_LAYER * 28, (1024,)]
LORA = [shape for rows, columns in LLAMA_LAYER * 16 for shape in [(16, columns), (rows, 16)]]
MODELS = [
    ("Llama 1B", LLAMA, "bfloat16"),
    ("Qwen3 0.6B", QWEN, "bfloat16"),
    ("Qwen3 0.6B", QWEN, "float32"),
    ("Llama 1B, LoRA rank 16", LORA, "float32"),
]
TINY_MODELS = [("tiny", projections(8, 16, 8, 4), "bfloat16")]


def make_step(name: str, params: list[Tensor], clips: bool) -> tuple[Call, Call]:
    """A contender's step and its zero_grad."""
    if name == OURS:
        ours = hotops.optim.AdamW(params, max_grad_norm=1.0 if clips else None)
        return ours.step, ours.zero_grad
    theirs = torch.optim.AdamW(params, fused=True, capturable=params[0].is_cuda)

    def step() -> None:
        if clips:
            nn.utils.clip_grad_norm_(params, 1.0)
        theirs.step()

    return step, theirs.zero_grad


def check_first_step(grads: list[Tensor]) -> None:
    """It moves each weight by the learning rate, against its gradient."""
    params = [torch.zeros_like(x, requires_grad=True) for x in grads]
    torch.autograd.backward(params, grads)
    hotops.optim.AdamW(params, lr=1.0, eps=1e-20, max_grad_norm=1.0).step()
    for parameter, gradient in zip(params, grads, strict=True):
        torch.testing.assert_close(parameter, -gradient.sign())


def gpu_ms(step: Call, device: str) -> float:
    """In a CUDA graph, so that no contender waits for the host."""
    step()
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        step = graph.replay
    return device_time_us(step, device, repeats=7) / 1e3


def host_ms(step: Call, zero_grad: Call, params: list[Tensor], grads: list[Tensor]) -> float:
    times = []
    for _ in range(15):
        zero_grad()
        torch.autograd.backward(params, grads)
        start = time.perf_counter()
        step()
        zero_grad()
        times.append(time.perf_counter() - start)
        if params[0].is_cuda:
            torch.cuda.synchronize()
    return 1e3 * statistics.median(times)


def main() -> None:
    arguments = argument_parser(__doc__).parse_args()
    device = chosen_device(arguments)
    report = Report("optim", arguments.out, device, [PEER])
    models = TINY_MODELS if arguments.tiny else MODELS
    for (model, shapes, dtype), clips in itertools.product(models, (True, False)):
        torch.manual_seed(0)
        grads = [torch.randn(x, dtype=getattr(torch, dtype), device=device) for x in shapes]
        if clips:
            check_first_step(grads)
        params = [torch.randn_like(x).requires_grad_() for x in grads]
        # The update reads four values and writes three. Clipping reads the gradient once more.
        moved = (8 if clips else 7) * sum(p.nbytes for p in params)
        gpu, host = {}, {}
        for name in (OURS, PEER):
            step, zero_grad = make_step(name, params, clips)
            host[name] = host_ms(step, zero_grad, params, grads)
            torch.autograd.backward(params, grads)
            gpu[name] = gpu_ms(step, device)
        case: Columns = {"model": model, "dtype": dtype, "tensors": len(shapes), "clipping": clips}
        report.add(GPU_TIME, case, {**gpu, CEILING: memory_ceiling_us(moved, device) / 1e3})
        report.add(HOST_TIME, case, {**host})
    report.finish()


if __name__ == "__main__":
    main()
