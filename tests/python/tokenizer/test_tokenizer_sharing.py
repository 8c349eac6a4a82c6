"""One tokenizer in many threads and processes."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from tokenizer_samples import PROSE, documents, random_texts, trained_json
from torch.utils.data import DataLoader

import hotops

TEXTS = documents(PROSE) + random_texts(100, 300)


def test_options_belong_to_the_call():
    tokenizer = hotops.Tokenizer(trained_json())

    def encode(split):
        return tokenizer.encode_batch(TEXTS, num_threads=2, split_special_tokens=split)

    expected = [encode(False), encode(True)]
    assert expected[0] != expected[1]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(encode, [False, True] * 8)) == expected * 8


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_start_while_other_threads_encode(start_method):
    tokenizer = hotops.Tokenizer(trained_json())
    expected = tokenizer.encode_batch(TEXTS, num_threads=4)
    loader = DataLoader(
        TEXTS,
        batch_size=len(TEXTS),
        num_workers=1,
        collate_fn=tokenizer.encode_batch,
        multiprocessing_context=start_method,
        timeout=120,
    )
    started = threading.Event()

    def keep_encoding():
        while not started.is_set():
            tokenizer.encode_packed(TEXTS, num_threads=2)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(keep_encoding)
        try:
            batches = iter(loader)
        finally:
            started.set()
    assert list(batches) == [expected]


def test_threads_keep_their_words_for_the_next_call():
    tokenizer = hotops.Tokenizer(trained_json())
    texts = [PROSE[start : start + 5000] for start in range(0, 200_000, 5000)]
    tokenizer.encode_packed(texts, num_threads=4)
    cold = tokenizer.cache_stats()
    tokenizer.encode_packed(texts[::-1], num_threads=3)
    warm = tokenizer.cache_stats()
    assert warm["words"] == 2 * cold["words"]
    assert warm["misses"] == cold["misses"] >= cold["entries"] > 0


@pytest.mark.parametrize("words_per_text", [500, 300_000])
def test_threads_outrun_their_cache_with_distinct_words(words_per_text):
    budget = 8 << 20
    letters = str.maketrans("0123456789", "etaoinshrd")
    words = [(str(n) * (1 + n % 7 // 6 * 2)).translate(letters) for n in range(300_000)]
    starts = range(0, len(words), words_per_text)
    texts = [" ".join(words[start : start + words_per_text]) for start in starts]
    tokenizer = hotops.Tokenizer(trained_json(), cache_bytes=budget)
    expected = tokenizers.Tokenizer.from_str(trained_json()).encode_batch_fast(texts)
    assert tokenizer.encode_batch(texts, num_threads=4) == [each.ids for each in expected]
    stats = tokenizer.cache_stats()
    assert stats["misses"] > 4 * stats["entries"]
    assert stats["bytes"] < 1.1 * budget


def test_copies():
    tokenizer = hotops.Tokenizer(trained_json(), cache_bytes=0)
    for twin in (pickle.loads(pickle.dumps(tokenizer)), copy.deepcopy(tokenizer)):
        assert twin.encode_batch(TEXTS) == tokenizer.encode_batch(TEXTS)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_held_result_outlasts_later_batches_and_its_tokenizer(threads):
    prose = documents(PROSE)
    prose *= 400_000 // len("".join(prose)) + 1
    # About as long as the prose, and many times the ids.
    dense = ["\U0001f9ea" * len(text) for text in prose]
    batches = [prose, prose[1:], dense, prose, prose * 3, prose[:2], prose]
    oracle = tokenizers.Tokenizer.from_str(trained_json())
    known = {text: oracle.encode(text).ids for text in {*prose, *dense}}
    tokenizer = hotops.Tokenizer(trained_json())

    def encode(batch):
        return tokenizer.encode_packed(batch, num_threads=threads)[0]

    held = []
    for batch in batches:
        encode(prose)
        held.append(encode(batch)[1:])
    tokenizer = None
    for batch, ids in zip(batches, held, strict=True):
        assert ids.tolist() == [i for text in batch for i in known[text]][1:]
