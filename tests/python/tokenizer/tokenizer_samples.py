"""Tokenizers and texts that the tests make for themselves, and readers of the real ones."""

import functools
import itertools
import json
import lzma
import random
from pydoc_data.topics import topics

import numpy as np
import tokenizers
import torch
from tokenizers import decoders, models, pre_tokenizers, trainers

import hotops

CHARACTERS = [chr(code) for code in range(0x110000) if not 0xD800 <= code <= 0xDFFF]
PROSE = "".join(topics.values())
# What the splitter tells apart, in every width of UTF-8.
FRAGMENTS = [
    *"'''   \n\t\r\x0b\x1c\x00\x85\xa0\u180e\u2003\u3000",
    *"asdmtSé'ſж中𐐀1٣²𝟙.!€🙂\u0301",
    *["'s", "'t", "'re", "'ve", "'m", "'ll", "'d", "'l", "the", "<|endoftext|>", "<|end"],
]
REAL_TOKENIZERS = [
    *["bert-base-uncased", "clip", "deepseek-v3", "falcon", "gemma-3", "gpt-neox", "gpt-oss"],
    *["gpt2", "llama-2", "llama-3.1", "mistral-v0.3", "qwen3", "roberta-base", "t5-small"],
]


def random_texts(count, longest, seed=0, fragments=FRAGMENTS):
    rng = random.Random(seed)
    return ["".join(rng.choices(fragments, k=rng.randrange(longest))) for _ in range(count)]


def documents(text, length=10_000):
    return [text[start : start + length] for start in range(0, len(text), length)]


def packed_bytes(texts, device="cpu"):
    encoded = [text.encode() if isinstance(text, str) else text for text in texts]
    offsets = torch.tensor([0, *itertools.accumulate(map(len, encoded))], device=device)
    return torch.tensor(np.frombuffer(b"".join(encoded), np.uint8), device=device), offsets


@functools.cache
def trained_json():
    """A byte-level BPE whose merges span all of FRAGMENTS, so that a wrong split changes ids."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=3000, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(random_texts(10_000, 12) + PROSE[:30_000].splitlines(), trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer.to_str()


def edited_json(edit):
    spec = json.loads(trained_json())
    edit(spec)
    return json.dumps(spec)


def read_xz(path):
    return lzma.decompress(path.read_bytes()).decode()


def with_oracle(text, **options):
    return hotops.Tokenizer(text, **options), tokenizers.Tokenizer.from_str(text)


def assert_same_ids(ours, oracle, texts, **options):
    oracle.encode_special_tokens = options.get("split_special_tokens", False)
    expected = oracle.encode_batch_fast(texts)
    for text, ids, encoding in zip(
        texts, ours.encode_batch(texts, **options), expected, strict=True
    ):
        assert ids == encoding.ids, ascii(text[:300])
