import base64
import itertools
import json
import random
import struct
import unicodedata

import pytest
import tokenizers
from tokenizer_samples import CHARACTERS, random_texts, read_xz, with_oracle

import hotops

FORMS = ["NFC", "NFD", "NFKC", "NFKD"]
BERT_OPTIONS = ["clean_text", "handle_chinese_chars", "strip_accents", "lowercase"]
FRAGMENTS = [
    *"aAeEZ   \t\r\n\x00\x01\x7f\x85\xa0\xad\u200b\u3000\ufffd\ue000\U000e0001",
    *"éÅǖệİΣẛﬁ™©½，ﷺ㌀中\uf900\U0002f800𝐀𐐀🙂🇫▁",
    *"\u0301\u0302\u0316\u0323\u0327\u0334\u0344\u0345\u0f71\u0f73\u1df6\u302e\u08d4\U0001d165",
    *"\u1100\u1161\u11a7\u11a8가각ㄱㅏかｶ\u3099\uff9e\u09c7\u09be\u0958\u0915\u093c\u094d\u093e",
    *"\u200c\u200d\u0600\u0d4e\ufe0f",
    *["\r\n", "plain words of ASCII", "UPPER CASE WORDS"],
]
# Keys of every width, some of them the start of a grapheme, and results of every length.
RULES = {
    "\x01": "",
    "\u200b": "",
    "\r": "<CR>",
    "\n": " ",
    "A": "a",
    "e\u0301": "é",
    "Z\u0323\u0302": "long key",
    "\u0316": "_",
    "©": "(c)",
    "™": "TM",
    "\u0600": "#",
    "\u0915": "k",
    "\u1100": "g",
    "\u1161": "",
    "가": "ga",
    "ﷺ": "more than sixteen bytes",
    "🙂": ":)",
}


def charsmap(rules):
    """A double array that gives each node a block of its own."""
    units, blocks, replacements = [0] * 256, {}, b""

    def block_of(node):
        if node not in blocks:
            blocks[node] = len(units)
            units[node] |= (node ^ len(units)) << 10
            units.extend([0] * 256)
        return blocks[node]

    for key, replacement in rules.items():
        node = 0
        for label in key.encode():
            node = block_of(node) ^ label
            units[node] |= label
        units[node] |= 1 << 8
        units[block_of(node)] = 1 << 31 | len(replacements)
        replacements += replacement.encode() + b"\0"
    return struct.pack(f"<{len(units) + 1}I", 4 * len(units), *units) + replacements


def precompiled(blob):
    return {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(blob).decode()}


def bert(*flags):
    return {"type": "BertNormalizer", **dict(zip(BERT_OPTIONS, flags, strict=True))}


def replace(content, **pattern):
    return {"type": "Replace", "pattern": pattern, "content": content}


def strip(left, right):
    return {"type": "Strip", "strip_left": left, "strip_right": right}


def sequence(*steps):
    return {"type": "Sequence", "normalizers": list(steps)}


BY_CHARACTER = {
    **{name: {"type": name} for name in [*FORMS, "Lowercase", "StripAccents", "Nmt", "ByteLevel"]},
    "bert": bert(True, True, None, True),
    "bert-cased": bert(True, True, None, False),
}
NORMALIZERS = {
    **BY_CHARACTER,
    "precompiled": precompiled(charsmap(RULES)),
    "strip": strip(True, True),
    "strip-left": strip(True, False),
    "strip-right": strip(False, True),
    "prepend": {"type": "Prepend", "prepend": "▁x"},
    "replace-byte": replace("▁", String=" "),
    "replace-byte-by-nothing": replace("", String=" "),
    "replace-byte-by-much": replace("<one space>", String=" "),
    "replace-string": replace("é", String="\r\n"),
    "replace-regex": replace(" ", Regex=r"\s+"),
}
NORMALIZERS["sequence"] = sequence(
    sequence(*map(NORMALIZERS.get, ["replace-string", "NFKD", "StripAccents"])),
    *map(NORMALIZERS.get, ["Lowercase", "precompiled", "strip", "prepend", "replace-byte"]),
)


