"""Runs examples/train.py on hotops's ops and on torch's, and with and without the Engram layer."""

import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from common.options import argument_parser, chosen_device, chosen_peers
from common.records import OURS
from common.report import Report
from common.text import add_text_arguments, read_text
from training.summary import HELD_OUT_LOSS, THROUGHPUT

SCRIPT = Path(__file__).parents[1] / "examples" / "train.py"
COMPILED = f"{OURS}-compiled"
# Each contender's options for the script.
CONTENDERS = {
    OURS: "",
    COMPILED: "--compile",
    "torch": "--ops torch",
    "torch-compiled": "--ops torch --compile",
}
PEERS = ["torch", "torch-compiled"]
ATTENTIONS = "softmax", "fused"
ENGRAM_RUNS = {"with Engram": "--ngrams engram", "without": "--ngrams none"}
LOGGED_RATE = re.compile(r"^step .* ([\d,]+) tokens/s$", re.MULTILINE)
WARM_UP_LINES = 2
TINY = "--size small --steps 10 --device cpu"
# The runs differ in their dropout masks.
LOSS_TOLERANCE = 0.03


class Run(NamedTuple):
    tokens_per_second: float
    final_loss: float
    held_out_losses: dict[str, float]


def train(text: Path, tokenizer_json: str, options: str) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer, out = Path(folder, "tokenizer.json"), Path(folder, "run")
        tokenizer.write_text(tokenizer_json, "utf-8")
        files: list[str | Path] = [text, "--tokenizer", tokenizer, "--out", out]
        log = subprocess.check_output([sys.executable, SCRIPT, *files, *options.split()], text=True)
        losses = json.loads((out / "losses.json").read_bytes())
    rates = [float(rate.replace(",", "")) for rate in LOGGED_RATE.findall(log)]
    final_loss = statistics.fmean(losses["losses"][-10:])
    return Run(
        statistics.median(rates[WARM_UP_LINES:]), final_loss, losses.get("held_out_losses", {})
    )


def check_losses(runs: dict[str, Run]) -> None:
    losses = {name: run.final_loss for name, run in runs.items()}
    if not all(abs(loss / losses[OURS] - 1) < LOSS_TOLERANCE for loss in losses.values()):
        raise ValueError(f"the final losses disagree: {losses}")


def main() -> None:
    parser = argument_parser(__doc__, PEERS)
    add_text_arguments(parser)
    arguments = parser.parse_args()
    device = chosen_device(arguments)
    tokenizer_json = read_text(arguments.tokenizer)
    report = Report("example", arguments.out, device, PEERS)

    def compare(runs: dict[str, str], size: str, options: str) -> dict[str, Run]:
        shared = f"{TINY} {options}" if arguments.tiny else f"{size} --device cuda {options}"
        return {
            name: train(arguments.text, tokenizer_json, f"{shared} {own}")
            for name, own in runs.items()
        }

    with report.section("Engram layer"):
        runs = compare(ENGRAM_RUNS, "--size 27m --steps 550", "--held-out 0.03")
        for step in list(runs["without"].held_out_losses)[1::4]:
            losses = {name: run.held_out_losses[step] for name, run in runs.items()}
            report.add(HELD_OUT_LOSS, {"step": int(step)}, losses)
    ours = [OURS] if arguments.tiny else [OURS, COMPILED]
    contenders = {name: CONTENDERS[name] for name in [*ours, *chosen_peers(arguments, PEERS)]}
    for attention in ATTENTIONS:
        with report.section(f"speed, {attention}"):
            runs = compare(
                contenders, "--size 124m --steps 100", f"--ngrams input --attention {attention}"
            )
            check_losses(runs)
            rates = {name: run.tokens_per_second for name, run in runs.items()}
            report.add(THROUGHPUT, {"attention": attention}, rates)
    report.finish()


if __name__ == "__main__":
    main()
