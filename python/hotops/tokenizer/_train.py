"""Feeds a stream of texts to the C++ BPE trainer."""

from collections.abc import Iterable, Iterator, Sequence

from tqdm import tqdm

from hotops._arguments import checked_int
from hotops._native import _C
from hotops.tokenizer._inputs import checked_texts, thread_count

_BATCH_CHARACTERS = 16 << 20
_BATCH_TEXTS = 1 << 16


def train_json(
    texts: Iterable[str | bytes],
    vocab_size: int,
    *,
    special_tokens: Sequence[str],
    min_frequency: int,
    num_threads: int | None,
    verbose: bool,
) -> str:
    """The tokenizer.json of a byte-level BPE. Reads `texts` once, and holds one batch at a time."""
    checked_texts("texts", texts)
    trainer = _C.BpeTrainer(
        checked_int("vocab_size", vocab_size, 256, 2**31 - 1),
        _encoded(special_tokens),
        checked_int("min_frequency", min_frequency, 0, 2**63 - 1),
        thread_count(num_threads),
    )
    with tqdm(desc="Counting words", unit=" texts", leave=False, disable=not verbose) as counting:
        for batch in _batches(texts):
            trainer.add(batch)
            counting.update(len(batch))
    with tqdm(
        desc="Merging", total=trainer.max_merges(), unit=" pairs", leave=False, disable=not verbose
    ) as merging:
        return trainer.finish(lambda merges: merging.update(merges - merging.n))


def _encoded(special_tokens: Sequence[str]) -> list[bytes]:
    # A set is refused because its order, and so the ids, would change from run to run.
    if not isinstance(special_tokens, str | set | frozenset):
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