def spec(normalizer, pre_tokenizer=None):
    """A tokenizer whose ids are the bytes of the normalized text."""
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    model = {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True}
    return json.dumps({"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "model": model})


def normalized(ours, texts):
    ids, offsets = ours.encode_packed(texts)
    data = ids.byte().numpy().tobytes()
    return [data[start:end].decode() for start, end in itertools.pairwise(offsets.tolist())]


def assert_same_text(normalizer, texts):
    ours, oracle = with_oracle(spec(normalizer))
    for text, result in zip(texts, normalized(ours, texts), strict=True):
        assert ascii(result) == ascii(oracle.normalizer.normalize_str(text)), ascii(text)


def assert_same_offsets(normalizer, texts):
    source = spec(normalizer)
    ours, oracle = hotops._C.Tokenizer(source, 0), tokenizers.Tokenizer.from_str(source)
    for text in texts:
        ids, _, offsets, _ = ours.trace(text, False)
        expected = oracle.encode(text)
        assert (ids, offsets) == (expected.ids, expected.offsets), ascii(text)


def assert_same_on_random_texts(normalizer, count=600):
    texts = random_texts(count, 8, 0, FRAGMENTS) + random_texts(count // 10, 200, 1, FRAGMENTS)
    assert_same_text(normalizer, texts)
    assert_same_offsets(normalizer, texts)


def in_context(context, characters):
    filled = [context.replace("_", character) for character in characters]
    return ["".join(filled[start : start + 64]) for start in range(0, len(filled), 64)]


def planes_in_use():
    return [c for c in CHARACTERS if c < "\U00020000" or "\U000e0000" <= c < "\U000e1000"]


@pytest.fixture(scope="module")
def t5_map(data_dir):
    return json.loads(read_xz(data_dir / "tokenizers" / "t5-small.json.xz"))["normalizer"]


@pytest.mark.parametrize("name", BY_CHARACTER)
def test_every_code_point(name):
    characters = planes_in_use() if name == "ByteLevel" else CHARACTERS
    assert_same_text(BY_CHARACTER[name], in_context("_", characters))


@pytest.mark.parametrize("name", [*FORMS, "bert"])
def test_code_points_among_marks(name):
    # BERT keeps the marks U+302E and U+1D165.
    context = "a\u302e_\U0001d165 " if name == "bert" else "a\u0345_\u0334\u0301"
    assert_same_text(BY_CHARACTER[name], in_context(context, planes_in_use()))


@pytest.mark.parametrize("form", ["NFC", "NFKC"])
def test_decomposed_characters_compose(form):
    decomposed = [unicodedata.normalize("NFD", character) for character in planes_in_use()]
    texts = in_context("_", [parts for parts in decomposed if len(parts) > 1])
    assert_same_text({"type": form}, texts)
    assert_same_offsets({"type": form}, texts)


@pytest.mark.parametrize("name", NORMALIZERS)
def test_text_and_offsets(name):
    assert_same_on_random_texts(NORMALIZERS[name])


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=4)), ids=str)
def test_bert_options(flags):
    assert_same_on_random_texts(bert(*flags), count=200)


@pytest.mark.parametrize("name", NORMALIZERS)
def test_metaspace_sees_whether_the_start_was_removed(name):
    first = {"type": "Metaspace", "replacement": "^", "prepend_scheme": "first", "split": False}
    ours, oracle = with_oracle(spec(NORMALIZERS[name], first))
    texts = random_texts(500, 5, 2, FRAGMENTS)
    for text, ids in zip(texts, ours.encode_batch(texts), strict=True):
        assert ids == oracle.encode(text).ids, ascii(text)


def test_t5_map(t5_map):
    assert_same_text(t5_map, in_context("_", CHARACTERS))
    assert_same_text(t5_map, in_context("_\u0301 a_ ", planes_in_use()))
    assert_same_on_random_texts(t5_map)


