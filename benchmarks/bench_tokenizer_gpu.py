"""Times the GPU tokenizer on 200 MB of text that it hasn't seen, beside the CPU's and TokTier.

The tokenizers and the text come from the folder that HOTOPS_TEST_DATA names.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from common.options import argument_parser, chosen_device, chosen_peers, data_folder
from common.records import OURS, Columns, Failure, Results
from common.report import Measurement, Report
from common.text import read_text
from hotops import Tokenizer
from tokenizer.corpora import Corpus
from tokenizer.large_corpora import CORPORA
from tokenizer.summary import CPU_ENGINE, FROM_HOST, ON_GPU, TOKTIER, WORD_SHARES, gpu_plot
from tokenizer.toktier_peer import FAMILIES, toktier_encoders

TINY = {"models": ["gpt2"], "corpora": ["english"], "megabytes": 0.02, "rounds": 1}
# Holds every distinct word of a corpus.
HUGE_CACHE_BYTES = 1 << 30


def packed(documents: list[bytes], device: str) -> tuple[Tensor, Tensor]:
    text = torch.frombuffer(bytearray().join(documents), dtype=torch.uint8)
    return text.to(device), torch.tensor([0, *itertools.accumulate(map(len, documents))]).to(device)


class Trial:
    """One tokenizer, in every form that is timed."""

    def __init__(self, model: str, device: str, arguments: argparse.Namespace) -> None:
        self._model, self._device, self._rounds = model, device, arguments.rounds
        json = read_text(data_folder() / f"tokenizers/{model}.json.xz")
        self._tokenizer = Tokenizer(json)
        self._module = self._tokenizer.as_module()
        self._uncached = Tokenizer(json, cache_bytes=0).as_module()
        self._roomy = Tokenizer(json, cache_bytes=HUGE_CACHE_BYTES)
        self._peer: list[Callable[[Tensor], Tensor]] | Failure | None = None
        if chosen_peers(arguments, [TOKTIER]):
            self._peer = Failure("unsupported")
            try:
                with tempfile.TemporaryDirectory() as folder:
                    if model in FAMILIES:
                        self._peer = toktier_encoders(model, json, Path(folder))
            except Exception as error:
                self._peer = Failure.of(error)

    def measure(self, corpus: Corpus) -> Iterator[Measurement]:
        tokenizer, module, device = self._tokenizer, self._module, self._device
        documents, others = corpus.second, corpus.first
        text, offsets = packed(documents, device)
        case: Columns = {"model": self._model, "corpus": corpus.name, "MB": round(len(text) / 1e6)}
        expected = [each.to(device) for each in tokenizer.encode_packed(documents)]
        for result in module(text, offsets), tokenizer.encode_packed(documents, device=device):
            if not all(map(torch.equal, result, expected)):
                raise SystemExit(f"the GPU's ids differ from the CPU's: {case}")
        yield Measurement(WORD_SHARES, case, self._word_shares(documents, text, offsets))

        peer_on_gpu, peer_from_host = self._peer_rates(text)
        other_text = packed(others, device) if others else None
        for cache in ["cold", "warm"] if others else ["cold"]:

            def prepare_module(is_warm: bool = cache == "warm") -> None:
                module._engine.drop_scratches()
                if is_warm:
                    module(*other_text)

            rate = self._rate(len(text), lambda: module(text, offsets), prepare_module)
            yield Measurement(ON_GPU, case | {"cache": cache}, {OURS: rate} | peer_on_gpu)
            rates = {
                name: self._rate_from_host(corpus, len(text), where, cache == "warm")
                for name, where in ((OURS, device), (CPU_ENGINE, "cpu"))
            }
            yield Measurement(FROM_HOST, case | {"cache": cache}, rates | peer_from_host)
        rate = self._rate(len(text), lambda: self._uncached(text, offsets))
        yield Measurement(ON_GPU, case | {"cache": "off"}, {OURS: rate} | peer_on_gpu)

    def _rate_from_host(self, corpus: Corpus, size: int, device: str, is_warm: bool) -> float:
        def prepare() -> None:
            self._tokenizer._engine.drop_scratches()
            if is_warm:
                self._tokenizer.encode_packed(corpus.first, device=device)

        return self._rate(
            size, lambda: self._tokenizer.encode_packed(corpus.second, device=device), prepare
        )

    def _word_shares(self, documents: list[bytes], text: Tensor, offsets: Tensor) -> Results:
        def counts(
            owner: Tokenizer | torch.nn.Module, call: Callable[[], object]
        ) -> dict[str, int]:
            owner._engine.drop_scratches()
            before = owner.cache_stats(self._device)
            call()
            return {key: x - before[key] for key, x in owner.cache_stats(self._device).items()}

        every = counts(self._uncached, lambda: self._uncached(text, offsets))
        first = counts(
            self._roomy, lambda: self._roomy.encode_packed(documents, device=self._device)
        )
        return {
            "words of several tokens": 100 * every["misses"] / first["words"],
            "such words at their first use": 100 * first["misses"] / first["words"],
            "documents left to the CPU": 100 * first.get("cpu_texts", 0) / len(documents),
        }

    def _peer_rates(self, text: Tensor) -> tuple[Results, Results]:
        """It gets the documents already joined, and doesn't have to tell them apart."""
        peer = self._peer
        if not isinstance(peer, list):
            return ({TOKTIER: peer}, {TOKTIER: peer}) if peer else ({}, {})
        try:
            ends = torch.tensor([0, len(text)], device=text.device)
            expected, _ = self._module(text, ends, False, True)
            if not all(torch.equal(encode(text), expected) for encode in peer):
                return {TOKTIER: Failure("wrong")}, {TOKTIER: Failure("wrong")}
            on_host = text.cpu()
            rates = {encode: self._rate(len(text), partial(encode, text)) for encode in peer}
            fastest = max(peer, key=rates.__getitem__)
            from_host = self._rate(len(text), lambda: fastest(on_host.to(text.device)))
        except Exception as error:
            return {TOKTIER: Failure.of(error)}, {TOKTIER: Failure.of(error)}
        return {TOKTIER: rates[fastest]}, {TOKTIER: from_host}

    def _rate(
        self, size: int, call: Callable[[], object], prepare: Callable[[], None] = lambda: None
    ) -> float:
        """In GB/s, by the wall clock."""
        wait = torch.get_device_module(self._device).synchronize
        seconds = []
        for _ in range(self._rounds):
            prepare()
            wait()
            start = time.perf_counter()
            result = call()
            wait()
            seconds.append(time.perf_counter() - start)
            del result  # Outside the timed part.
        return size / statistics.median(seconds) / 1e9


def main() -> None:
    parser = argument_parser(__doc__, [TOKTIER])
    add = parser.add_argument
    add("--models", nargs="+", default=["gpt2", "llama-3.1"], help="names in tokenizers/")
    add("--corpora", nargs="+", default=list(CORPORA), choices=CORPORA)
    add("--megabytes", type=float, default=200, help="of the timed text")
    add("--rounds", type=int, default=5, help="each figure is their median")
    arguments = parser.parse_args()
    if arguments.tiny:
        vars(arguments).update(TINY)
    device = chosen_device(arguments)
    report = Report("tokenizer_gpu", arguments.out, device, [TOKTIER])
    trials = [Trial(model, device, arguments) for model in arguments.models]
    for name in arguments.corpora:
        with report.section(name):
            corpus = CORPORA[name](int(arguments.megabytes * 1e6), device)
            for trial in trials:
                for measurement in trial.measure(corpus):
                    report.add(*measurement)
    report.finish(gpu_plot)


if __name__ == "__main__":
    main()
