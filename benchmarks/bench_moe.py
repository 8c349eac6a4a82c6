"""Times a mixture's experts, forward and backward, beside transformers' grouped ones and Liger.

With --portable it times the kernels for float32 and for other GPUs than Hopper.
"""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import AutoConfig
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import hotops
from common.kernel_profile import top_kernels
from common.options import argument_parser, chosen_device, chosen_peers
from common.records import OURS, Failure, Metric, Results
from common.report import Report
from common.timing import extra_peak_mib, sustained_times_us
from gemm.summary import PEAK, RATE, RATE_ALONE, SAVED, TIME
from hotops import _C

PEERS = ["transformers", "liger"]
# transformers sums a bias's gradient in bfloat16, which alone is off by 4%.
TOLERANCE, BIAS_TOLERANCE = 0.02, 0.06
# The peers draw less power, which leaves the GPU a higher clock for the turn after theirs.
ALONE_TURN_US = 100_000

PORTABLE_DTYPES = {"float32": torch.float32, "TF32": torch.float32, "float16": torch.float16}

# From the input, the expert ids and the routing weights to the output.
Forward = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclasses.dataclass(frozen=True)
class Shape:
    model_type: str
    cls: type[nn.Module]
    experts: int
    choices: int
    hidden: int
    intermediate: int
    tokens: int = 8192

    @property
    def flops(self) -> int:
        """Three projections, each with one matmul forward and two backward."""
        return 18 * self.tokens * self.choices * self.hidden * self.intermediate


SHAPES = {
    "Qwen3-30B-A3B": Shape("qwen3_moe", Qwen3MoeExperts, 128, 8, 2048, 768),
    "gpt-oss-20b": Shape("gpt_oss", GptOssExperts, 32, 4, 2880, 2880),
    "Mixtral-8x7B": Shape("mixtral", MixtralExperts, 8, 2, 4096, 14336),
}


def build_experts(shape: Shape, device: str, dtype: torch.dtype) -> nn.Module:
    config = AutoConfig.for_model(
        shape.model_type,
        num_local_experts=shape.experts,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        moe_intermediate_size=shape.intermediate,
        # transformers' default, which trains on its grouped matmuls.
        experts_implementation="auto" if "auto" in ALL_EXPERTS_FUNCTIONS else "grouped_mm",
    )
    with torch.device("meta"):
        experts = shape.cls(config).to(dtype)
    for parameter in experts.to_empty(device=device).parameters():
        nn.init.normal_(parameter, std=0.02)
    return experts


def contender(name: str, experts: nn.Module) -> Forward | Failure:
    """All of them share the parameters of `experts`."""
    if name == "transformers":
        return experts
    if name == OURS:
        patched = copy.deepcopy(experts, {id(p): p for p in experts.parameters()})
        report = hotops.patch(patched)
        return patched if "" in report.swapped else Failure("fails", str(report))
    if experts.has_bias:
        return Failure("unsupported", "its experts have no biases and no clamp")
    from liger_kernel.transformers.swiglu import LigerExperts

    return functools.partial(LigerExperts.forward, experts)


