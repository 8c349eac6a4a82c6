"""`Tokenizer.from_tiktoken`, against tiktoken."""

import base64
import codecs
import json
import random

import pytest
import tiktoken
import tokenizers
from interface_samples import WORDS, real_json
from tiktoken_ext import openai_public
from tokenizer_samples import PROSE, documents, random_texts, read_xz, trained_json
from transformers.convert_slow_tokenizer import bytes_to_unicode

import hotops

TEXTS = [
    *random_texts(1000, 30, fragments=[*WORDS, "\n", "\r\n", "/", "HTTP", "123", "\u200d", "_"]),
    PROSE[:9000],
]
PATTERN = openai_public.r50k_pat_str
END = {"<|endoftext|>": 5000}


def ranks_of(text):
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    spec = json.loads(text)
    added = {token["content"] for token in spec["added_tokens"]}
    vocab = spec["model"]["vocab"]
    return {bytes(map(byte_of.get, each)): vocab[each] for each in vocab if each not in added}


def encoding_of(ranks, pattern=PATTERN, special_tokens=END):
    return tiktoken.Encoding(
        "test", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special_tokens
    )


def published(monkeypatch, name, ranks):
    """One of tiktoken's own encodings, with these ranks in place of a download."""
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *args, **kwargs: ranks)
    spec = getattr(openai_public, name)()
    return encoding_of(ranks, spec["pat_str"], spec["special_tokens"])


def assert_same(ours, oracle, texts=TEXTS):
    found = zip(
        ours.encode_batch(texts), ours.encode_batch(texts, split_special_tokens=True), strict=True
    )
    for text, (ids, ordinary) in zip(texts, found, strict=True):
        assert ids == oracle.encode(text, allowed_special="all"), ascii(text[:200])
        assert ordinary == oracle.encode_ordinary(text), ascii(text[:200])
        assert ours.decode(ids[1:]) == oracle.decode(ids[1:])


def rank_lines():
    return [
        b"%s %d" % (base64.b64encode(token), rank)
        for token, rank in ranks_of(trained_json()).items()
    ]


@pytest.mark.parametrize("name", ["r50k_base", "p50k_edit", "cl100k_base", "o200k_base"])
def test_published_patterns(monkeypatch, name):
    oracle = published(monkeypatch, name, ranks_of(trained_json()))
    assert_same(hotops.Tokenizer.from_tiktoken(oracle), oracle)


@pytest.mark.parametrize(("file", "name"), [("gpt2", "r50k_base"), ("llama-3.1", "cl100k_base")])
def test_real_ranks(monkeypatch, data_dir, file, name):
    ranks = ranks_of(real_json(data_dir, file))
    oracle = encoding_of(
        ranks, published(monkeypatch, name, {b"a": 0})._pat_str, {"<|end": 128_001}
    )
    texts = documents(read_xz(data_dir / "text" / "multilingual.txt.xz"))[::60]
    words = [token.decode(errors="ignore") for token in list(ranks)[::7]]
    assert_same(hotops.Tokenizer.from_tiktoken(oracle), oracle, TEXTS + texts + words)


@pytest.mark.parametrize(
    "pattern",
    [
        r"[^\s|]+|\s+|\|",
        r"\B\w|[\W\d]{2}|[^\w ]",
        r"\pL+|\d{1,2}+",
        r"^.|.$|\w+",
        r"(?i)[a-s]+|[^\x41-\u007a]{2}?|.",
        r"(?P<word>[\p{Han}é]+)|(?:'s|\s){1,3}+|[\s\S]",
        r"\b\w{1,4}|(?<=\s)\W|[\]\[^$]|\U0001F642",
        r"[\p{L}&&[^\p{Han}]]+|\P{L}",
    ],
)
def test_other_patterns(pattern):
    oracle = encoding_of(ranks_of(trained_json()), pattern)
    assert_same(hotops.Tokenizer.from_tiktoken(oracle), oracle)


@pytest.mark.parametrize("pattern", [r"(?s).+", r"[[:alpha:]]+", r"[a-z--c]", r"\<a", r"\b{end}"])
def test_patterns_that_would_be_misread_are_refused(pattern):
    with pytest.raises(ValueError, match=r"pattern: .* at position \d+ is not supported"):
        hotops.Tokenizer.from_tiktoken(encoding_of(ranks_of(trained_json()), pattern))


