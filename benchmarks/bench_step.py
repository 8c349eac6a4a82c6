"""Times a whole training step of transformers' models: hotops.patch beside its peers.

The step is a forward and backward pass under bfloat16 autocast, then fused AdamW.
"""

import argparse
import contextlib
import sys
from collections.abc import Iterator

import torch

from common.report import Report, argument_parser, require_gpu
from common.tables import OURS
from training.contenders import CONTENDERS
from training.models import Setup, gpt2, llama
from training.trial import Measurement, TrialProcess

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

# A model's name and a contender's.
Entry = tuple[str, str]


class Race:
    """All entries build and compile at once, and are then timed one at a time."""

    def __init__(self, entries: list[Entry], arguments: argparse.Namespace) -> None:
        setups, device = (TINY_SETUPS, "cpu") if arguments.tiny else (SETUPS, "cuda")
        self._running = {
            (model, contender): TrialProcess(setups[model], contender, device)
            for model, contender in entries
        }
        # A measurement, or the reason why there is none.
        self.results: dict[Entry, Measurement | str] = {}

    def warm_up(self) -> None:
        # The GPU has room for the compilers' passes and one other.
        compiling = [entry for entry in self._running if entry[1].startswith("compile")]
        for entry in compiling:
            self._running[entry].start("warm_up")
        for entry in [entry for entry in self._running if entry not in compiling]:
            with self._turn_of(entry) as process:
                process.start("warm_up")
                process.wait()
        for entry in compiling:
            with self._turn_of(entry) as process:
                process.wait()

    def measure(self, *, profile: bool) -> None:
        for entry in list(self._running):
            with self._turn_of(entry) as process:
                process.start("measure")
                self._record(entry, process.wait())
                if profile and entry[1] == OURS:
                    process.start("profile")
                    print(process.wait(), flush=True)
                process.start("release_memory")
                process.wait()

    def _record(self, entry: Entry, result: Measurement) -> None:
        losses = f"loss {result.first_loss:.3f} to {result.last_loss:.3f}"
        print(
            f"{' '.join(entry)}: {result.step_ms:.1f} ms, {result.peak_gib:.2f} GiB, {losses}, "
            f"first pass {result.first_pass_seconds:.1f} s",
            flush=True,
        )
        # Every step sees the same batch, so its loss must fall.
        self.results[entry] = result if result.last_loss < result.first_loss else f"wrong: {losses}"

    @contextlib.contextmanager
    def _turn_of(self, entry: Entry) -> Iterator[TrialProcess]:
        """An entry that fails is recorded and leaves the race, with its memory."""
        try:
            yield self._running[entry]
        except Exception as error:
            kind = "missing" if isinstance(error, ModuleNotFoundError) else "fails"
            self.results.setdefault(entry, f"{kind}: {error!r:.500}")
            # The cause is the other process's traceback.
            print(f"{' '.join(entry)} {kind}: {str(error.__cause__ or error)[-900:]}", flush=True)
            self._running.pop(entry).close()


def main() -> int:
    parser = argument_parser(__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=SETUPS, default=list(SETUPS))
    add("--peers", nargs="*", choices=[*PEERS, "none"], default=PEERS, help="default: all")
    add("--profile", action="store_true", help="list the patched step's top kernels")
    add("--tiny", action="store_true", help="a dry run on the CPU, with tiny models")
    arguments = parser.parse_args()
    if not arguments.tiny:
        require_gpu()
    models = [model for model in SETUPS if model in arguments.models]
    contenders = [OURS, *(peer for peer in PEERS if peer in arguments.peers)]

    race = Race([(model, name) for model in models for name in contenders], arguments)
    report = Report("step", arguments.out)
    race.warm_up()
    race.measure(profile=arguments.profile)

    for table, field, unit in (("step", "step_ms", "ms"), ("peak memory", "peak_gib", "GiB")):
        for model in models:
            results = {name: race.results[model, name] for name in contenders}
            row = {
                name: result if isinstance(result, str) else getattr(result, field)
                for name, result in results.items()
            }
            report.add(table, model, row, unit=unit)
    report.finish()
    return 0 if all(isinstance(race.results[model, OURS], Measurement) for model in models) else 1


if __name__ == "__main__":
    sys.exit(main())
