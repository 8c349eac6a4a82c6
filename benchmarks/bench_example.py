"""Runs examples/train.py on hotops's ops and on torch's, and with and without the Engram layer."""

import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from common.report import Report, argument_parser, require_gpu
from common.tables import OURS, variant
from common.text import read_text

SCRIPT = Path(__file__).parents[1] / "examples" / "train.py"
OPS = {
    OURS: "",
    variant("compiled"): "--compile",
    "torch": "--ops torch",
    "torch, compiled": "--ops torch --compile",
}
ATTENTIONS = "softmax", "fused"
MEMORIES = {"with the layer": "--ngrams engram", "without": "--ngrams none"}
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
    if not all(abs(loss / losses["torch"] - 1) < LOSS_TOLERANCE for loss in losses.values()):
        raise ValueError(f"the final losses disagree: {losses}")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file, plain or .xz")
    parser.add_argument("tokenizer", type=Path, help="a tokenizer.json, plain or .xz")
    parser.add_argument(
        "--tiny", action="store_true", help="a few steps of the small model, on CPU"
    )
    arguments = parser.parse_args()
    if not arguments.tiny:
        require_gpu()
    tokenizer_json = read_text(arguments.tokenizer)
    report = Report("example", arguments.out, echo=True, gpu=not arguments.tiny)

    def compare(contenders: dict[str, str], size: str, options: str) -> dict[str, Run]:
        shared = f"{TINY} {options}" if arguments.tiny else f"{size} --device cuda {options}"
        return {
            name: train(arguments.text, tokenizer_json, f"{shared} {own}")
            for name, own in contenders.items()
        }

    with report.section("Engram layer"):
        runs = compare(MEMORIES, "--size 27m --steps 550", "--held-out 0.03")
        for step in list(runs["without"].held_out_losses)[1::4]:
            losses = {name: run.held_out_losses[step] for name, run in runs.items()}
            report.add("held-out loss", f"step {step}", losses, unit="nats")
    for attention in ATTENTIONS:
        with report.section(f"speed, {attention}"):
            runs = compare(
                OPS, "--size 124m --steps 100", f"--ngrams input --attention {attention}"
            )
            check_losses(runs)
            rates = {name: run.tokens_per_second for name, run in runs.items()}
            report.add("speed", f"GPT-2, {attention} attention", rates, unit="tokens/s")
    report.finish()


if __name__ == "__main__":
    main()
