"""Times an Engram layer's forward pass, backward pass and table update beside plain torch's."""

import dataclasses
import gc
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

import hotops
from common.kernel_profile import top_kernels
from common.report import Report, argument_parser, require_gpu
from common.tables import OURS
from common.text import load_inputs, read_text
from common.timing import device_time_us, wall_times_us
from hotops.ngram import Engram, NGramEmbedding, NGramHasher, compress_vocab
from ngram.engram_checks import Reference, draw_hidden
from ngram.engram_contenders import CONTENDERS, Trial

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

# By table and unit, then by case.
Measurements = dict[tuple[str, str], dict[str, float]]


def build_layer(sizes: Sizes, token_map: Tensor, device: str) -> Engram:
    hasher = NGramHasher(token_map=token_map, orders=(2, 3), heads=8, table_size=sizes.table_size)
    placement = {"device": device, "dtype": torch.bfloat16}
    embedding = NGramEmbedding(hasher, sizes.head_dim, **placement)
    layer = Engram(embedding, sizes.width, branches=sizes.branches, **placement)
    torch.nn.init.normal_(layer.conv_weight, std=0.3)  # At zero, it would go unchecked.
    return layer


def stored_bytes(tensor: Tensor) -> int:
    return tensor._indices().nbytes + tensor._values().nbytes if tensor.is_sparse else tensor.nbytes


def measure(trial: Trial) -> Measurements:
    times = {"whole step, wall": wall_times_us({"": trial.step}, calls=8, rounds=21)[""]}
    memory = {
        "table's gradient": stored_bytes(trial.table.grad),
        "table's moments": sum(map(stored_bytes, trial.optimizer.state[trial.table].values())),
    }
    if trial.table.is_cuda:
        times |= {
            "forward": device_time_us(trial.forward, repeats=5),
            "backward": device_time_us(trial.backward, prepare=trial.forward, repeats=5),
            "table update": device_time_us(trial.update, repeats=5),
        }
        memory["peak of a step"] = peak_bytes(trial)
    return {
        ("Engram time", "ms"): {case: time / 1e3 for case, time in times.items()},
        ("Engram memory", "MiB"): {case: size / MIB for case, size in memory.items()},
    }


def peak_bytes(trial: Trial) -> int:
    """A step's most memory, with the layer and its moments, and without the inputs."""
    trial.output = trial.hidden.grad = None
    trial.layer.zero_grad()
    held = [*trial.layer.parameters(), *trial.optimizer.state[trial.table].values()]
    others = torch.cuda.memory_allocated() - sum(map(stored_bytes, held))
    torch.cuda.reset_peak_memory_stats()
    trial.step()
    return torch.cuda.max_memory_allocated() - others


def main() -> None:
    parser = argument_parser(__doc__)
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 file, plain or .xz")
    add("tokenizer", type=Path, help="a tokenizer.json, plain or .xz")
    add("--peers", nargs="*", choices=PEERS, default=PEERS)
    add("--profile", action="store_true", help="list the kernels of our step")
    add("--tiny", action="store_true", help="a dry run on the CPU, with a tiny layer")
    arguments = parser.parse_args()
    if not arguments.tiny:
        require_gpu()
    sizes, device = (TINY, "cpu") if arguments.tiny else (FULL, "cuda")
    tokens, _ = load_inputs(parser, arguments.text, arguments.tokenizer)
    if len(tokens) < sizes.length:
        parser.error(f"{arguments.text} has {len(tokens)} tokens, and needs {sizes.length}")

    torch.manual_seed(0)
    windows = tokens.unfold(0, sizes.length, 1)
    ids = windows[torch.randint(len(windows), (sizes.batch,))].to(device, torch.int64)
    token_map = compress_vocab(hotops.Tokenizer(read_text(arguments.tokenizer)))
    layer = build_layer(sizes, token_map, device)
    hidden = draw_hidden(layer, ids)
    inputs = (layer, hidden, ids, torch.randn_like(hidden))
    reference = Reference(*inputs)

    rows: dict[tuple[str, str, str], dict[str, float]] = defaultdict(dict)
    wrong = []
    for name in [*(name for name in CONTENDERS if name not in PEERS), *arguments.peers]:
        trial = Trial(CONTENDERS[name], *inputs)
        errors = reference.errors(trial, CONTENDERS[name].rowwise)
        worst = max(errors, key=errors.__getitem__)
        print(f"{name}: the largest error is {errors[worst]:.2%}, in {worst}", flush=True)
        if errors[worst] > TOLERANCE:
            wrong.append(name)
            continue
        for (table, unit), cases in measure(trial).items():
            cells = ", ".join(f"{case} {value:.2f}" for case, value in cases.items())
            print(f"  {unit}: {cells}", flush=True)
            for case, value in cases.items():
                rows[table, unit, case][name] = value
        if arguments.profile and name == OURS:
            print(top_kernels(trial.step, device))
        del trial
        gc.collect()

    report = Report("engram", arguments.out)
    for (table, unit, case), results in rows.items():
        report.add(table, case, results, unit=unit)
    report.finish()
    if wrong:
        raise SystemExit(f"Not timed, as they differ from float32: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
