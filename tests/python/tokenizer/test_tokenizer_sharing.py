"""One tokenizer in many threads and processes."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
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


def test_copies():
    tokenizer = hotops.Tokenizer(trained_json(), cache_bytes=0)
    for twin in (pickle.loads(pickle.dumps(tokenizer)), copy.deepcopy(tokenizer)):
        assert twin.encode_batch(TEXTS) == tokenizer.encode_batch(TEXTS)
