"""Regexes are written for Oniguruma and run on PCRE2; the matches must be the same."""

import functools
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from tokenizer_samples import CHARACTERS, FRAGMENTS, random_texts

from hotops import Tokenizer
from hotops._native import _C

BLOOM = " ?[^(\\s|[.,!?…。，、।۔،])]+"
KIMI = (
    r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def splitting_json(regex):
    # An empty match shows in how the pieces merge.
    split = {"pattern": {"Regex": regex}, "behavior": "MergedWithNext", "invert": False}
    model = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    return json.dumps({"pre_tokenizer": {"type": "Split", **split}, "model": model})


def matching_json(regex):
    spec = json.loads(splitting_json(regex))
    spec["pre_tokenizer"] |= {"behavior": "Removed", "invert": True}
    return json.dumps(spec)


def load(regex):
    return Tokenizer(matching_json(regex), cache_bytes=0)


def assert_same_matches(regex, texts, views=(matching_json, splitting_json)):
    for view in views:
        ours, oracle = _C.Tokenizer(view(regex), 0), tokenizers.Tokenizer.from_str(view(regex))
        for text in texts:
            assert ours.trace(text, False)[2] == oracle.encode(text).offsets, (regex, text[:100])


@functools.cache
def telling_characters():
    """Every character of the planes in use, but few of those in long uniform stretches."""
    uniform = re.compile(
        "[\u3401-\u4dbe\u4e01-\u9ffe\uac01-\ud7a2\ue001-\uf8fe\U00020001-\U000dffff]"
    )
    return "".join(
        each
        for each in CHARACTERS
        if ord(each) % 997 == 0 or (each < "\U000e0200" and not uniform.match(each))
    )


@pytest.mark.parametrize("regex", [r"\p{L}+", r"[^\s\p{L}\p{N}]+"])
def test_the_commonest_classes_on_every_code_point(regex):
    assert_same_matches(regex, ["".join(CHARACTERS)], [matching_json])


PROPERTIES = """L LC Lu Ll Lt Lm Lo M Mn Mc Me N Nd Nl No P Pd Po S Sm So Z Zs C Cf Cn Any Assigned
    Alpha Upper Lower Cased Alnum Word Punct Graph Print Han Hiragana Katakana Hangul Latin
    Cyrillic Arabic Thai Common Emoji Extended_Pictographic ^L lowercase-letter"""
POSIX = "alnum alpha ascii blank cntrl digit graph lower print punct space upper word ^xdigit"
CLASSES = [
    *(rf"\p{{{name}}}" for name in PROPERTIES.split()),
    *(f"[[:{name}:]]" for name in POSIX.split()),
    *[
        r"\s",
        r"\S",
        r"\w",
        r"\W",
        r"[\w]",
        r"[\W]",
        r"[\p{Word}]",
        r"\d",
        r"\h",
        r".",
        r"\P{^N}",
        r"[\p{L}&&[^\p{Han}]]",
    ],
    *[r"(?i)[\p{Lu}]", r"(?i)[^\p{Ll}]", r"(?i)\p{Lu}", r"(?i)[a-z]"],
]


@pytest.mark.parametrize("regex", CLASSES)
def test_classes(regex):
    assert_same_matches(regex + "+", [telling_characters()], [matching_json])


SYNTAX = r"""
    ^ $ ^a a$ \A. .\z .\Z \Ga \b \B a* |a a| (?:a|)*b a{1,2}+ a{2}? a{2}+ a{,2} a{,} a{2,1}a a{
    a{1,2}? a{0} a** a++a a(?i)b|c (?m). (?i)a(?-i:b) (?x)a#b a(?#\))+ (.)\1 (?<name>a)b (?>a|ab)c
    (?<=a|bc)b (?<!a)b a(?=b) \R \N \O \pL \xc3\xa9 \x{e9} \u00e9 \012 \v \. []a] [^]a] [\w-]
    [a-c-e] [--a] [a&&] [^a-z&&b] [a[^b]] [:a:] [\b] \x{d800} [\x{0}-\x{7fffffff}]
    (?i)ss (?i)ß (?i)[ß] (?i)s(?:s) (?i)(?:ab)+ (?i)k
    (?>\d+?|b\n|.{2}.??[^a]*)(?!b|a) (?:[ab]|\P{L}^|)[ab]*?\P{L}+| a+\R?+b|\p{L}
    (a+)b|(c) (a*|b+)c ^(a+)b (a+b)+c (?>a+|a)a (a+)b\1 (?=a+b)(a) (a{2,}?)b (a{1,2})b a|(\w+)1
"""


@pytest.mark.parametrize("regex", [*SYNTAX.split(), "", "(?x) a + [ ]"])
def test_syntax(regex):
    fragments = [*"aaaabbcAB1 \n\r\v\b-]:.{é²ßẞſsSK\u212a", "pL", "a{,}"]
    assert_same_matches(regex, random_texts(100, 12, fragments=fragments))


@pytest.mark.parametrize("regex", [BLOOM, KIMI, r"\d{1,3}(?=(?:\d{3})*\b)", r"(?i)'s|[\p{L}]+"])
def test_patterns_of_real_models(regex):
    assert_same_matches(regex, random_texts(300, 30, fragments=[*FRAGMENTS, *"(|)…。A々"]))


def test_characters_that_fold_to_several():
    folding = [each for each in CHARACTERS[:0x10000] if len(each.casefold()) > 1]
    text = " ".join(f"{each} {each.casefold()} {each.upper()}" for each in folding)
    for each in folding:
        for regex in (each, each.casefold(), f"[{each}]"):
            assert_same_matches("(?i)" + regex, [text], [matching_json])


def random_regex(rng, depth):
    def item():
        if rng.random() < 0.08:
            return "a?" + rng.choice(["^", "$", r"\b", "(?=a)", r"(?!\S)", "(?<=b)"])
        if depth > 0 and rng.random() < 0.3:
            group = rng.choice(["(", "(?:", "(?>", "(?i:"]) + random_regex(rng, depth - 1) + ")"
            return group + rng.choice(["", "?", "*", "+", "*?", "?+"])
        atom = rng.choice([*"aab .é", r"\s", r"\w", "[^a]", r"\P{L}"])
        return atom + rng.choice(["", "", "", "?", "*", "+", "+?", "*+", "{2}", "{1,2}"])

    sequences = ("".join(item() for _ in range(rng.randrange(4))) for _ in range(rng.randint(1, 3)))
    return "|".join(sequences)


def test_random_regexes():
    rng = random.Random(0)
    texts = random_texts(10, 12, fragments="aaabb  \n1éA!")
    for _ in range(150):
        assert_same_matches(random_regex(rng, 1), texts)


@pytest.mark.parametrize(
    ("regex", "problem"),
    [
        (r"a\Kb", r"\K is not supported"),
        (r"\X", r"\X is not supported"),
        (r"\p{InBasicLatin}", r"\p{InBasicLatin} is not supported"),
        ("(?~a)", "(?~ is not supported"),
        (r"(a\1)", r"\1 without such a group"),
        ("(a?){2}", "a counted repeat"),
        ("(?<=a+)b", "PCRE2 refuses it"),
        ("a{99999999999}", "PCRE2 refuses it"),
        (r"\xe9", "not UTF-8"),
        ("(a", ") is missing"),
        ("a)", "closes no group"),
        ("[a", "ends too soon"),
        ("[b-a]", "backwards"),
        ("*", "nothing to repeat"),
        pytest.param("(" * 10_000, "nested too deeply", id="groups"),
        pytest.param("[" * 10_000, "nested too deeply", id="brackets"),
        pytest.param(r"\b" * 10_000, "too large", id="boundaries"),
    ],
)
def test_refusals_name_the_construct_and_place(regex, problem):
    with pytest.raises(ValueError, match=rf"pre_tokenizer\.pattern\.Regex: .*{re.escape(problem)}"):
        load(regex)


@pytest.mark.parametrize(
    ("regex", "character", "count"),
    [*((KIMI, each, 1) for each in "aA ^中"), ("(a|b)+", "a", 1), (r"\s+x", " ", 0)],
)
def test_a_million_equal_characters(regex, character, count):
    assert len(load(regex).encode(character * 1_000_000)) == count


@pytest.mark.parametrize(
    "regex", [r"\s+$", r"(\s+)$", r"(^\t+|\s+$)", r" *(\n|\r)+ *", r"(?i:'s)| {2,}y", r"(?i)\s+y"]
)
def test_a_failed_run_is_not_tried_again_from_each_character(regex):
    # In quadratic time this would take hours.
    assert load(regex).encode(" " * 2_000_000 + "x") == []


def test_a_runaway_regex_is_an_error():
    with pytest.raises(ValueError, match="backtracks too much"):
        load("(a|aa)+$").encode("a" * 100 + "b")


def test_threads_share_a_regex():
    tokenizer = load(KIMI)
    texts = random_texts(200, 1000)
    expected = [tokenizer.encode(text) for text in texts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tokenizer.encode, texts)) == expected
