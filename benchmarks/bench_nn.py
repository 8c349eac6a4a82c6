"""Times hotops.nn's ops beside their peers and the hardware's ceiling."""

import sys
from collections.abc import Sequence

from common.report import Report, argument_parser, require_gpu
from common.tables import CEILING, OURS
from common.timing import (
    ceiling_us,
    device_time_us,
    device_times_in_turns_us,
    extra_peak_mib,
    product_rate,
    wall_times_us,
)
from nn.cases import DTYPES, Case, cases_of
from nn.precompile import precompile
from nn.trial import PEERS, Trial, WrongResultError, contenders_of
from nn.workloads import BACKWARD, BOTH, FORWARD, SMALL_CALL, WORKLOADS

# By contender: a trial that passed its check, or the reason why there is none.
Entries = dict[str, Trial | str]


def enter(case: Case, contender: str) -> Trial | str:
    try:
        trial = Trial(case, contender)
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


def record_device_times(report: Report, case: Case, entries: Entries) -> None:
    for phase, passes in case.workload.passes.items():
        times = {name: phase_time_us(trial, phase) for name, trial in passed(entries).items()}
        times[CEILING] = ceiling_us(passes * case.elements * case.dtype.itemsize)
        report.add(f"{case.name} {phase}", case.label, entries | times)


def record_product_times(report: Report, case: Case, entries: Entries) -> None:
    ceiling = 1e6 * case.workload.products * 2 * case.elements / product_rate(case.dtype)
    times = device_times_in_turns_us(
        {name: trial.forward_and_backward for name, trial in passed(entries).items()}
    )
    report.add(f"{case.name} {BOTH}", case.label, entries | times | {CEILING: ceiling})


def record_memory(report: Report, case: Case, entries: Entries) -> None:
    peaks = {
        name: extra_peak_mib(trial.forward_and_backward) for name, trial in passed(entries).items()
    }
    report.add(f"{case.name} extra memory", case.label, entries | peaks, unit="MiB")


def record_wall_times(report: Report, case: Case, entries: Entries) -> None:
    trials = passed(entries).items()
    phases = {
        FORWARD: {name: trial.forward for name, trial in trials},
        BOTH: {name: trial.forward_and_backward for name, trial in trials},
    }
    for phase, calls in phases.items():
        times = wall_times_us(calls, rounds=15)
        report.add(f"{case.name} wall time", f"{case.label}, {phase}", entries | times)


def passed(entries: Entries) -> dict[str, Trial]:
    return {name: entry for name, entry in entries.items() if isinstance(entry, Trial)}


def run_case(report: Report, case: Case, peers: Sequence[str]) -> bool:
    """Records one case's rows, and returns whether hotops passed its check."""
    workload = case.workload
    print(case.name, case.label, flush=True)
    entries = {name: enter(case, name) for name in contenders_of(workload, peers)}
    for name, entry in entries.items():
        if isinstance(entry, str):
            print(f"  {name} {entry}", flush=True)

    if workload is SMALL_CALL:
        record_wall_times(report, case, entries)
    elif workload.products:
        record_product_times(report, case, entries)
    else:
        record_device_times(report, case, entries)
    if workload.loss_scale == 1:
        record_memory(report, case, entries)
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
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["bfloat16"])
    parser.add_argument(
        "--compiled-dtypes",
        nargs="+",
        choices=DTYPES,
        default=list(DTYPES),
        help="time torch.compile in these alone, as it compiles each case anew",
    )
    parser.add_argument(
        "--widths", action="store_true", help="time the row ops at widths from 64 to 262144 instead"
    )
    arguments = parser.parse_args()
    require_gpu()
    cases = list(cases_of(arguments.only, arguments.dtypes, sweep=arguments.widths))
    if not cases:
        parser.error("none of these ops has a case with these options")

    def peers_of(case: Case) -> list[str]:
        left_out = None if case.dtype_name in arguments.compiled_dtypes else "compile"
        return [peer for peer in PEERS if peer in arguments.peers and peer != left_out]

    precompile(
        [(case, name) for case in cases for name in contenders_of(case.workload, peers_of(case))]
    )
    report = Report("nn_widths" if arguments.widths else "nn", arguments.out)
    checks = [run_case(report, case, peers_of(case)) for case in cases]
    report.finish()
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
