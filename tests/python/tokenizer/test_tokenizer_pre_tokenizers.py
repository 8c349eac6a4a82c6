"""Each pre-tokenizer gives the oracle's ids, offsets and word indices, alone and in sequences."""

import json
import random
import re

import pytest
import tokenizers
from tokenizer_samples import CHARACTERS, FRAGMENTS, random_texts

from hotops import Tokenizer

BEHAVIORS = ["Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"]
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
PARTS = [*FRAGMENTS, *"--_▁▁あアー\u0378", "<s>"]
TEXTS = [*random_texts(150, 12, fragments=PARTS), *random_texts(10, 300, fragments=PARTS)]


def split(pattern, behavior="Isolated", invert=False):
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": invert}


def byte_level(**options):
    return {"type": "ByteLevel", "trim_offsets": False, **options}


def metaspace(replacement="▁", **options):
    return {"type": "Metaspace", "replacement": replacement, **options}


def sequence(*steps):
    return {"type": "Sequence", "pretokenizers": steps}


BY_CLASS = [
    *({"type": name} for name in ["Whitespace", "WhitespaceSplit", "BertPreTokenizer"]),
    *({"type": name} for name in ["Punctuation", "UnicodeScripts"]),
    {"type": "Digits", "individual_digits": True},
]
STEPS = [
    *BY_CLASS,
    {"type": "Digits", "individual_digits": False},
    *({"type": "Punctuation", "behavior": behavior} for behavior in BEHAVIORS),
    *({"type": "CharDelimiterSplit", "delimiter": delimiter} for delimiter in " 中"),
    {"type": "FixedLength"},
    {"type": "FixedLength", "length": 2},
    *(
        byte_level(add_prefix_space=prefix, use_regex=regex)
        for prefix in (False, True)
        for regex in (False, True)
    ),
    *(
        metaspace(prepend_scheme=scheme, split=splits)
        for scheme in ("always", "first", "never")
        for splits in (False, True)
    ),
    metaspace(add_prefix_space=True, str_rep="▁"),
    metaspace(add_prefix_space=False, prepend_scheme="never"),
    *(metaspace(marker) for marker in " _🙂"),
    *(
        split(pattern, behavior, invert)
        for pattern in ({"String": "-"}, {"String": ""}, {"Regex": r"\s*"}, {"Regex": GPT2})
        for behavior in BEHAVIORS
        for invert in (False, True)
    ),
    split({"String": "'s"}, "Removed"),
    split({"String": "."}),
]


def tokenizer_json(pre_tokenizer):
    """The ids spell out the text of each piece and show where it starts."""
    letters = sorted({*"".join(PARTS), *tokenizers.pre_tokenizers.ByteLevel.alphabet()})
    tokens = ["<s>", "<unk>", *letters, *("##" + letter for letter in letters)]
    model = {
        "type": "WordPiece",
        "vocab": {token: index for index, token in enumerate(tokens)},
        "unk_token": "<unk>",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": 0, "content": "<s>", "special": True, **flags}]
    return json.dumps({"added_tokens": added, "pre_tokenizer": pre_tokenizer, "model": model})


def assert_as_oracle(pre_tokenizer, texts):
    text_of_file = tokenizer_json(pre_tokenizer)
    ours = Tokenizer(text_of_file, cache_bytes=1 << 16)
    oracle = tokenizers.Tokenizer.from_str(text_of_file)
    for text in texts:
        expected = oracle.encode(text)
        ids, _, offsets, words = ours._engine.trace(text, False)
        same = (ids, offsets, words) == (expected.ids, expected.offsets, expected.word_ids)
        assert same, (pre_tokenizer, text[:100])
        assert ours.encode(text) == ids, (pre_tokenizer, text[:100])


@pytest.mark.parametrize("step", STEPS, ids=lambda step: "-".join(map(str, step.values()))[:70])
def test_each_step(step):
    assert_as_oracle(step, TEXTS)


def test_random_sequences():
    rng = random.Random(0)
    for _ in range(200):
        assert_as_oracle(sequence(*rng.choices(STEPS, k=rng.randint(2, 4))), rng.sample(TEXTS, 15))


def test_nested_and_empty_sequences():
    assert_as_oracle(sequence(sequence(), sequence(BY_CLASS[1], metaspace())), TEXTS)


@pytest.mark.parametrize("step", BY_CLASS, ids=lambda step: step["type"])
def test_every_code_point(step):
    assert_as_oracle(step, ["a" + "".join(CHARACTERS)])


@pytest.mark.parametrize("step", [metaspace(), byte_level(add_prefix_space=True), *BY_CLASS[:3]])
def test_a_long_text(step):
    assert_as_oracle(step, ["".join(random.Random(0).choices(PARTS, k=40_000))])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"type": "Sentences"}, "pre_tokenizer: Sentences is not supported"),
        (sequence(split({"String": "a"}, "Kept")), "pretokenizers[0].behavior: Kept is not"),
        (split({"Glob": "*"}), "pattern: expected either a String or a Regex"),
        (byte_level(), "add_prefix_space: expected true or false"),
        (metaspace("ab"), "replacement: expected one character"),
        (metaspace(prepend_scheme="last"), "prepend_scheme: last is not supported"),
        (metaspace(add_prefix_space=False), "add_prefix_space: false needs"),
        ({"type": "FixedLength", "length": 0}, "length: expected 1 or more"),
        (sequence(*[metaspace()] * 1000), "expected at most 64"),
    ],
)
def test_faults_are_named(step, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Tokenizer(tokenizer_json(step))