@pytest.mark.parametrize(
    "context",
    [
        "A_ _A\u0301 _\u0316\u0316 ",
        "_\u200d©\u0301 ©_\u200d©\u0301 ",
        "_\u094d\u0915\u0301 \u0915_\u0915\u0301 ",
        "_\u1161\u0301 \u0600\u1100_ ",
    ],
    ids=["marks", "emoji", "conjuncts", "hangul"],
)
def test_precompiled_finds_the_same_graphemes(context):
    ideographs = range(0x3500, 0x9F00)
    characters = [character for character in planes_in_use() if ord(character) not in ideographs]
    assert_same_text(NORMALIZERS["precompiled"], in_context(context, characters))


def test_empty_strings():
    texts = random_texts(100, 5, 3, FRAGMENTS)
    assert_same_text({"type": "Prepend", "prepend": ""}, texts)
    assert_same_text(replace("-", String=""), texts)
    assert_same_offsets(replace("-", String=""), texts)


@pytest.mark.parametrize("name", ["NFC", "NFKD", "bert", "precompiled"])
def test_a_million_marks(name):
    ours = hotops.Tokenizer(spec(NORMALIZERS[name]))
    text = "e" + "\u302e\U0001d165\u0301\u0316" * 250_000
    (result,) = normalized(ours, [text])
    oracle = tokenizers.Tokenizer.from_str(spec(NORMALIZERS[name]))
    is_same = result == oracle.normalizer.normalize_str(text)
    assert is_same


@pytest.mark.parametrize("kind", [{}, {"type": "Bert"}, {"type": None}], ids=str)
def test_older_files_are_known_by_their_options(kind):
    others = [] if kind.get("type") else ["strip", "prepend", "replace-byte", "sequence"]
    for name in ["bert", *others]:
        options = {key: value for key, value in NORMALIZERS[name].items() if key != "type"}
        assert_same_on_random_texts(options | kind, count=50)


def nested(depth):
    return {"normalizers": [nested(depth - 1)] if depth else []}


@pytest.mark.parametrize(
    ("normalizer", "message"),
    [
        (sequence({"type": "NFC"}, {"type": "Upper"}), r"normalizers\[1\]: Upper is not supported"),
        (sequence(None), r"normalizers\[0\]: expected an object"),
        ({}, "normalizer: .* not supported"),
        (nested(30), "nested too deeply"),
        ({"type": "Strip", "strip_left": True}, "strip_right: expected true or false"),
        ({"type": "Prepend"}, "prepend: expected a string"),
        ({"type": "Precompiled", "precompiled_charsmap": None}, "charsmap: expected a string"),
        ({"type": "Precompiled", "precompiled_charsmap": "AA?A"}, "expected base 64"),
        (precompiled(b""), "the map is empty"),
        (precompiled(bytes(4)), "the map is empty"),
        (precompiled(b"\xff" * 12), "ends inside its trie"),
        (precompiled(charsmap({"a": "é"})[:-2]), "not UTF-8"),
        (precompiled(charsmap({"a": "bc", "d": "e"})[:-4]), "leads to no replacement"),
        (precompiled(charsmap({"a": "b" * 256})), "over 255 bytes"),
        (sequence(*[{"type": "NFC"}] * 33), "more than 32 steps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_normalizers_are_refused(normalizer, message):
    with pytest.raises(ValueError, match=message):
        hotops.Tokenizer(spec(normalizer))


def test_damaged_maps_are_refused_or_give_text():
    rng = random.Random(0)
    texts = random_texts(20, 50, 4, FRAGMENTS)
    intact = charsmap(RULES)
    in_use = [position for position, byte in enumerate(intact) if byte]
    for _ in range(100):
        blob = bytearray(intact)
        blob[rng.choice(in_use)] = rng.randrange(256)
        try:
            ours = hotops.Tokenizer(spec(precompiled(blob)))
        except ValueError:
            continue
        results = normalized(ours, texts)
        assert all(
            len(result) <= 255 * len(text) for text, result in zip(texts, results, strict=True)
        )
