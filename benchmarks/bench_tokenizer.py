"""Times hotops.Tokenizer beside its peers, on 10 kB documents that none of them has seen.

The tokenizers and the text come from the folder that HOTOPS_TEST_DATA names. tokenizers 1 is
timed too if HOTOPS_TOKENIZERS_1 names the folder that `pip install --target` put it in.
"""

import argparse
import dataclasses
import functools
import gc
import importlib.util
import os
import random
import statistics
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import hotops
from common.report import Entry, Report, argument_parser
from common.tables import OURS, variant
from common.text import read_text
from tokenizer.contenders import LOADERS, Calls, UnsupportedError, load_hotops
from tokenizer.loading import loading_cost
from tokenizer.summary import (
    CACHE,
    LISTS,
    LOADING_MEMORY,
    LOADING_TIME,
    MODELS,
    ONE_THREAD,
    PACKED,
    SCALING,
    SEPARATE,
    STATES,
    THREADS,
)

# The models that each part runs on, unless --models names others.
PARTS = {
    "packed": list(MODELS),
    "lists": ["gpt2", "llama-3.1"],
    "threads": ["gpt2"],
    "scaling": ["gpt2"],
    "cache": ["gpt2", "llama-3.1"],
    "loading": list(MODELS),
}
THREADED_PARTS = "threads", "scaling"
DOCUMENT_BYTES = 10_000
ORACLE = "tokenizers"
# For each thread: the slow peers are timed on this many documents, and all are checked on as many.
FEW_DOCUMENTS = {ORACLE: 50, "tiktoken": 100}
SLOW_PEER_ROUNDS = 3

Encode = Callable[[list[str]], object]
Results = dict[str, float | str]


@dataclasses.dataclass
class Corpus:
    """Cold is a new tokenizer's rate on `first`, and warm the same one's on `second` after that."""

    name: str
    first: list[bytes]
    second: list[bytes]


def source_code() -> str:
    python = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    cpp = sorted((Path(torch.__file__).parent / "include/torch").rglob("*.h"))
    return "".join(path.read_text(encoding="utf-8") for path in python + cpp)


def python_sources() -> str:
    """Every .py file of torch and of transformers, once."""
    specs = filter(None, map(importlib.util.find_spec, ["torch", "transformers"]))
    paths = (path for spec in specs for path in sorted(Path(spec.origin).parent.rglob("*.py")))
    return "".join(path.read_text(encoding="utf-8") for path in paths)


def data_file(name: str) -> str:
    return read_text(Path(os.environ["HOTOPS_TEST_DATA"], f"{name}.xz"))


def corpus(name: str, text: str, most: int | None) -> Corpus:
    data = text.encode()
    parts = (data[start : start + DOCUMENT_BYTES] for start in range(0, len(data), DOCUMENT_BYTES))
    documents = [part.decode(errors="ignore").encode() for part in parts]
    random.Random(0).shuffle(documents)
    return Corpus(name, documents[:most:2], documents[1:most:2])


@functools.cache
def small_corpora(most: int | None) -> list[Corpus]:
    return [
        corpus("English", data_file("text/english.txt"), most),
        corpus("code", source_code(), most),
        corpus("multilingual", data_file("text/multilingual.txt"), most),
    ]


def large_corpus(most: int | None) -> Corpus:
    """Many threads finish a small one in a few milliseconds."""
    text = corpus("", python_sources(), most)
    megabytes = sum(map(len, text.first + text.second)) / 1e6
    return dataclasses.replace(text, name=f"{megabytes:.0f} MB of Python")


def rate(encode: Encode, documents: list[bytes]) -> float:
    """MB of UTF-8 a second."""
    # New strings, because Python keeps the UTF-8 that an earlier call asked a string for.
    texts = [document.decode() for document in documents]
    gc.disable()
    start = time.perf_counter()
    result = encode(texts)
    seconds = time.perf_counter() - start
    gc.enable()
    del result
    return sum(map(len, documents)) / seconds / 1e6


