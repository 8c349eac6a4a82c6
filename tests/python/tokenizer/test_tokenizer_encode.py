import json
import random

import pytest
import torch
from tokenizer_samples import (
    CHARACTERS,
    PROSE,
    assert_same_ids,
    documents,
    edited_json,
    random_texts,
    trained_json,
    with_oracle,
)
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers
from tokenizers import Tokenizer as Oracle

import hotops
from hotops import _C


@pytest.fixture(scope="module")
def tokenizer():
    return hotops.Tokenizer(trained_json())


def test_random_text(code_path):
    assert_same_ids(*with_oracle(trained_json()), random_texts(3000, 200, seed=1))


def test_each_construct_at_each_place_in_a_simd_block(code_path):
    tails = random_texts(60, 6, seed=2) + [f"{end}s" for end in ("'s", "'ll", "  ", " \u3000")]
    texts = [lead * shift + tail for lead in "a " for shift in range(56, 68) for tail in tails]
    assert_same_ids(*with_oracle(trained_json()), texts)


@pytest.mark.parametrize("cache_bytes", [0, 1, 200, 5000, 1 << 20])
def test_any_cache_size(cache_bytes):
    texts = documents(PROSE[:100_000]) + random_texts(100, 200)
    assert_same_ids(*with_oracle(trained_json(), cache_bytes=cache_bytes), texts * 2)


def test_words_of_every_length():
    rng = random.Random(0)
    lengths = [*range(1, 70), 1023, 1024, 1025, 5000]
    alphabets = ("a", "asthe", "aж中", " ", "\0!")
    words = ["".join(rng.choices(letters, k=n)) for n in lengths for letters in alphabets]
    assert_same_ids(*with_oracle(trained_json()), words * 2)


def test_merges_in_any_order():
    """Training never ranks a merge ahead of those that make its parts, but a file may."""

    def shuffle(spec):
        merges = spec["model"]["merges"]
        merges += merges[:200]
        random.Random(0).shuffle(merges)

    texts = random_texts(300, 100) + random_texts(300, 100, fragments="asdmté")
    assert_same_ids(*with_oracle(edited_json(shuffle)), texts)


@pytest.mark.parametrize("shuffles", [0, 3, 100])
def test_merges_that_take_part_of_a_character(shuffles):
    """The characters share bytes, and their own merges compete with their neighbours'."""
    rng = random.Random(shuffles)
    characters = "a жз中丶и🙂"
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    for seed in range(100):
        words = random_texts(8, 6, seed, characters)
        words = [list(spell.pre_tokenize_str(word + "a")[0][0]) for word in words]
        merges = []
        for symbols in rng.choices(words, k=40):
            at = rng.randrange(len(symbols))
            if len(pair := tuple(symbols[at : at + 2])) == 2:
                symbols[at : at + 2] = ["".join(pair)]
                merges += [] if pair in merges else [pair]
        for _ in range(shuffles):
            merges.insert(rng.randrange(len(merges)), merges.pop(rng.randrange(len(merges))))
        tokens = sorted({*spell.alphabet(), *map("".join, merges)})
        oracle = Oracle(models.BPE({token: id for id, token in enumerate(tokens)}, merges))
        oracle.pre_tokenizer = spell
        assert_same_ids(*with_oracle(oracle.to_str()), random_texts(100, 12, seed, characters))


def test_merges_whose_ids_form_a_grid():
    letters = [chr(0x4E00 + i) for i in range(450)]
    merges = [[left, right] for left in letters for right in letters]
    vocab = {token: id for id, token in enumerate(letters + ["".join(pair) for pair in merges])}
    spec = {"model": {"type": "BPE", "vocab": vocab, "merges": merges}}
    assert_same_ids(*with_oracle(json.dumps(spec)), random_texts(200, 20, fragments=letters))


def test_a_marker_for_the_first_word_alone_keeps_the_cache():
    def edit(spec):
        spec["normalizer"] = {"type": "Strip", "strip_left": True, "strip_right": False}
        spec["pre_tokenizer"] = {"type": "Metaspace", "replacement": "Ġ", "prepend_scheme": "first"}

    ours, oracle = with_oracle(edited_json(edit))
    assert_same_ids(
        ours, oracle, ["a b", "\na b", "a<|endoftext|>b", PROSE[:300_000]], num_threads=2
    )
    stats = ours.cache_stats()
    assert stats["misses"] < stats["words"] / 2


