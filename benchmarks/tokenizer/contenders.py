"""hotops and its peers behind one interface. Each imports its library only when it is loaded."""

import dataclasses
import functools
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

# tokenizers 1 can't be installed beside 0.23, which checks the ids, so it has a folder of its own.
TOKENIZERS_1 = "tokenizers-1"
TOKENIZERS_1_FOLDER = os.environ.get("HOTOPS_TOKENIZERS_1")
GPT2_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s+(?!\S)|\s"


@dataclasses.dataclass
class Calls:
    """A loaded tokenizer. No call adds special tokens, which only some of the libraries can."""

    fastest: Callable[[list[str]], object]
    lists: Callable[[list[str]], list[list[int]]]


class UnsupportedError(Exception):
    """The library can't run this tokenizer."""


def tokenizers_1_version() -> dict[str, str]:
    return {TOKENIZERS_1: import_library(TOKENIZERS_1).__version__} if TOKENIZERS_1_FOLDER else {}


@functools.cache
def import_library(name: str) -> ModuleType:
    if name != TOKENIZERS_1:
        return importlib.import_module(name)
    source = Path(TOKENIZERS_1_FOLDER, "tokenizers/__init__.py")
    spec = importlib.util.spec_from_file_location("tokenizers_1", source)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_hotops(path: Path, threads: int, **settings: int) -> Calls:
    import hotops

    tokenizer = hotops.Tokenizer.from_file(path, **settings)
    options = {"num_threads": threads, "add_special_tokens": False}
    return Calls(
        lambda texts: tokenizer.encode_packed(texts, **options),
        lambda texts: tokenizer.encode_batch(texts, **options),
    )


def load_tokenizers(path: Path, threads: int) -> Calls:
    import tokenizers

    os.environ["TOKENIZERS_PARALLELISM"] = str(threads > 1).lower()
    tokenizer = tokenizers.Tokenizer.from_file(str(path))

    def encode(texts: list[str]) -> list[tokenizers.Encoding]:
        return tokenizer.encode_batch_fast(texts, add_special_tokens=False)

    return Calls(encode, lambda texts: [encoding.ids for encoding in encode(texts)])


def load_tokenizers_1(path: Path, threads: int) -> Calls:
    tokenizers = import_library(TOKENIZERS_1)
    tokenizers.set_max_threads(threads)
    try:
        tokenizer = tokenizers.Tokenizer.from_file(path).compile()
    except ValueError as error:
        raise UnsupportedError(str(error)) from error

    def encode(texts: list[str]) -> list:
        return tokenizer.encode_batch(texts, add_special_tokens=False)

    return Calls(encode, lambda texts: [encoding.ids for encoding in encode(texts)])


def load_gigatoken(path: Path, threads: int) -> Calls:
    import gigatoken

    try:
        tokenizer = gigatoken.Tokenizer(path)
    except (RuntimeError, ValueError) as error:
        raise UnsupportedError(str(error)) from error
    return Calls(
        lambda texts: tokenizer.encode_batch(texts, parallel=threads > 1),
        lambda texts: tokenizer.encode_batch_list(texts, parallel=threads > 1),
    )


def load_tiktoken(path: Path, threads: int) -> Calls:
    import tiktoken

    from hotops.tokenizer._byte_level import spelled_bytes

    spec = json.loads(path.read_bytes())
    ranks = {spelled_bytes(token): id for token, id in _byte_level_vocabulary(spec).items()}
    encoding = tiktoken.Encoding(
        path.stem, pat_str=_only_pattern(spec), mergeable_ranks=ranks, special_tokens={}
    )

    # tiktoken's encode_to_numpy also looks for special tokens, and its batch call starts threads.
    def encode(texts: list[str]) -> list[list[int]]:
        if threads == 1:
            return list(map(encoding.encode_ordinary, texts))
        return encoding.encode_ordinary_batch(texts, num_threads=threads)

    return Calls(encode, encode)


def _pre_tokenizers(spec: dict) -> list[dict]:
    step = spec["pre_tokenizer"] or {"pretokenizers": []}
    return step.get("pretokenizers", [step])


def _byte_level_vocabulary(spec: dict) -> dict[str, int]:
    if not any(step["type"] == "ByteLevel" for step in _pre_tokenizers(spec)):
        raise UnsupportedError("not byte-level")
    return spec["model"]["vocab"]


def _only_pattern(spec: dict) -> str:
    *splits, last = _pre_tokenizers(spec)
    patterns = [split.get("pattern", {}).get("Regex") for split in splits]
    patterns += [GPT2_PATTERN] if last.get("use_regex", True) else []
    if len(patterns) != 1:
        raise UnsupportedError("several patterns")
    return patterns[0]


LOADERS: dict[str, Callable[[Path, int], Calls]] = {
    "hotops": load_hotops,
    "tokenizers": load_tokenizers,
    "gigatoken": load_gigatoken,
    **({TOKENIZERS_1: load_tokenizers_1} if TOKENIZERS_1_FOLDER else {}),
    "tiktoken": load_tiktoken,
}
