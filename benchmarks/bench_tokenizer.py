"""Times the GPT-2 tokenizer beside Hugging Face's, on 10 kB documents that neither has seen.

The tokenizer and the text come from the folder that HOTOPS_TEST_DATA names.
"""

import lzma
import os
import random
import statistics
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path

import tokenizers
import torch

import hotops
from report import OURS, Report, argument_parser

DOCUMENT_BYTES = 10_000
ROUNDS = 3
# The peer is too slow for all the documents, so it is timed and compared on this many.
PEER_DOCUMENTS = 80
PEER = "tokenizers"


def read_xz(path: Path) -> str:
    return lzma.decompress(path.read_bytes()).decode()


def source_code() -> str:
    python = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    cpp = sorted((Path(torch.__file__).parent / "include/torch").rglob("*.h"))
    return "".join(path.read_text(encoding="utf-8") for path in python + cpp)


def shuffled_documents(text: str) -> list[str]:
    data = text.encode()
    starts = range(0, len(data), DOCUMENT_BYTES)
    documents = [data[start : start + DOCUMENT_BYTES].decode(errors="ignore") for start in starts]
    random.Random(0).shuffle(documents)
    return documents


def rate(encode: Callable[[list[str]], object], documents: list[str]) -> float:
    """MB of UTF-8 a second."""
    # New strings, because Python keeps the UTF-8 that an earlier call asked a string for.
    encoded = [document.encode() for document in documents]
    fresh = [document.decode() for document in encoded]
    start = time.perf_counter()
    result = encode(fresh)
    seconds = time.perf_counter() - start
    del result
    return sum(map(len, encoded)) / seconds / 1e6


def our_rates(
    json: str, seen: list[str], unseen: list[str], call: str, threads: int, **options: int
) -> dict[str, float]:
    """Cold is a new tokenizer's rate on `seen`, and warm the same one's on `unseen` after that."""
    rounds = []
    for _ in range(ROUNDS):
        method = getattr(hotops.Tokenizer(json, **options), call)

        def encode(texts: list[str], method: Callable[..., object] = method) -> object:
            return method(texts, num_threads=threads)

        rounds.append((rate(encode, seen), rate(encode, unseen)))
    cold, warm = map(statistics.median, zip(*rounds, strict=True))
    return {"cold": cold, "warm": warm}


def peer_rates(json: str, seen: list[str], unseen: list[str], threads: int) -> dict[str, float]:
    """The rates of its fastest call, which computes no offsets. No list of ids is built."""
    os.environ["TOKENIZERS_PARALLELISM"] = str(threads > 1).lower()
    encode = tokenizers.Tokenizer.from_str(json).encode_batch_fast
    count = PEER_DOCUMENTS * min(threads, 4)
    return {"cold": rate(encode, seen[:count]), "warm": rate(encode, unseen[:count])}


def check(json: str, documents: list[str], threads: int) -> None:
    ours = hotops.Tokenizer(json)
    ids = ours.encode_batch(documents, num_threads=1)
    expected = tokenizers.Tokenizer.from_str(json).encode_batch_fast(documents[-PEER_DOCUMENTS:])
    if ids[-PEER_DOCUMENTS:] != [encoding.ids for encoding in expected]:
        raise SystemExit("hotops and tokenizers give different ids")
    if ours.encode_batch(documents, num_threads=threads) != ids:
        raise SystemExit("the ids depend on the number of threads")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    if not os.environ.get("HOTOPS_TEST_DATA"):
        parser.error("set HOTOPS_TEST_DATA to the folder with tokenizers/ and text/")
    os.environ["RAYON_NUM_THREADS"] = str(arguments.threads)
    data = Path(os.environ["HOTOPS_TEST_DATA"])
    json = read_xz(data / "tokenizers/gpt2.json.xz")
    corpora = {
        "English": read_xz(data / "text/english.txt.xz"),
        "code": source_code(),
        "multilingual": read_xz(data / "text/multilingual.txt.xz"),
    }

    report = Report("tokenizer", arguments.out)
    for name, text in corpora.items():
        documents = shuffled_documents(text)
        check(json, documents, arguments.threads)
        halves = documents[::2], documents[1::2]
        peer = {count: peer_rates(json, *halves, count) for count in {1, arguments.threads}}
        for title, call, threads, options in [
            ("encode_packed, one thread", "encode_packed", 1, {}),
            ("encode_packed, one thread, no cache", "encode_packed", 1, {"cache_bytes": 0}),
            ("encode_batch, one thread", "encode_batch", 1, {}),
            (f"encode_packed, {arguments.threads} threads", "encode_packed", arguments.threads, {}),
        ]:
            for state, ours in our_rates(json, *halves, call, threads, **options).items():
                results = {OURS: ours, PEER: peer[threads][state]}
                report.add(title, f"{name}, {state}", results, unit="MB/s")
    report.finish()


if __name__ == "__main__":
    main()
