"""Times an Engram layer's forward pass, backward pass and table update beside plain torch's."""

import dataclasses
import gc
from collections import defaultdict

import torch
from torch import Tensor

from common.kernel_profile import top_kernels
from common.options import argument_parser, chosen_device, chosen_peers
from common.records import OURS, Metric
from common.report import Report
from common.text import add_text_arguments, read_tokens
from common.timing import device_time_us, wall_time_us
from hotops.ngram import Engram, NGramEmbedding, NGramHasher, compress_vocab
from ngram.engram_checks import Reference, draw_hidden
from ngram.engram_contenders import CONTENDERS, Trial
from ngram.summary import ENGRAM_MEMORY, ENGRAM_TIME

PEERS = [name for name in CONTENDERS if not name.startswith(OURS)]
TOLERANCE = 0.05
MIB = 2**20


@dataclasses.dataclass(frozen=True)
class Sizes:
    batch: int
    length: int
    branches: int
    width: int
    head_dim: int
    table_size: int


FULL = Sizes(batch=8, length=4096, branches=4, width=1024, head_dim=64, table_size=646_400)
TINY = Sizes(batch=2, length=64, branches=2, width=64, head_dim=8, table_size=500)


def build_layer(sizes: Sizes, token_map: Tensor, device: str) -> Engram:
    hasher = NGramHasher(token_map=token_map, orders=(2, 3), heads=8, table_size=sizes.table_size)
    placement = {"device": device, "dtype": torch.bfloat16}
    embedding = NGramEmbedding(hasher, sizes.head_dim, **placement)
    layer = Engram(embedding, sizes.width, branches=sizes.branches, **placement)
    torch.nn.init.normal_(layer.conv_weight, std=0.3)  # Zeros would hide errors in the conv.
    return layer


def stored_bytes(tensor: Tensor) -> int:
    return tensor._indices().nbytes + tensor._values().nbytes if tensor.is_sparse else tensor.nbytes


def measure(trial: Trial) -> dict[Metric, dict[str, float]]:
    """Each metric's figures, by the part of the step."""
    times = {
        "whole step": wall_time_us(trial.step, calls=8, rounds=21 if trial.table.is_cuda else 1)
    }
    memory = {
        "table's gradient": stored_bytes(trial.table.grad),
        "table's moments": sum(map(stored_bytes, trial.optimizer.state[trial.table].values())),
    }
    if trial.table.is_cuda:
        times |= {
            "forward": device_time_us(trial.forward, "cuda", repeats=5),
            "backward": device_time_us(trial.backward, "cuda", prepare=trial.forward, repeats=5),
            "table update": device_time_us(trial.update, "cuda", repeats=5),
        }
        memory["peak of a step"] = peak_bytes(trial)
    return {
        ENGRAM_TIME: {part: time / 1e3 for part, time in times.items()},
        ENGRAM_MEMORY: {part: size / MIB for part, size in memory.items()},
    }


def peak_bytes(trial: Trial) -> int:
    """A step's peak memory, including the layer and its moments, but not the inputs."""
    trial.output = trial.hidden.grad = None
    trial.layer.zero_grad()
    held = [*trial.layer.parameters(), *trial.optimizer.state[trial.table].values()]
    others = torch.cuda.memory_allocated() - sum(map(stored_bytes, held))
    torch.cuda.reset_peak_memory_stats()
    trial.step()
    return torch.cuda.max_memory_allocated() - others


def main() -> None:
    parser = argument_parser(__doc__, PEERS)
    add_text_arguments(parser)
    parser.add_argument("--profile", action="store_true", help="list the kernels of hotops's step")
    arguments = parser.parse_args()
    device, sizes = chosen_device(arguments), TINY if arguments.tiny else FULL
    tokens, tokenizer = read_tokens(arguments, sizes.length)

    torch.manual_seed(0)
    windows = tokens.unfold(0, sizes.length, 1)
    ids = windows[torch.randint(len(windows), (sizes.batch,))].to(device, torch.int64)
    token_map = compress_vocab(tokenizer)
    layer = build_layer(sizes, token_map, device)
    hidden = draw_hidden(layer, ids)
    inputs = (layer, hidden, ids, torch.randn_like(hidden))
    reference = Reference(*inputs)

    rows: dict[tuple[Metric, str], dict[str, float]] = defaultdict(dict)
    wrong = []
    for name in [
        *(name for name in CONTENDERS if name not in PEERS),
        *chosen_peers(arguments, PEERS),
    ]:
        trial = Trial(CONTENDERS[name], *inputs)
        errors = reference.errors(trial, CONTENDERS[name].rowwise)
        worst = max(errors, key=errors.__getitem__)
        print(f"{name}: the largest error is {errors[worst]:.2%}, in {worst}", flush=True)
        if errors[worst] > TOLERANCE:
            wrong.append(name)
            continue
        for metric, parts in measure(trial).items():
            cells = ", ".join(f"{part} {value:.2f}" for part, value in parts.items())
            print(f"  {metric.unit}: {cells}", flush=True)
            for part, value in parts.items():
                rows[metric, part][name] = value
        if arguments.profile and name == OURS:
            print(top_kernels(trial.step, device))
        del trial
        gc.collect()

    report = Report("engram", arguments.out, device, PEERS)
    for (metric, part), results in rows.items():
        report.add(metric, {"part": part}, results)
    report.finish()
    if wrong:
        raise SystemExit(f"Not timed, as they differ from float32: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
