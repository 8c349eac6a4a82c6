"""GPT-2's own tokenizer.json, on real text."""

import pytest
from tokenizer_samples import CHARACTERS, assert_same_ids, documents, read_xz, with_oracle

from hotops import _C


@pytest.fixture(scope="module")
def pair(data_dir):
    return with_oracle(read_xz(data_dir / "tokenizers/gpt2.json.xz"))


@pytest.mark.parametrize("name", ["english", "multilingual", "shakespeare"])
def test_real_text(pair, data_dir, name):
    ours, oracle = pair
    texts = documents(read_xz(data_dir / f"text/{name}.txt.xz"))
    for start in range(0, len(texts), 100):
        assert_same_ids(ours, oracle, texts[start : start + 100])
    ids, _ = ours.encode_packed(texts)
    assert ours.decode(ids) == "".join(texts)
    _C.set_portable_only(True)
    try:
        assert ours.encode_packed(texts)[0].equal(ids)
    finally:
        _C.set_portable_only(False)


def test_every_code_point(pair):
    assert_same_ids(*pair, documents("'s".join(CHARACTERS)))


def test_special_token_in_text(pair):
    ours, _ = pair
    assert ours.vocab_size == 50257
    assert ours.encode("a<|endoftext|>b") == [64, 50256, 65]
    split = ours.encode("a<|endoftext|>b", split_special_tokens=True)
    assert split == [64, 27, 91, 437, 1659, 5239, 91, 29, 65]


@pytest.mark.parametrize("character", "a ^")
def test_a_million_of_one_character(pair, character):
    assert_same_ids(*pair, [character * 1_000_000])
