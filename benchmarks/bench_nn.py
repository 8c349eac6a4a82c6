"""Times hotops.nn's ops beside their peers and the hardware's ceiling."""

import sys
from collections.abc import Sequence

from common.options import argument_parser, chosen_device, chosen_peers
from common.records import CEILING, OURS, Failure, Metric
from common.report import Report
from common.tables import describe
from common.timing import (
    device_time_us,
    extra_peak_mib,
    interleaved_device_times_us,
    matmul_flops,
    memory_ceiling_us,
    wall_times_us,
)
from nn.cases import DTYPES, Case, cases_of
from nn.precompile import precompile
from nn.summary import (
    BACKWARD,
    EXTRA_MEMORY,
    FORWARD,
    FORWARD_AND_BACKWARD,
    WALL_TIME,
    plot_ops,
    plot_widths,
)
from nn.trial import PEERS, TUNED_LIGER, Trial, WrongResultError, contenders_of
from nn.workloads import SMALL_CALL, WORKLOADS

# By contender: a trial that passed its check, or why there is none.
Trials = dict[str, Trial | Failure]


def checked_trial(case: Case, contender: str) -> Trial | Failure:
    try:
        trial = Trial(case, contender)
        trial.check()
    except WrongResultError as error:
        return Failure("wrong", str(error))
    except Exception as error:
        return Failure.of(error)
    return trial


def passed(trials: Trials) -> dict[str, Trial]:
    return {name: trial for name, trial in trials.items() if isinstance(trial, Trial)}


def time_us(trial: Trial, metric: Metric, device: str) -> float:
    if metric == FORWARD:
        return device_time_us(trial.forward, device)
    if metric == BACKWARD:
        return device_time_us(trial.backward, device, prepare=trial.prepare_backward)
    return device_time_us(trial.forward_and_backward, device, prepare=trial.restore_inputs)


def time_memory_bound(report: Report, case: Case, trials: Trials) -> None:
    for metric, traffic in case.workload.traffic.items():
        times = {name: time_us(x, metric, case.device) for name, x in passed(trials).items()}
        ceiling = memory_ceiling_us(traffic * case.elements * case.dtype.itemsize, case.device)
        report.add(metric, case.columns, trials | times | {CEILING: ceiling})


def time_compute_bound(report: Report, case: Case, trials: Trials) -> None:
    flops = case.workload.matmuls * 2 * case.elements
    ceiling = 1e6 * flops / matmul_flops(case.dtype, case.device)
    calls = {name: trial.forward_and_backward for name, trial in passed(trials).items()}
    times = interleaved_device_times_us(calls, case.device)
    report.add(FORWARD_AND_BACKWARD, case.columns, trials | times | {CEILING: ceiling})


def time_host_bound(report: Report, case: Case, trials: Trials) -> None:
    good = passed(trials).items()
    passes = {
        FORWARD: {name: trial.forward for name, trial in good},
        FORWARD_AND_BACKWARD: {name: trial.forward_and_backward for name, trial in good},
    }
    for metric, calls in passes.items():
        times = wall_times_us(calls, rounds=15 if case.device == "cuda" else 1)
        report.add(WALL_TIME, case.columns | {"pass": metric.title}, trials | times)


def measure_memory(report: Report, case: Case, trials: Trials) -> None:
    peaks = {name: extra_peak_mib(x.forward_and_backward) for name, x in passed(trials).items()}
    report.add(EXTRA_MEMORY, case.columns, trials | peaks)


def run_case(report: Report, case: Case, peers: Sequence[str]) -> bool:
    """Records one case's rows, and returns whether hotops passed its check."""
    workload = case.workload
    trials = {name: checked_trial(case, name) for name in contenders_of(workload, peers)}
    for name, trial in trials.items():
        if isinstance(trial, Failure):
            print(f"{describe(case.columns)}: {name} {trial.kind}: {trial.detail}", flush=True)

    if workload is SMALL_CALL:
        time_host_bound(report, case, trials)
    elif workload.matmuls:
        time_compute_bound(report, case, trials)
    else:
        time_memory_bound(report, case, trials)
    if (workload.loss_scale == 1 or workload.matmuls) and case.device == "cuda":
        measure_memory(report, case, trials)
    return OURS in passed(trials)


def main() -> int:
    parser = argument_parser(__doc__, PEERS)
    add = parser.add_argument
    add("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="the ops to time")
    add("--dtypes", nargs="+", choices=DTYPES, default=["bfloat16"])
    add(
        "--compiled-dtypes",
        nargs="+",
        choices=DTYPES,
        default=list(DTYPES),
        help="time torch.compile only in these dtypes, since it compiles every case anew",
    )
    add("--widths", action="store_true", help="time the row ops at widths from 64 to 262144")
    arguments = parser.parse_args()
    device, peers = chosen_device(arguments), chosen_peers(arguments, PEERS)
    cases = list(cases_of(arguments.only, arguments.dtypes, device, sweep=arguments.widths))
    if not cases:
        parser.error("none of these ops has a case with these options")

    def peers_of(case: Case) -> list[str]:
        compiles = case.dtype_name in arguments.compiled_dtypes
        return [peer for peer in peers if compiles or peer != "compile"]

    if device == "cuda":
        precompile([(c, name) for c in cases for name in contenders_of(c.workload, peers_of(c))])
    name, plot = ("nn_widths", plot_widths) if arguments.widths else ("nn", plot_ops)
    report = Report(name, arguments.out, device, [*PEERS, TUNED_LIGER])
    checks = [run_case(report, case, peers_of(case)) for case in cases]
    report.finish(plot)
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
