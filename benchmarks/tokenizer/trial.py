"""The measurements of bench_tokenizer.py on one tokenizer file."""

import dataclasses
import functools
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hotops
from common.records import OURS, Failure, Metric
from common.report import Measurement
from tokenizer.contenders import LOADERS, Calls, UnsupportedError, load_hotops
from tokenizer.corpora import Corpus
from tokenizer.loading import loading_cost
from tokenizer.summary import CACHE, LOADING_MEMORY, LOADING_TIME, SCALING

# The library whose ids are the right ones.
ORACLE = "tokenizers"
CHECKED_DOCUMENTS = 50
# The slow peers are timed on this many documents per thread, in fewer rounds.
SLOW_PEER_DOCUMENTS = {ORACLE: 50, "tiktoken": 100}
SLOW_PEER_ROUNDS = 3
# Shows how well the machine itself scales: each thread has its own tokenizer and all the documents.
SEPARATE = f"{OURS}-separate"

Encode = Callable[[list[str]], object]


def rate(encode: Encode, documents: list[bytes]) -> float:
    """MB of UTF-8 per second."""
    # Fresh strings, because a Python string caches its UTF-8 form after the first call.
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
    path: Path
    corpora: list[Corpus]
    rounds: int
    peers: list[str]

    def against_peers(self, metric: Metric, call: str, threads: int) -> Iterator[Measurement]:
        def start(name: str) -> Encode:
            return getattr(LOADERS[name](self.path, threads), call)

        contenders = {name: functools.partial(start, name) for name in [OURS, *self.peers]}
        return self.compare(metric, contenders, threads)

    def scaling(self, threads: int) -> Iterator[Measurement]:
        def start_separately() -> Encode:
            pool = ThreadPoolExecutor(threads)
            loaded = list(pool.map(lambda _: load_hotops(self.path, 1), range(threads)))
            return lambda texts: list(pool.map(lambda calls: calls.fastest(texts), loaded))

        return self.compare(
            SCALING,
            {
                OURS: lambda: load_hotops(self.path, threads).fastest,
                f"{OURS}-one-thread": lambda: load_hotops(self.path, 1).fastest,
                SEPARATE: start_separately,
            },
            threads,
        )

    def without_cache_or_pool(self) -> Iterator[Measurement]:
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
                f"{OURS}-no-cache": lambda: start(cache_bytes=0),
                f"{OURS}-no-pool": lambda: start(keeps_scratch=False),
                f"{OURS}-neither": lambda: start(keeps_scratch=False, cache_bytes=0),
            },
        )

    def loading(self) -> Iterator[Measurement]:
        # tiktoken can't read a tokenizer.json.
        names = [name for name in [OURS, *self.peers] if name != "tiktoken"]
        costs = {
            name: self.failures.get(name) or loading_cost(name, self.path, self.rounds)
            for name in names
        }
        for index, metric in enumerate([LOADING_TIME, LOADING_MEMORY]):
            results = {name: x if isinstance(x, Failure) else x[index] for name, x in costs.items()}
            yield Measurement(metric, {"model": self.path.stem}, results)

    def compare(
        self, metric: Metric, contenders: dict[str, Callable[[], Encode]], threads: int = 1
    ) -> Iterator[Measurement]:
        """The contenders take turns, so that they share any change in the machine's speed."""
        failures = self.failures
        for text in self.corpora:
            rates: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
            for turn in range(self.rounds):
                for name, start in contenders.items():
                    is_slow = name in SLOW_PEER_DOCUMENTS
                    if name in failures or (is_slow and turn >= SLOW_PEER_ROUNDS):
                        continue
                    count = SLOW_PEER_DOCUMENTS[name] * threads if is_slow else None
                    encode = start()
                    encode(["a"])  # Some libraries import or set up more on their first call.
                    copies = threads if name == SEPARATE else 1
                    cold = copies * rate(encode, text.first[:count])
                    rates[name].append((cold, copies * rate(encode, text.second[:count])))
            for index, cache in enumerate(["cold", "warm"]):
                results = {
                    name: failures.get(name) or statistics.median(pair[index] for pair in pairs)
                    for name, pairs in rates.items()
                }
                case = {"model": self.path.stem, "corpus": text.name, "threads": threads}
                yield Measurement(metric, case | {"cache": cache}, results)

    @functools.cached_property
    def failures(self) -> dict[str, Failure]:
        """The peers that can't be timed. Also checks everyone's ids, and raises if ours differ."""
        failures: dict[str, Failure] = {}
        loaded: dict[str, Calls] = {}
        for name in dict.fromkeys([OURS, ORACLE, *self.peers]):
            try:
                loaded[name] = LOADERS[name](self.path, 1)
            except UnsupportedError as error:
                failures[name] = Failure("unsupported", str(error))
            except ModuleNotFoundError as error:
                if name == ORACLE:
                    raise
                failures[name] = Failure.of(error)
        for text in self.corpora:
            sample = [document.decode() for document in text.first[:CHECKED_DOCUMENTS]]
            ids = {name: calls.lists(sample) for name, calls in loaded.items()}
            if ids[OURS] != ids[ORACLE]:
                raise AssertionError(f"hotops gives wrong ids for {self.path.stem} on {text.name}")
            for name in (name for name in ids if ids[name] != ids[ORACLE]):
                print(f"{name} gives other ids for {self.path.stem} on {text.name}")
        return failures
