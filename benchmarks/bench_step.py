"""Times a whole training step of transformers' models: hotops.patch beside its peers.

The step is a forward and backward pass under bfloat16 autocast, then fused AdamW.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence

import torch

from common.options import argument_parser, chosen_device, chosen_peers
from common.records import OURS, Failure
from common.report import Report
from training.contenders import CONTENDERS
from training.models import Setup, gpt2, llama
from training.summary import PEAK_MEMORY, STEP_TIME
from training.trial import StepResult, TrialProcess

PEERS = [name for name in CONTENDERS if name != OURS]
SETUPS = {
    "gpt2": Setup("gpt2", gpt2(layers=12, width=768), 16, 1024),
    "llama": Setup(
        "llama", llama(layers=16, width=2048, vocab_size=128256), 4, 2048, torch.bfloat16
    ),
}
TINY_SETUPS = {
    "gpt2": Setup("gpt2", gpt2(layers=1, width=64), 2, 8),
    "llama": Setup("llama", llama(layers=1, width=256, vocab_size=999), 2, 8, torch.bfloat16),
}
# For --families: other architectures, with Llama 1B's sizes.
FAMILY_OPTIONS = {"glm4": {"head_dim": 64}, "granite": {}, "olmo2": {}, "smollm3": {}}
FAMILY_PEERS = ["eager", "liger", "liger-tuned"]

# A model's name and a contender's.
Key = tuple[str, str]


class Trials:
    """A process for each model and contender. They compile in parallel, and are timed in turn."""

    def __init__(self, setups: Mapping[str, Setup], contenders: Sequence[str], device: str) -> None:
        self._running = {
            (model, contender): TrialProcess(setup, contender, device)
            for model, setup in setups.items()
            for contender in contenders
        }
        self.results: dict[Key, StepResult | Failure] = {}

    def warm_up(self) -> None:
        # GPU memory has room for all the compiling contenders and one other at a time.
        compiling = [key for key in self._running if key[1].startswith("compile")]
        for key in compiling:
            self._running[key].start("warm_up")
        for key in [key for key in self._running if key not in compiling]:
            with self._process(key) as process:
                process.start("warm_up")
                process.wait()
        for key in compiling:
            with self._process(key) as process:
                process.wait()

    def measure(self, *, profile: bool) -> None:
        for key in list(self._running):
            with self._process(key) as process:
                process.start("measure")
                self._record(key, process.wait())
                if profile and key[1] == OURS:
                    process.start("profile")
                    print(process.wait(), flush=True)
                process.start("release_memory")
                process.wait()

    def _record(self, key: Key, result: StepResult) -> None:
        losses = f"loss {result.first_loss:.3f} to {result.last_loss:.3f}"
        print(
            f"{' '.join(key)}: {result.step_ms:.1f} ms, {result.peak_gib:.2f} GiB, {losses}, "
            f"first pass {result.first_pass_seconds:.1f} s",
            flush=True,
        )
        # Every step sees the same batch, so its loss must fall.
        learns = result.last_loss < result.first_loss
        self.results[key] = result if learns else Failure("wrong", losses)

    @contextlib.contextmanager
    def _process(self, key: Key) -> Iterator[TrialProcess]:
        """If the block fails, records the failure and ends the process to free its memory."""
        try:
            yield self._running[key]
        except Exception as error:
            self.results.setdefault(key, Failure.of(error))
            # The cause is the other process's traceback.
            print(f"{' '.join(key)} failed: {str(error.__cause__ or error)[-900:]}", flush=True)
            self._running.pop(key).close()


def as_family(setup: Setup, family: str) -> Setup:
    config = {**setup.config, **FAMILY_OPTIONS[family], "pad_token_id": None}
    return dataclasses.replace(setup, family=family, config=config)


def main() -> int:
    parser = argument_parser(__doc__, PEERS)
    add = parser.add_argument
    add("--models", nargs="+", choices=SETUPS, default=list(SETUPS))
    add("--families", action="store_true", help="time other architectures, without compilation")
    add("--profile", action="store_true", help="list the patched step's top kernels")
    arguments = parser.parse_args()
    device = chosen_device(arguments)
    sizes = TINY_SETUPS if arguments.tiny else SETUPS
    setups = {name: sizes[name] for name in arguments.models}
    peers = chosen_peers(arguments, PEERS)
    if arguments.families:
        setups = {family: as_family(sizes["llama"], family) for family in FAMILY_OPTIONS}
        peers = [peer for peer in peers if peer in FAMILY_PEERS]
    contenders = [OURS, *peers]

    trials = Trials(setups, contenders, device)
    report = Report("families" if arguments.families else "step", arguments.out, device, PEERS)
    trials.warm_up()
    trials.measure(profile=arguments.profile)

    for metric, field in (STEP_TIME, "step_ms"), (PEAK_MEMORY, "peak_gib"):
        for model in setups:
            results = {name: trials.results[model, name] for name in contenders}
            row = {
                k: x if isinstance(x, Failure) else getattr(x, field) for k, x in results.items()
            }
            report.add(metric, {"model": model}, row)
    report.finish()
    return int(any(isinstance(trials.results[model, OURS], Failure) for model in setups))


if __name__ == "__main__":
    sys.exit(main())
