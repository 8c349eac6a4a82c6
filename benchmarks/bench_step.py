"""Times whole training steps of transformers' models: hotops.patch beside its peers.

A step is a forward and backward pass under bfloat16 autocast, clipping to norm 1, and AdamW.
"""

import argparse
import contextlib
import sys
from collections.abc import Mapping, Sequence

import torch

from common.kernel_profile import largest
from common.options import argument_parser, chosen_device
from common.records import OURS, Failure
from common.report import Report
from training import summary
from training.contenders import CONTENDERS
from training.kernel_kinds import IDLE, split_ms
from training.summary import EAGER, LIGER, LIGER_VARLEN
from training.trial import StepResult
from training.workers import Workers, precompile_liger
from training.workloads import FAMILIES, WORKLOADS, Workload

PEERS = [name for name in CONTENDERS if not name.startswith(OURS)]
DEFAULT_CONTENDERS = [name for name, contender in CONTENDERS.items() if not contender.fp8]
TINY_CONTENDERS = [OURS, EAGER]
# How far a first loss may be from the reference's, in nats: by rounding, and by noise or FP8.
ROUNDING, NOISE = 3e-3, 2e-2
# With the GPU idle for this share of a step, --profile also lists the host's costs.
HOST_BOUND = 0.15

Outcomes = dict[str, StepResult | Failure]


def measure(
    workers: Workers, workload: Workload, contenders: Sequence[str], arguments: argparse.Namespace
) -> Outcomes:
    outcomes: Outcomes = {}
    for start in range(0, len(contenders), workload.contenders_at_once):
        workers.warm_up(workload, contenders[start : start + workload.contenders_at_once])
        if not arguments.compile_only:
            group = workers.measure(arguments.rounds)
            outcomes |= group
            print_details(workers, finished(group), profile=arguments.profile)
        workers.free_memory()
    return {name: outcomes[name] for name in contenders if name in outcomes}


def finished(outcomes: Outcomes) -> dict[str, StepResult]:
    return {name: x for name, x in outcomes.items() if isinstance(x, StepResult)}


def print_details(workers: Workers, results: Mapping[str, StepResult], *, profile: bool) -> None:
    for name, result in results.items():
        times = " ".join(f"{time:.1f}" for time in result.times_ms)
        print(f"{name}: {times} ms, loss {result.first_loss:.4f} to {result.last_loss:.4f}")
    ours = [name for name in results if name not in PEERS]
    if profile and ours:
        name, result = ours[-1], results[ours[-1]]
        print(f"{name} on the GPU:\n{largest(result.kernels)}")
        if split_ms(result.kernels, result.step_ms)[IDLE] > HOST_BOUND * result.step_ms:
            print(workers.host_costs(name))


def loss_gaps(results: Mapping[str, StepResult]) -> dict[str, float]:
    """Each first loss's distance from that of the plainest contender."""
    reference = next((results[x] for x in (EAGER, LIGER, *results) if x in results), None)
    return {name: abs(x.first_loss - reference.first_loss) for name, x in results.items()}


def checked_times(outcomes: Outcomes, workload: Workload) -> dict[str, float | Failure]:
    """A time counts if the first loss is right and the loss falls, as it must on one batch."""
    results, times = finished(outcomes), dict(outcomes)
    for name, gap in loss_gaps(results).items():
        result = results[name]
        tolerance = NOISE if workload.noisy or CONTENDERS[name].fp8 else ROUNDING
        right = gap <= tolerance and result.last_loss < result.first_loss
        losses = f"loss {result.first_loss:.4f} to {result.last_loss:.4f}, the first {gap:.4f} off"
        times[name] = result.step_ms if right else Failure("wrong", losses)
    return times


def add_rows(report: Report, name: str, workload: Workload, outcomes: Outcomes) -> None:
    case, results = {"workload": name}, finished(outcomes)
    report.add(summary.STEP_TIME, case, checked_times(outcomes, workload))
    report.add(summary.PEAK_MEMORY, case, outcomes | {k: x.peak_gib for k, x in results.items()})
    report.add(summary.FIRST_LOSS_GAP, case, loss_gaps(results), compared=False)
    last_losses = {contender: x.last_loss for contender, x in results.items()}
    report.add(summary.LAST_LOSS, case, last_losses, compared=False)
    for contender, x in results.items():
        split = split_ms(x.kernels, x.step_ms)
        report.add(summary.GPU_TIME, {**case, "contender": contender}, split)


def parse_arguments() -> argparse.Namespace:
    parser = argument_parser(__doc__)
    add = parser.add_argument
    choice = parser.add_mutually_exclusive_group().add_argument
    choice("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    choice("--families", action="store_true", help="time other architectures at Llama 1B's sizes")
    add("--contenders", nargs="+", choices=CONTENDERS, help="default: all but those in FP8")
    add("--rounds", type=int, default=2, help="how many turns each contender takes")
    add("--profile", action="store_true", help="list hotops's top kernels and host costs")
    add("--compile-only", action="store_true", help="fill the compilers' caches, and time nothing")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, but is {arguments.rounds}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    device = chosen_device(arguments)
    workloads = FAMILIES if arguments.families else {x: WORKLOADS[x] for x in arguments.workloads}
    if arguments.tiny:
        workloads = {name: workload.tiny() for name, workload in workloads.items()}
    chosen = arguments.contenders or (TINY_CONTENDERS if arguments.tiny else DEFAULT_CONTENDERS)
    contenders = [x for x in CONTENDERS if x in chosen and any(map(CONTENDERS[x].runs, workloads))]
    if not contenders:
        raise SystemExit("none of these contenders takes part in these workloads")

    with contextlib.closing(Workers(contenders, device)) as workers:
        with contextlib.ExitStack() as start_up:
            if {LIGER, LIGER_VARLEN} & set(contenders):
                start_up.enter_context(precompile_liger(list(workloads.values()), device))
            # Measures the memory bandwidth, while the other processes are still importing.
            name = "families" if arguments.families else "step"
            report = Report(name, arguments.out, device, PEERS)
            torch.cuda.empty_cache()
        # Once the profiler has run in a process, it slows every launch there a little.
        for name in sorted(workloads, key=lambda name: name != "small"):
            with report.section(name):
                print(f"\n== {name}", flush=True)
                running = [x for x in contenders if CONTENDERS[x].runs(name)]
                if outcomes := measure(workers, workloads[name], running, arguments):
                    add_rows(report, name, workloads[name], outcomes)
    report.finish(summary.plot_steps)
    times = report.record.find(summary.STEP_TIME)
    failed = {x for row in times.rows for x in row.results.keys() - row.numbers} if times else set()
    return int(bool(failed.difference(PEERS)))


if __name__ == "__main__":
    sys.exit(main())