@dataclasses.dataclass
class Trial:
    """One tokenizer file's measurements."""

    path: Path
    corpora: list[Corpus]
    rounds: int

    def against_peers(self, title: str, call: str, threads: int) -> Iterator[Entry]:
        def start(name: str) -> Encode:
            return getattr(LOADERS[name](self.path, threads), call)

        contenders = {name: functools.partial(start, name) for name in LOADERS}
        return self.compare(title, contenders, threads)

    def scaling(self, threads: int) -> Iterator[Entry]:
        def start_separately() -> Encode:
            pool = ThreadPoolExecutor(threads)
            loaded = list(pool.map(lambda _: load_hotops(self.path, 1), range(threads)))
            return lambda texts: list(pool.map(lambda calls: calls.fastest(texts), loaded))

        return self.compare(
            f"{SCALING}, {threads} threads",
            {
                OURS: lambda: load_hotops(self.path, threads).fastest,
                ONE_THREAD: lambda: load_hotops(self.path, 1).fastest,
                SEPARATE: start_separately,
            },
            threads,
        )

    def without_cache_or_pool(self) -> Iterator[Entry]:
        def start(*, keeps_scratch: bool = True, **settings: int) -> Encode:
            tokenizer = hotops.Tokenizer.from_file(self.path, **settings)

            def encode(texts: list[str]) -> None:
                for text in texts:
                    tokenizer.encode_packed([text], num_threads=1)
                    if not keeps_scratch:
                        tokenizer._engine.drop_scratches()

            return encode

        return self.compare(
            CACHE,
            {
                OURS: start,
                variant("no cache"): lambda: start(cache_bytes=0),
                variant("no pool"): lambda: start(keeps_scratch=False),
                variant("neither"): lambda: start(keeps_scratch=False, cache_bytes=0),
            },
        )

    def loading(self) -> Iterator[Entry]:
        # tiktoken can't read the file.
        names = [name for name in LOADERS if name != "tiktoken"]
        costs = {name: loading_cost(name, self.path, self.rounds) for name in names}
        for index, (title, unit) in enumerate([(LOADING_TIME, "ms"), (LOADING_MEMORY, "MiB")]):
            results = {name: cost[index] if cost else "unsupported" for name, cost in costs.items()}
            yield Entry(title, self.path.stem, results, unit)

    def compare(
        self, title: str, contenders: dict[str, Callable[[], Encode]], threads: int = 1
    ) -> Iterator[Entry]:
        """The contenders take turns, so that they share any change in the machine's speed."""
        excuses = self.excuses
        for text in self.corpora:
            rates: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
            for turn in range(self.rounds):
                for name, start in contenders.items():
                    if name in excuses or (name in FEW_DOCUMENTS and turn >= SLOW_PEER_ROUNDS):
                        continue
                    count = FEW_DOCUMENTS[name] * threads if name in FEW_DOCUMENTS else None
                    encode = start()
                    encode(["a"])  # Some libraries import or set up more on their first call.
                    copies = threads if name == SEPARATE else 1
                    cold = copies * rate(encode, text.first[:count])
                    rates[name].append((cold, copies * rate(encode, text.second[:count])))
            for index, state in enumerate(STATES):
                results: Results = {
                    name: excuses.get(name) or statistics.median(pair[index] for pair in pairs)
                    for name, pairs in rates.items()
                }
                yield Entry(title, f"{self.path.stem}, {text.name}, {state}", results, "MB/s")

    @functools.cached_property
    def excuses(self) -> dict[str, str]:
        """Why a peer isn't timed. Also checks all ids; wrong ones from hotops end the part."""
        excuses: dict[str, str] = {}
        loaded: dict[str, Calls] = {}
        for name, load in LOADERS.items():
            try:
                loaded[name] = load(self.path, 1)
            except UnsupportedError as error:
                excuses[name] = f"unsupported: {error}"
        for text in self.corpora:
            sample = [document.decode() for document in text.first[: FEW_DOCUMENTS[ORACLE]]]
            ids = {name: calls.lists(sample) for name, calls in loaded.items()}
            if ids[OURS] != ids[ORACLE]:
                raise AssertionError(f"hotops gives wrong ids for {self.path.stem} on {text.name}")
            for name in (name for name in ids if ids[name] != ids[ORACLE]):
                print(f"{name} gives other ids for {self.path.stem} on {text.name}")
        return excuses


def run_part(part: str, model: str, folder: str, arguments: argparse.Namespace) -> list[Entry]:
    corpora, rounds, threads = (
        small_corpora(arguments.documents),
        arguments.rounds,
        arguments.threads,
    )
    if part == "scaling":
        corpora, rounds = [*corpora, large_corpus(arguments.documents)], arguments.scaling_rounds
    path = Path(tempfile.mkdtemp(dir=folder), f"{model}.json")
    path.write_text(data_file(f"tokenizers/{model}.json"), encoding="utf-8")
    trial = Trial(path, corpora, rounds)
    measures = {
        "packed": lambda: trial.against_peers(PACKED, "fastest", 1),
        "lists": lambda: trial.against_peers(LISTS, "lists", 1),
        "threads": lambda: trial.against_peers(f"{THREADS}, {threads} threads", "fastest", threads),
        "scaling": lambda: trial.scaling(threads),
        "cache": trial.without_cache_or_pool,
        "loading": trial.loading,
    }
    return list(measures[part]())


def parse_arguments() -> argparse.Namespace:
    parser = argument_parser(__doc__)
    add = parser.add_argument
    add("--models", nargs="+", help="names in tokenizers/; by default, each part has its own")
    add("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    add("--threads", type=int, default=os.cpu_count())
    add("--rounds", type=int, default=5, help="each figure is their median")
    add("--scaling-rounds", type=int, default=5, help="the same, for that part's short calls")
    add("--jobs", type=int, default=1, help="one-thread parts that run at once, each in a process")
    add("--documents", type=int, help="the most to take from each corpus, for a quick try")
    arguments = parser.parse_args()
    if not os.environ.get("HOTOPS_TEST_DATA"):
        parser.error("set HOTOPS_TEST_DATA to the folder with tokenizers/ and text/")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    os.environ["RAYON_NUM_THREADS"] = str(arguments.threads)
    small_corpora(arguments.documents)  # Once, for all the forked processes.
    report = Report("tokenizer", arguments.out, echo=True, gpu=False)
    with tempfile.TemporaryDirectory() as folder:
        # A threaded part has the machine to itself.
        for is_threaded, jobs in (True, 1), (False, arguments.jobs):
            sections = {
                f"{part}, {model}": functools.partial(run_part, part, model, folder, arguments)
                for part in arguments.parts
                if (part in THREADED_PARTS) == is_threaded
                for model in arguments.models or PARTS[part]
            }
            report.add_sections(sections, jobs)
    report.finish()


if __name__ == "__main__":
    main()