def test_class_of_every_code_point():
    """Each probe merges with any byte after it, so it survives alone only if a word ends there."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    probes = {"a": r"\P{L}+", "1": r"\P{N}+", "!": r"[\s\p{L}\p{N}]+"}
    everything = "".join(CHARACTERS)
    for probe, other_classes in probes.items():
        vocab = {token: id for id, token in enumerate(alphabet + [probe + x for x in alphabet])}
        oracle = Oracle(models.BPE(vocab, [(probe, byte) for byte in alphabet]))
        oracle.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        ours = hotops.Tokenizer(oracle.to_str())
        expected = normalizers.Replace(Regex(other_classes), "").normalize_str(everything)
        texts = [probe + character for character in CHARACTERS]
        for portable in (True, False):
            _C.set_portable_only(portable)
            ids, offsets = ours.encode_packed(texts)
            joined = (ids[offsets[:-1]] != vocab[probe]).nonzero().flatten().tolist()
            assert [CHARACTERS[index] for index in joined] == list(expected)


def test_prefix_space():
    text = edited_json(lambda spec: spec["pre_tokenizer"].update(add_prefix_space=True))
    assert_same_ids(*with_oracle(text), random_texts(500, 30))


@pytest.mark.parametrize("split_special_tokens", [False, True])
def test_overlapping_added_tokens(split_special_tokens):
    oracle = Oracle.from_str(trained_json())
    oracle.add_special_tokens(["<a>", "<a><b>", AddedToken("b>é", normalized=True)])
    oracle.add_tokens(["a><", "  ", "    ", "the", AddedToken("é<", normalized=False)])
    texts = random_texts(2000, 20, fragments=["<a>", "<b>", *"<>ab é", "  ", "the"])
    assert_same_ids(*with_oracle(oracle.to_str()), texts, split_special_tokens=split_special_tokens)


def test_added_tokens_are_numbered_as_the_oracle_does():
    def misnumber(spec):
        first = spec["added_tokens"][0]
        spec["added_tokens"] += [
            first | {"content": x, "id": 4000} for x in ("<x>", "a", "", "<y>")
        ]

    ours, oracle = with_oracle(edited_json(misnumber))
    assert_same_ids(ours, oracle, ["<x>a<y>"])
    assert ours.vocab_size == oracle.get_vocab_size()


def test_an_added_token_takes_the_id_of_another_in_a_vocabulary_with_gaps():
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "special"], False)
    spec = {
        "added_tokens": [{"id": 2, "content": x, "normalized": True, **flags} for x in "Xb"],
        "normalizer": {"type": "Lowercase"},
        "model": {"type": "WordLevel", "vocab": {"?": 0, "b": 2}, "unk_token": "?"},
    }
    assert_same_ids(*with_oracle(json.dumps(spec)), ["axa", "aba"])


def lowercased_with(*contents):
    def edit(spec):
        spec["normalizer"] = {"type": "BertNormalizer", "clean_text": True, "lowercase": True}
        spec["normalizer"]["handle_chinese_chars"] = False
        flags = spec["added_tokens"][0] | {"normalized": True, "special": False}
        spec["added_tokens"] += [flags | {"content": content} for content in contents]

    return edited_json(edit)


def test_the_lowest_id_wins_among_added_tokens_that_normalize_alike():
    """The oracle picks one at random each time that it loads the file."""
    ours, oracle = with_oracle(lowercased_with("<X>", "<x>"))
    ids = [oracle.token_to_id("<X>"), oracle.token_to_id("<x>")]
    assert oracle.encode("<x>").ids[0] in ids
    assert ours.encode("<x><X>") == [min(ids)] * 2


def test_an_added_token_that_normalizes_to_nothing_never_matches():
    """The oracle cuts between all bytes, and panics inside a character."""
    ours = hotops.Tokenizer(lowercased_with("\u200b"))
    assert_same_ids(ours, Oracle.from_str(lowercased_with()), ["the \u200b中", "\u200b"])


def test_vocabulary(tokenizer):
    spec = json.loads(trained_json())
    vocab = spec["model"]["vocab"] | {"<|endoftext|>": spec["added_tokens"][0]["id"]}
    assert tokenizer.vocab_size == max(vocab.values()) + 1
    assert {token: tokenizer.token_to_id(token) for token in vocab} == vocab
    assert {tokenizer.id_to_token(id): id for id in vocab.values()} == vocab
    assert tokenizer.token_to_id("no such token") is None
    assert tokenizer.id_to_token(-1) is tokenizer.id_to_token(tokenizer.vocab_size) is None


@pytest.mark.parametrize("num_threads", [1, 2, 7])
def test_all_calls_agree(tokenizer, num_threads):
    texts = ["", *documents(PROSE), "", "", "café" * 9, *random_texts(200, 500), ""]
    expected = [tokenizer.encode(text) for text in texts]
    assert tokenizer.encode_batch(iter(texts), num_threads=num_threads) == expected
    assert tokenizer.encode_batch(map(str.encode, texts), num_threads=num_threads) == expected
    ids, offsets = tokenizer.encode_packed(texts, num_threads=num_threads)
    assert (ids.dtype, offsets.dtype, offsets[0]) == (torch.int32, torch.int64, 0)
    assert [part.tolist() for part in ids.split(offsets.diff().tolist())] == expected


@pytest.mark.parametrize("texts", [[], [""], ["", ""]])
def test_nothing_to_encode(tokenizer, texts):
    ids, offsets = tokenizer.encode_packed(texts)
    assert (ids.tolist(), offsets.tolist()) == ([], [0] * (len(texts) + 1))


@pytest.mark.parametrize("character", "a ^")
def test_a_million_of_one_character(tokenizer, character):
    assert_same_ids(tokenizer, Oracle.from_str(trained_json()), [character * 1_000_000])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ok\ud800bad", "U.D800 at position 2"),
        ("🙂" * 40 + "\udfff", "U.DFFF at position 40"),
        ("é" * 21 + "\ud800" + "中" * 30, "U.D800 at position 21"),
        (b"ok\xffbad", "0xFF at position 2"),
        (b"a" * 63 + b"\xe2\x82", "0xE2 at position 63"),
        (b"\xc0\x80", "0xC0 at position 0"),
        (b"\xed\xa0\x80", "0xED at position 0"),
        (b"\xf4\x90\x80\x80", "0xF4 at position 0"),
    ],
    ids=ascii,
)
def test_invalid_text_is_named_by_position(tokenizer, text, message):
    with pytest.raises(ValueError, match=message):
        tokenizer.encode(text)
    with pytest.raises(ValueError, match=f"text 1: .*{message}"):
        tokenizer.encode_packed([PROSE, text, PROSE, text], num_threads=3)


def test_a_bad_token_is_named(tokenizer):
    with pytest.raises(ValueError, match=r"token: .*U\+D800 at position 2"):
        tokenizer.token_to_id("ok\ud800")
    with pytest.raises(TypeError, match="token: expected str or bytes, got int"):
        tokenizer.token_to_id(7)


def test_bad_arguments(tokenizer):
    with pytest.raises(TypeError, match="expected str or bytes, got list"):
        tokenizer.encode(["a"])
    with pytest.raises(TypeError, match="text 1: expected str or bytes, got NoneType"):
        tokenizer.encode_batch(["a", None])
    with pytest.raises(TypeError, match="got one text"):
        tokenizer.encode_packed("abc")
    for call in (tokenizer, tokenizer.encode_batch, lambda texts: tokenizer.train(texts, 300)):
        with pytest.raises(TypeError, match="got a dict"):
            call({"text": ["a b"]})
    for call in (tokenizer, tokenizer.encode):
        with pytest.raises(TypeError, match=r"add_special_tokens to be a bool, but got None"):
            call("a", add_special_tokens=None)
    with pytest.raises(TypeError, match="skip_special_tokens"):
        tokenizer.decode([1], skip_special_tokens="no")
    with pytest.raises(TypeError, match="id to be an integer"):
        tokenizer.id_to_token("a")
    with pytest.raises(ValueError, match="pad_token to be from 0 to 2,999"):
        tokenizer(["a"], padding=True, pad_token=tokenizer.vocab_size)
    with pytest.raises(ValueError, match="num_threads"):
        tokenizer.encode_batch(["a"], num_threads=0)
    with pytest.raises(ValueError, match="cache_bytes"):
        hotops.Tokenizer(trained_json(), cache_bytes=-1)
    with pytest.raises(TypeError, match="cache_bytes"):
        hotops.Tokenizer(trained_json(), cache_bytes=1e6)