class Trial:
    def __init__(self, shape: Shape, device: str, dtype: torch.dtype) -> None:
        torch.manual_seed(0)
        self.experts = build_experts(shape, device, dtype)
        x, self.upstream = torch.randn(2, shape.tokens, shape.hidden, device=device).to(dtype)
        logits, ids = torch.randn(shape.tokens, shape.experts, device=device).topk(shape.choices)
        weights = logits.softmax(-1).to(dtype)
        self.inputs = x.clone().requires_grad_(), ids, weights.requires_grad_()
        self.trained = [self.inputs[0], weights, *self.experts.parameters()]

    def step(self, forward: Forward) -> list[Tensor]:
        output = forward(*self.inputs)
        return [output.detach(), *torch.autograd.grad(output, self.trained, self.upstream)]

    def agrees(self, forward: Forward) -> bool:
        """With transformers, in the output and each gradient."""
        names = ["output", "input", "weights", *dict(self.experts.named_parameters())]
        norm = functools.partial(torch.linalg.vector_norm, dtype=torch.float32)
        return all(
            norm(ours - theirs) < (BIAS_TOLERANCE if "bias" in name else TOLERANCE) * norm(theirs)
            for name, ours, theirs in zip(
                names, self.step(forward), self.step(self.experts), strict=True
            )
        )

    def saved_mib(self, forward: Forward) -> float:
        """What autograd keeps besides the inputs and the parameters."""
        sizes = {}

        def note(tensor: Tensor) -> None:
            storages.append(tensor.untyped_storage())  # Alive, so that no address is used twice.
            sizes[storages[-1].data_ptr()] = storages[-1].nbytes()

        storages: list[torch.UntypedStorage] = []
        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
            forward(*self.inputs)
        for tensor in (*self.inputs, *self.trained):
            sizes.pop(tensor.untyped_storage().data_ptr(), None)
        return sum(sizes.values()) / 2**20


def measure(trial: Trial, names: list[str], flops: int, device: str) -> dict[Metric, Results]:
    forwards: dict[str, Forward] = {}
    failures: dict[str, Failure] = {}
    for name in names:
        try:
            found = contender(name, trial.experts)
            if not isinstance(found, Failure) and not trial.agrees(found):
                found = Failure("wrong", "it differs from transformers")
        except Exception as error:
            found = Failure.of(error)
        (failures if isinstance(found, Failure) else forwards)[name] = found
    steps = {name: functools.partial(trial.step, forward) for name, forward in forwards.items()}
    times = sustained_times_us(steps, device)
    figures = {
        TIME: {name: time / 1e3 for name, time in times.items()},
        RATE: {name: flops / time / 1e6 for name, time in times.items()},
        SAVED: {name: trial.saved_mib(forward) for name, forward in forwards.items()},
    }
    if device == "cuda":
        figures[PEAK] = {name: extra_peak_mib(step) for name, step in steps.items()}
    figures = {metric: {**results, **failures} for metric, results in figures.items()}
    if OURS in steps and not _C.portable_only():
        alone = sustained_times_us({OURS: steps[OURS]}, device, turn_us=ALONE_TURN_US)[OURS]
        figures[RATE_ALONE] = {OURS: flops / alone / 1e6}
    return figures


def main() -> None:
    parser = argument_parser(__doc__, PEERS)
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--profile", action="store_true", help="list the kernels of hotops's step")
    parser.add_argument("--portable", action="store_true", help="time the portable kernels")
    arguments = parser.parse_args()
    peers = ["transformers"] if arguments.portable else PEERS
    device, names = chosen_device(arguments), [OURS, *chosen_peers(arguments, peers)]
    report = Report("moe_portable" if arguments.portable else "moe", arguments.out, device, peers)
    dtypes = PORTABLE_DTYPES if arguments.portable else {"bfloat16": torch.bfloat16}
    _C.set_portable_only(arguments.portable)
    for model, precision in itertools.product(arguments.only, dtypes):
        shape = SHAPES[model]
        if arguments.tiny:
            shape = dataclasses.replace(shape, experts=8, hidden=32, intermediate=16, tokens=24)
        case = {"model": model, "tokens": shape.tokens}
        case |= {"precision": precision} if arguments.portable else {}
        torch.backends.cuda.matmul.allow_tf32 = precision == "TF32"
        with report.section(f"{model} in {precision}"):
            trial = Trial(shape, device, dtypes[precision])
            for metric, results in measure(trial, names, shape.flops, device).items():
                report.add(metric, case, results)
            if arguments.profile:
                ours = contender(OURS, trial.experts)
                print(top_kernels(functools.partial(trial.step, ours), device))
            del trial
    report.finish()


if __name__ == "__main__":
    main()