def test_ranks_that_no_trainer_made():
    """Tokens in any order, with several ways to merge to them or none."""
    for seed in range(30):
        rng = random.Random(seed)
        words = {"".join(rng.choices("abc", k=rng.randrange(2, 6))): None for _ in range(40)}
        tokens = [bytes([byte]) for byte in range(256)] + [word.encode() for word in words]
        oracle = encoding_of({token: rank for rank, token in enumerate(tokens)})
        texts = random_texts(100, 30, seed, "aaabbbcc ")
        assert_same(hotops.Tokenizer.from_tiktoken(oracle), oracle, texts)


def test_a_special_token_that_is_one_word_cannot_be_split():
    ranks = {bytes([byte]): byte for byte in range(256)} | {b"abc": 256}
    oracle = encoding_of(ranks, special_tokens={"END": 300})
    ours = hotops.Tokenizer.from_tiktoken(oracle)
    assert ours.encode("abc END") == oracle.encode("abc END", allowed_special="all")
    with pytest.raises(ValueError, match="'END' can't be read as ordinary text"):
        ours.encode("END", split_special_tokens=True)


def test_special_tokens_that_share_an_id(monkeypatch, tmp_path):
    oracle = published(monkeypatch, "o200k_harmony", ranks_of(trained_json()))
    hotops.Tokenizer.from_tiktoken(oracle).save(tmp_path / "tokenizer.json")
    ours = hotops.Tokenizer.from_file(tmp_path / "tokenizer.json")
    text = "<|start|>a<|endofprompt|> <|reserved_200018|><|reserved_201000|>"
    assert ours.encode(text) == oracle.encode(text, allowed_special="all")
    assert ours.encode(text, split_special_tokens=True) == oracle.encode_ordinary(text)
    loaded = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert loaded.encode("<|endofprompt|>").ids == [200018]


def test_tokenizers_loads_what_is_saved(monkeypatch, tmp_path):
    oracle = published(monkeypatch, "cl100k_base", ranks_of(trained_json()))
    hotops.Tokenizer.from_tiktoken(oracle).save(tmp_path / "tokenizer.json")
    loaded = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    expected = [oracle.encode(text, allowed_special="all") for text in TEXTS]
    assert [each.ids for each in loaded.encode_batch(TEXTS)] == expected


@pytest.mark.parametrize(
    "write",
    [
        lambda lines: b"\n".join(lines) + b"\n",
        lambda lines: codecs.BOM_UTF8 + b"\r\n".join(lines),
        lambda lines: b"\n" + b" \n\n ".join(lines[::-1]).replace(b"= ", b"=\t"),
        # Whisper's file ends with an empty token.
        lambda lines: b"\n".join([*lines, b"= 4000"]),
    ],
)
def test_rank_file(tmp_path, write):
    path = tmp_path / "ranks.tiktoken"
    path.write_bytes(write(rank_lines()))
    ours = hotops.Tokenizer.from_tiktoken(path, PATTERN, END)
    assert_same(ours, encoding_of(ranks_of(trained_json())), TEXTS[:200])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"YWJj", "line 3: expected a token in base64"),
        (b"YWJ 4000", "line 3: expected a token in base64"),
        (b"YWJj -1", "line 3: expected a token in base64"),
        (b"IQ== 4000", "line 3: an earlier line has"),
        (b"YWJjZGVm 0", "line 3: an earlier line has"),
        (b"", "ranks.tiktoken: expected a rank for every byte, but 0x23 has none"),
        (b"YQ==YWJj 4000", "line 3: expected a token in base64"),
        (b"YWJj" * 342 + b" 4000", "line 3: expected a token of at most 1,024 bytes"),
        (b"YWJjZGVm 2097151", "line 3: .* a rank of at most 2,097,150"),
    ],
    ids=range(9),
)
def test_bad_rank_file(tmp_path, line, message):
    lines = rank_lines()
    lines[2] = line
    path = tmp_path / "ranks.tiktoken"
    path.write_bytes(b"\n".join(lines))
    with pytest.raises(ValueError, match=message):
        hotops.Tokenizer.from_tiktoken(path, PATTERN)


def test_bad_arguments():
    with pytest.raises(TypeError, match="pattern: a rank file needs"):
        hotops.Tokenizer.from_tiktoken("cl100k_base")
    with pytest.raises(TypeError, match=r"expected a tiktoken\.Encoding"):
        hotops.Tokenizer.from_tiktoken({b"a": 0})
    with pytest.raises(ValueError, match="also an ordinary token's"):
        hotops.Tokenizer.from_tiktoken(encoding_of(ranks_of(trained_json())), None, {"<s>": 7})
