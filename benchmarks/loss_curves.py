"""Trains small models on a text, and compares runs that should learn the same.

patch: patched against plain models, on full, padded and packed batches.
optimizer: hotops's and torch's AdamW on bfloat16 weights, against training in float32.
fp8: FP8 against bfloat16, beside a second seed.
"""

import json
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, Future
from pathlib import Path

import torch

from common.options import argument_parser, chosen_device
from common.records import Failure
from common.report import Report
from common.text import add_text_arguments, read_tokens
from training.experiments import EXPERIMENTS
from training.loss_plot import plot_curves
from training.runs import Curve, Run, train
from training.summary import LOSS_METRICS
from training.workers import process_pool

# The shortest part of the text that a run trains on is a tenth, and must hold a few rows.
MIN_ROWS = 100


def start_runs(
    pool: Executor, runs: Sequence[Run], folder: Path, device: str
) -> list[Future[Curve]]:
    """Equal runs share one future. A run that continues another is started when that one ends."""
    distinct = [run for index, run in enumerate(runs) if run not in runs[:index]]
    starts = [run.start for run in distinct if run.start]
    futures: dict[int, Future[Curve]] = {}

    def weights(run: Run | None) -> Path | None:
        return folder / f"{distinct.index(run)}.pt" if run in starts else None

    for run in sorted(distinct, key=lambda run: (run.start is not None, run not in starts)):
        if run.start:
            futures[distinct.index(run.start)].exception()  # Waits for it.
        arguments = run, folder / "tokens.pt", device, weights(run.start), weights(run)
        futures[distinct.index(run)] = pool.submit(train, *arguments)
    return [futures[distinct.index(run)] for run in runs]


def add_rows(
    report: Report, experiment: str, case: str, futures: Mapping[str, Future[Curve]]
) -> dict[str, list[float]]:
    """Returns the losses of the runs that finished. The first run must be among them."""
    baseline_name, *others = futures
    baseline = futures[baseline_name].result()
    failures = {name: Failure.of(x.exception()) for name, x in futures.items() if x.exception()}
    curves = {name: x.result() for name, x in futures.items() if name not in failures}
    gaps = {
        name: [abs(a - b) for a, b in zip(curves[name].losses, baseline.losses, strict=True)]
        for name in others
        if name in curves
    }
    figures = (
        {name: curve.held_out_loss for name, curve in curves.items()},
        {name: 100 * abs(curves[name].held_out_loss / baseline.held_out_loss - 1) for name in gaps},
        {name: statistics.fmean(gaps[name]) for name in gaps},
        {name: max(gaps[name]) for name in gaps},
    )
    for metric, results in zip(LOSS_METRICS[experiment], figures, strict=True):
        report.add(metric, {"case": case}, results | failures)
    return {name: curve.losses for name, curve in curves.items()}


def main() -> None:
    parser = argument_parser(__doc__)
    add_text_arguments(parser)
    add = parser.add_argument
    add("--only", nargs="+", choices=EXPERIMENTS, default=["patch", "optimizer"])
    add("--steps", type=int, help="in place of each experiment's own number")
    add("--jobs", type=int, help="how many runs share the GPU (default: 8, or 1 with --tiny)")
    arguments = parser.parse_args()
    for option in "steps", "jobs":
        if (count := getattr(arguments, option)) is not None and count < 1:
            parser.error(f"--{option} must be at least 1, but is {count}")
    device = chosen_device(arguments)

    def sized(run: Run) -> Run:
        run = run.tiny() if arguments.tiny else run
        return run.but(steps=arguments.steps or run.steps, start=run.start and sized(run.start))

    cases = {(x, case): runs for x in arguments.only for case, runs in EXPERIMENTS[x].items()}
    runs = [sized(run) for named_runs in cases.values() for run in named_runs.values()]
    tokens, _ = read_tokens(arguments, MIN_ROWS * max(run.shape[1] for run in runs))
    report = Report("loss_gaps", arguments.out, device)
    losses = {}
    jobs = arguments.jobs or (1 if arguments.tiny else 8)
    with tempfile.TemporaryDirectory() as folder, process_pool(jobs) as pool:
        # The vocabulary is the tokens that occur: the rest would only make the head slow.
        torch.save(tokens.unique(return_inverse=True)[1], Path(folder, "tokens.pt"))
        started = iter(start_runs(pool, runs, Path(folder), device))
        for (experiment, case), names in cases.items():
            futures = {name: next(started) for name in names}
            with report.section(case):
                losses[case] = add_rows(report, experiment, case, futures)
                for future in futures.values():
                    future.result()  # Shows a failed run's traceback, and fails the section.
    results = {"machine": report.record.machine, "losses": losses}
    (arguments.out / "loss_curves.json").write_text(json.dumps(results) + "\n")
    if losses:
        plot_curves(losses, arguments.out / "loss_curves.png")
    report.finish()


if __name__ == "__main__":
    main()
