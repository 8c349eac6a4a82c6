"""Documents, and a tokenizer whose merges cover them."""

import functools
import random
import tempfile
from pathlib import Path

import hotops

END = "<|endoftext|>"
PIECES = [*"  \n\t\r\x00\x85\u3000asdé中1.🙂", "the", "'s", END]


def random_texts(count, longest):
    rng = random.Random(0)
    return ["".join(rng.choices(PIECES, k=rng.randrange(longest))) for _ in range(count)]


@functools.cache
def trained_json():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tokenizer.json")
        hotops.Tokenizer.train(random_texts(1000, 12), 400, special_tokens=[END]).save(path)
        return path.read_text(encoding="utf-8")
