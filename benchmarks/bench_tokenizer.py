"""Times hotops.Tokenizer beside its peers, on 10 kB documents that none of them has seen.

The tokenizers and the text come from the folder that HOTOPS_TEST_DATA names. tokenizers 1 is
timed too if HOTOPS_TOKENIZERS_1 names the folder that `pip install --target` put it in.
"""

import argparse
import functools
import os
import tempfile
from pathlib import Path

from common.options import argument_parser, chosen_peers, data_folder
from common.records import OURS
from common.report import Measurement, Report
from common.text import read_text
from tokenizer.contenders import LOADERS, tokenizers_1_version
from tokenizer.corpora import large_corpus, small_corpora
from tokenizer.summary import FASTEST_CALL, LISTS, plot
from tokenizer.trial import Trial

PEERS = [name for name in LOADERS if name != OURS]
MODELS = [
    "gpt2",
    "gpt-oss",
    "deepseek-v3",
    "llama-3.1",
    "qwen3",
    "llama-2",
    "gemma-3",
    "bert-base-uncased",
    "t5-small",
]
# The models that each part runs on, unless --models names others.
PARTS = {
    "packed": MODELS,
    "lists": ["gpt2", "llama-3.1"],
    "threads": ["gpt2"],
    "scaling": ["gpt2"],
    "cache": ["gpt2", "llama-3.1"],
    "loading": MODELS,
}
THREADED_PARTS = "threads", "scaling"
TINY = {"models": ["gpt2"], "documents": 4, "rounds": 1, "scaling_rounds": 1}


def run_part(
    part: str, model: str, folder: str, arguments: argparse.Namespace
) -> list[Measurement]:
    corpora, rounds = small_corpora(arguments.documents), arguments.rounds
    if part == "scaling":
        corpora, rounds = [*corpora, large_corpus(arguments.documents)], arguments.scaling_rounds
    path = Path(tempfile.mkdtemp(dir=folder), f"{model}.json")
    path.write_text(read_text(data_folder() / f"tokenizers/{model}.json.xz"), encoding="utf-8")
    trial = Trial(path, corpora, rounds, chosen_peers(arguments, PEERS))
    measures = {
        "packed": lambda: trial.against_peers(FASTEST_CALL, "fastest", 1),
        "lists": lambda: trial.against_peers(LISTS, "lists", 1),
        "threads": lambda: trial.against_peers(FASTEST_CALL, "fastest", arguments.threads),
        "scaling": lambda: trial.scaling(arguments.threads),
        "cache": trial.without_cache_or_pool,
        "loading": trial.loading,
    }
    return list(measures[part]())


def parse_arguments() -> argparse.Namespace:
    parser = argument_parser(__doc__, PEERS)
    add = parser.add_argument
    add("--models", nargs="+", help="names in tokenizers/; by default, each part has its own")
    add("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    add("--threads", type=int, default=os.cpu_count())
    add("--rounds", type=int, default=5, help="each figure is their median")
    add("--scaling-rounds", type=int, default=5, help="the same, for the scaling part")
    add("--jobs", type=int, default=1, help="one-thread parts that run at once, each in a process")
    add("--documents", type=int, help="use at most this many of each corpus")
    arguments = parser.parse_args()
    if arguments.tiny:
        vars(arguments).update(TINY)
    return arguments


def main() -> None:
    arguments = parse_arguments()
    os.environ["RAYON_NUM_THREADS"] = str(arguments.threads)
    small_corpora(arguments.documents)  # Once, for all the forked processes.
    report = Report("tokenizer", arguments.out, "cpu", PEERS)
    report.record.machine["packages"] |= tokenizers_1_version()
    with tempfile.TemporaryDirectory() as folder:
        # A threaded part has the machine to itself.
        for is_threaded, jobs in (True, 1), (False, arguments.jobs):
            sections = {
                f"{part}, {model}": functools.partial(run_part, part, model, folder, arguments)
                for part in arguments.parts
                if (part in THREADED_PARTS) == is_threaded
                for model in arguments.models or PARTS[part]
            }
            report.run_sections(sections, jobs)
    report.finish(plot)


if __name__ == "__main__":
    main()
