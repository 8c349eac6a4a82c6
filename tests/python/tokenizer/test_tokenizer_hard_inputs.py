"""Inputs that break other tokenizers, on the real files that they break.

Forks and threads are in test_tokenizer_sharing.py, and broken files in test_tokenizer_files.py.
"""

import functools

import pytest
from tokenizer_samples import assert_same_ids, read_xz, with_oracle

import hotops


@functools.lru_cache(maxsize=1)
def load(data_dir, name):
    return with_oracle(read_xz(data_dir / f"tokenizers/{name}.json.xz"))


@pytest.mark.parametrize(("character", "count"), [("a", 125_000), (" ", 7813), ("^", 125_000)])
def test_a_million_of_one_character(data_dir, character, count):
    ours, oracle = load(data_dir, "gpt-oss")
    assert len(ours.encode(character * 1_000_000)) == count
    assert_same_ids(ours, oracle, [character * 1_000_000])


@pytest.mark.parametrize("name", ["bert-base-uncased", "clip", "llama-2", "t5-small"])
def test_long_runs_in_other_kinds_of_model(data_dir, name):
    assert_same_ids(*load(data_dir, name), [character * 300_000 for character in "a ^"])


@pytest.mark.parametrize("name", ["bert-base-uncased", "llama-2", "t5-small", "gpt2"])
def test_endless_distinct_words_stay_within_the_cache(data_dir, name):
    budget = 1 << 18
    json = read_xz(data_dir / f"tokenizers/{name}.json.xz")
    tokenizer = hotops.Tokenizer(json, cache_bytes=budget)
    letters = str.maketrans("0123456789", "abcdefghij")
    for start in range(0, 100_000, 5000):
        words = (str(number) * (1 + number % 5) for number in range(start, start + 5000))
        tokenizer.encode_packed([" ".join(words).translate(letters)], num_threads=1)
        stats = tokenizer.cache_stats()
        assert stats["scratches"] == 1
        assert 0 < stats["bytes"] <= budget
    assert stats["misses"] > 5 * stats["entries"]


@pytest.mark.parametrize("text", ["ok\ud800bad", b"ok\xffbad"], ids=ascii)
def test_invalid_text_is_named_by_position(data_dir, text):
    with pytest.raises(ValueError, match="at position 2"):
        load(data_dir, "gpt2")[0].encode(text)


@pytest.mark.parametrize(
    ("name", "text", "split", "ids"),
    [
        ("gpt2", "a<|endoftext|>b", False, [64, 50256, 65]),
        ("gpt2", "a<|endoftext|>b", True, [64, 27, 91, 437, 1659, 5239, 91, 29, 65]),
        ("llama-2", "<s>Hey", False, [1, 18637]),
        ("mistral-v0.3", "<s>Hey", False, [1, 16534]),
        ("deepseek-v3", "a 🫨", False, [67, 7351, 107, 104]),
        ("qwen3", "a\u1df6\u0323", False, [64, 157, 115, 114, 136, 96]),
    ],
    ids=ascii,
)
def test_known_ids(data_dir, name, text, split, ids):
    ours, oracle = load(data_dir, name)
    oracle.encode_special_tokens = split
    assert oracle.encode(text, add_special_tokens=False).ids == ids
    assert ours.encode(text, add_special_tokens=False, split_special_tokens=split) == ids
