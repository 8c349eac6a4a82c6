"""Feeds a stream of texts to the C++ BPE trainer."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tqdm import tqdm

from hotops._arguments import checked_int
from hotops._native import _C
from hotops.tokenizer._inputs import checked_texts, thread_count
from hotops.tokenizer._tiktoken_pattern import PATTERN_NAMES, TRAINING_PATTERNS

_BATCH_CHARACTERS = 16 << 20
_BATCH_TEXTS = 1 << 16
_LONGEST_PATH = 4096
_INSPECTED_TEXTS = 100
_CORPUS_FILE_NAME = re.compile(
    r"\S+\.(txt|text|md|raw|tokens|jsonl?|ndjson|[ct]sv|parquet|arrow|gz|bz2|xz|zst)"
    r"|(~|\.{0,2})/\w\S*",
    re.IGNORECASE,
)


class FileTexts(itertools.chain[str]):
    """Texts that were read from files, so that none of them is a file's name given by mistake."""


def train_json(
    texts: Iterable[str | bytes],
    vocab_size: int,
    *,
    pattern: str,
    special_tokens: Sequence[str],
    min_frequency: int,
    num_threads: int | None,
    verbose: bool,
) -> str:
    """The tokenizer.json of a byte-level BPE. Reads `texts` once, and holds one batch at a time."""
    checked_texts("texts", texts)
    if not isinstance(pattern, str) or pattern not in TRAINING_PATTERNS:
        names = ", ".join(map(repr, PATTERN_NAMES))
        raise ValueError(f"pattern: expected one of {names}, or its regex, got {pattern!r:.80}")
    trainer = _C.BpeTrainer(
        checked_int("vocab_size", vocab_size, 256, 2**31 - 1),
        _encoded(special_tokens),
        checked_int("min_frequency", min_frequency, 0, 2**63 - 1),
        thread_count(num_threads),
        TRAINING_PATTERNS[pattern],
    )
    with tqdm(desc="Counting words", unit=" texts", leave=False, disable=not verbose) as counting:
        for index, batch in enumerate(_batches(texts)):
            if index == 0 and not isinstance(texts, FileTexts):
                _refuse_file_names(batch)
            trainer.add(batch)
            counting.update(len(batch))
    with tqdm(
        desc="Merging", total=trainer.max_merges(), unit=" pairs", leave=False, disable=not verbose
    ) as merging:
        return trainer.finish(lambda merges: merging.update(merges - merging.n))


def _refuse_file_names(texts: Sequence[object]) -> None:
    """The `train` of `tokenizers` takes a list of files, so this is an easy mistake."""
    inspected = texts[:: len(texts) // _INSPECTED_TEXTS + 1]
    names = [text for text in inspected if _is_file_name(text)]
    # Most, not all: one name may be misspelled, and one text may be a file's name.
    if 2 * len(names) > len(inspected):
        raise ValueError(
            f"texts: expected the texts themselves, got file names such as {names[0]!r}; pass "
            '(line for name in names for line in open(name, encoding="utf-8"))'
        )


def _is_file_name(text: object) -> bool:
    """Whether it names a file or folder that exists, or looks like a corpus file or a pattern."""
    if not isinstance(text, str | bytes) or len(text) > _LONGEST_PATH:
        return isinstance(text, os.PathLike)
    name = os.fsdecode(text).strip()
    is_word = any(map(str.isalnum, name))  # "." and "/" exist everywhere.
    return is_word and bool(_CORPUS_FILE_NAME.fullmatch(name) or os.path.exists(name))


def _encoded(special_tokens: Sequence[str]) -> list[bytes]:
    # A set is refused because its order, and so the ids, would change from run to run, and a
    # mapping because its keys may be names such as "eos_token".
    if not isinstance(special_tokens, str | set | frozenset | Mapping):
        tokens = list(special_tokens)
        if all(isinstance(token, str) for token in tokens):
            # The trainer refuses a surrogate, and names the token.
            return [token.encode(errors="surrogatepass") for token in tokens]
    raise TypeError(f"special_tokens: expected a list of strings, got {special_tokens!r:.80}")


def _batches(texts: Iterable[str | bytes]) -> Iterator[tuple[str | bytes, ...]]:
    batch, characters = [], 0
    for text in texts:
        batch.append(text)
        # Anything but a text ends the batch, for the trainer to refuse.
        characters += len(text) if isinstance(text, (str, bytes)) else _BATCH_CHARACTERS
        if characters >= _BATCH_CHARACTERS or len(batch) == _BATCH_TEXTS:
            yield tuple(batch)
            batch, characters = [], 0
    yield tuple(batch)
