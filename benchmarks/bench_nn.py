"""Times hotops.nn's ops in bfloat16 beside their peers and the hardware's ceiling."""

import math
import sys
from collections.abc import Sequence

from harness import (
    ceiling_us,
    device_time_us,
    device_times_in_turns_us,
    extra_peak_mib,
    product_rate,
    wall_times_us,
)
from nn_precompile import precompile
from nn_trial import PEERS, Trial, WrongResultError, contenders_of
from nn_workloads import BACKWARD, BOTH, DTYPE, FORWARD, SMALL_CALL, WORKLOADS, Shape, Workload
from report import CEILING, OURS, Report, argument_parser

# By contender: a trial that passed its check, or the reason why there is none.
Entries = dict[str, Trial | str]


def enter(workload: Workload, shape: Shape, contender: str) -> Trial | str:
    try:
        trial = Trial(workload, shape, contender)
        trial.check()
    except WrongResultError as error:
        return f"wrong: {error}"
    except ModuleNotFoundError as error:
        return f"missing: {error}"
    except Exception as error:
        return f"refuses: {error!r:.500}"
    return trial


def phase_time_us(trial: Trial, phase: str) -> float:
    if phase == FORWARD:
        return device_time_us(trial.forward)
    if phase == BACKWARD:
        return device_time_us(trial.backward, prepare=trial.prepare_backward)
    return device_time_us(trial.forward_and_backward, prepare=trial.refill)


def record_device_times(report: Report, workload: Workload, shape: Shape, entries: Entries) -> None:
    for phase, passes in workload.passes.items():
        times = {name: phase_time_us(trial, phase) for name, trial in passed(entries).items()}
        times[CEILING] = ceiling_us(passes * math.prod(shape) * DTYPE.itemsize)
        report.add(f"{workload.name} {phase}", label(shape), entries | times)


def record_product_times(
    report: Report, workload: Workload, shape: Shape, entries: Entries
) -> None:
    ceiling = 1e6 * workload.products * 2 * math.prod(shape) / product_rate()
    times = device_times_in_turns_us(
        {name: trial.forward_and_backward for name, trial in passed(entries).items()}
    )
    report.add(f"{workload.name} {BOTH}", label(shape), entries | times | {CEILING: ceiling})


def record_memory(report: Report, workload: Workload, shape: Shape, entries: Entries) -> None:
    peaks = {
        name: extra_peak_mib(trial.forward_and_backward) for name, trial in passed(entries).items()
    }
    report.add(f"{workload.name} extra memory", label(shape), entries | peaks, unit="MiB")


def record_wall_times(report: Report, workload: Workload, shape: Shape, entries: Entries) -> None:
    trials = passed(entries).items()
    phases = {
        FORWARD: {name: trial.forward for name, trial in trials},
        BOTH: {name: trial.forward_and_backward for name, trial in trials},
    }
    for phase, calls in phases.items():
        times = wall_times_us(calls, rounds=15)
        report.add(f"{workload.name} wall time", f"{label(shape)} {phase}", entries | times)


def passed(entries: Entries) -> dict[str, Trial]:
    return {name: entry for name, entry in entries.items() if isinstance(entry, Trial)}


def label(shape: Shape) -> str:
    return " × ".join(map(str, shape))


def run_case(report: Report, workload: Workload, shape: Shape, peers: Sequence[str]) -> bool:
    """Records one shape's rows, and returns whether hotops passed its check."""
    print(workload.name, label(shape), flush=True)
    entries = {name: enter(workload, shape, name) for name in contenders_of(workload, peers)}
    for name, entry in entries.items():
        if isinstance(entry, str):
            print(f"  {name} {entry}", flush=True)

    if workload is SMALL_CALL:
        record_wall_times(report, workload, shape, entries)
    elif workload.products:
        record_product_times(report, workload, shape, entries)
    else:
        record_device_times(report, workload, shape, entries)
    if workload.loss_scale == 1:
        record_memory(report, workload, shape, entries)
    return OURS in passed(entries)


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="the ops to time"
    )
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=[*PEERS, "none"],
        default=list(PEERS),
        help="the peers to time beside hotops",
    )
    arguments = parser.parse_args()
    peers = [peer for peer in PEERS if peer in arguments.peers]
    cases = [
        (workload, shape)
        for workload in map(WORKLOADS.get, arguments.only)
        for shape in workload.shapes
    ]

    precompile([(*case, name) for case in cases for name in contenders_of(case[0], peers)])
    report = Report("nn", arguments.out)
    checks = [run_case(report, workload, shape, peers) for workload, shape in cases]
    report.finish()
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
