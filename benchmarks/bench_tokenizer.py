"""Times hotops.Tokenizer beside its peers, on 10 kB documents that none of them has seen.

The tokenizers and the text come from the folder that HOTOPS_TEST_DATA names.
"""

import dataclasses
import functools
import gc
import lzma
import os
import random
import statistics
import sysconfig
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import hotops
from report import Report, argument_parser
from tables import OURS
from tokenizer_contenders import LOADERS, Calls, UnsupportedError, load_hotops
from tokenizer_loading import loading_cost

MODELS = [
    *["gpt2", "gpt-oss", "deepseek-v3", "llama-3.1", "qwen3"],
    *["llama-2", "gemma-3", "bert-base-uncased", "t5-small"],
]
PARTS = ["packed", "lists", "threads", "scaling", "cache", "loading"]
DOCUMENT_BYTES = 10_000
ORACLE = "tokenizers"
# For each thread: the slow peers are timed on this many documents, and all are checked on as many.
FEW_DOCUMENTS = {ORACLE: 50, "tiktoken": 100}
# The machine's own scaling: each thread encodes all the documents, with a tokenizer to itself.
SEPARATE = "separate threads"

Encode = Callable[[list[str]], object]
Results = dict[str, float | str]


@dataclasses.dataclass
class Corpus:
    """Cold is a new tokenizer's rate on `first`, and warm the same one's on `second` after that."""

    name: str
    first: list[bytes]
    second: list[bytes]


def read_xz(path: Path) -> str:
    return lzma.decompress(path.read_bytes()).decode()


def source_code() -> str:
    python = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    cpp = sorted((Path(torch.__file__).parent / "include/torch").rglob("*.h"))
    return "".join(path.read_text(encoding="utf-8") for path in python + cpp)


def corpus(name: str, text: str) -> Corpus:
    data = text.encode()
    parts = (data[start : start + DOCUMENT_BYTES] for start in range(0, len(data), DOCUMENT_BYTES))
    documents = [part.decode(errors="ignore").encode() for part in parts]
    random.Random(0).shuffle(documents)
    return Corpus(name, documents[::2], documents[1::2])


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
    report: Report

    def against_peers(self, title: str, call: str, threads: int) -> None:
        def start(name: str) -> Encode:
            return getattr(LOADERS[name](self.path, threads), call)

        contenders = {name: functools.partial(start, name) for name in LOADERS}
        self.compare(title, contenders, threads)

    def scaling(self, threads: int) -> None:
        def start_separately() -> Encode:
            pool = ThreadPoolExecutor(threads)
            loaded = list(pool.map(lambda _: load_hotops(self.path, 1), range(threads)))
            return lambda texts: list(pool.map(lambda calls: calls.fastest(texts), loaded))

        self.compare(
            f"encode_packed on {threads} threads and on one",
            {
                OURS: lambda: load_hotops(self.path, threads).fastest,
                "one thread": lambda: load_hotops(self.path, 1).fastest,
                SEPARATE: start_separately,
            },
            threads,
        )

    def without_cache_or_pool(self) -> None:
        def start(*, keeps_scratch: bool = True, **settings: int) -> Encode:
            tokenizer = hotops.Tokenizer.from_file(self.path, **settings)

            def encode(texts: list[str]) -> None:
                for text in texts:
                    tokenizer.encode_packed([text], num_threads=1)
                    if not keeps_scratch:
                        tokenizer._engine.drop_scratches()

            return encode

        self.compare(
            "encode_packed, one document a call",
            {
                OURS: start,
                "no cache": lambda: start(cache_bytes=0),
                "no pool": lambda: start(keeps_scratch=False),
                "neither": lambda: start(keeps_scratch=False, cache_bytes=0),
            },
        )

    def loading(self) -> None:
        # tiktoken can't read the file.
        names = [name for name in LOADERS if name != "tiktoken"]
        costs = {name: loading_cost(name, self.path, self.rounds) for name in names}
        for index, unit in enumerate(["ms", "MiB"]):
            results = {name: cost[index] if cost else "unsupported" for name, cost in costs.items()}
            self.report.add(
                f"loading: {['time', 'peak memory'][index]}", self.path.stem, results, unit=unit
            )

    def compare(
        self, title: str, contenders: dict[str, Callable[[], Encode]], threads: int = 1
    ) -> None:
        """The contenders take turns, so that they share any change in the machine's speed."""
        excuses = self.excuses
        for text in self.corpora:
            rates: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
            for turn in range(self.rounds):
                for name, start in contenders.items():
                    if name in excuses or (name in FEW_DOCUMENTS and turn >= 3):
                        continue
                    count = FEW_DOCUMENTS[name] * threads if name in FEW_DOCUMENTS else None
                    encode = start()
                    encode(["a"])  # Some libraries import or set up more on their first call.
                    copies = threads if name == SEPARATE else 1
                    cold = copies * rate(encode, text.first[:count])
                    rates[name].append((cold, copies * rate(encode, text.second[:count])))
            for index, state in enumerate(["cold", "warm"]):
                results: Results = {
                    name: excuses.get(name) or statistics.median(pair[index] for pair in pairs)
                    for name, pairs in rates.items()
                }
                self.report.add(
                    title, f"{self.path.stem}, {text.name}, {state}", results, unit="MB/s"
                )

    @functools.cached_property
    def excuses(self) -> dict[str, str]:
        """Why a peer isn't timed. Also checks all ids; wrong ones from hotops end the run."""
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
                raise SystemExit(f"hotops gives wrong ids for {self.path.stem} on {text.name}")
            for name in (name for name in ids if ids[name] != ids[ORACLE]):
                print(f"{name} gives other ids for {self.path.stem} on {text.name}")
        return excuses


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, help="names in tokenizers/")
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5, help="each figure is their median")
    arguments = parser.parse_args()
    if not os.environ.get("HOTOPS_TEST_DATA"):
        parser.error("set HOTOPS_TEST_DATA to the folder with tokenizers/ and text/")
    threads = arguments.threads
    os.environ["RAYON_NUM_THREADS"] = str(threads)
    data = Path(os.environ["HOTOPS_TEST_DATA"])
    corpora = [
        corpus("English", read_xz(data / "text/english.txt.xz")),
        corpus("code", source_code()),
        corpus("multilingual", read_xz(data / "text/multilingual.txt.xz")),
    ]

    report = Report("tokenizer", arguments.out, echo=True)
    with tempfile.TemporaryDirectory() as folder:
        for model in arguments.models:
            path = Path(folder, f"{model}.json")
            path.write_text(read_xz(data / f"tokenizers/{model}.json.xz"), encoding="utf-8")
            trial = Trial(path, corpora, arguments.rounds, report)
            if "packed" in arguments.parts:
                trial.against_peers("fastest call, one thread", "fastest", 1)
            if "lists" in arguments.parts:
                trial.against_peers("lists of ids, one thread", "lists", 1)
            if "threads" in arguments.parts:
                trial.against_peers(f"fastest call, {threads} threads", "fastest", threads)
            if "scaling" in arguments.parts:
                trial.scaling(threads)
            if "cache" in arguments.parts:
                trial.without_cache_or_pool()
            if "loading" in arguments.parts:
                trial.loading()
    report.finish()


if __name__ == "__main__":
    main()
