"""Real tokenizers give the oracle's ids and text: on a seeded sample, or with --exhaustive."""

import functools
import random
import unicodedata

import pytest
import tokenizers
from tokenizer_samples import (
    CHARACTERS,
    FRAGMENTS,
    REAL_TOKENIZERS,
    documents,
    random_texts,
    read_xz,
)

import hotops
from hotops import _C

# Inside a word, doubled between spaces, after a digit, under a mark, and in a contraction.
CONTEXTS = "a{0}b {0}{0} 1{0}'s\n{0}\u0323 I'{0}"
MORE_FRAGMENTS = [
    *"▁▁#/-_,ĠİΣﬁ½ｶ한ก\u0e33\u0323\u1df6\u200d\ufeff\ufffd",
    *["  ", "\r\n", "\n\n", "'LL", "Hey", "HTTP", "1234", "##", "</w>", "<0x41>", "e\u0301"],
]
TEXTS_AT_ONCE = 200


class Pair:
    """One file in the oracle, and in hotops with the word cache as usual, off and tiny."""

    def __init__(self, json):
        self.oracle = tokenizers.Tokenizer.from_str(json)
        self.ours = hotops.Tokenizer(json)
        self.twins = [hotops.Tokenizer(json, cache_bytes=size) for size in (0, 5000)]

    def expected_ids(self, texts, add_special_tokens=True, split_special_tokens=False):
        self.oracle.encode_special_tokens = split_special_tokens
        encodings = self.oracle.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def assert_same_text(self, sequences, skip):
        expected = self.oracle.decode_batch(sequences, skip_special_tokens=skip)
        for ids, text in zip(sequences, expected, strict=True):
            same = self.ours.decode(ids, skip_special_tokens=skip) == text
            assert same, ids[:100]

    def assert_same(self, texts, **options):
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            batch = texts[start : start + TEXTS_AT_ONCE]
            expected = self.expected_ids(batch, **options)
            results = [each.encode_batch(batch, **options) for each in (self.ours, *self.twins)]
            _C.set_portable_only(True)
            try:
                results.append(self.ours.encode_batch(batch, **options))
            finally:
                _C.set_portable_only(False)
            for way, result in zip(("usual", "off", "tiny", "portable"), results, strict=True):
                assert_same_lists(result, expected, way, batch)
            self.assert_same_text(expected, skip=False)


def assert_same_lists(result, expected, way, texts):
    """Shows only the first difference: pytest's own comparison of long lists takes minutes."""
    for text, ids, wanted in zip(texts, result, expected, strict=True):
        if ids != wanted:
            both = zip([*ids, None], [*wanted, None], strict=False)
            at = next(index for index, (ours, theirs) in enumerate(both) if ours != theirs)
            pytest.fail(f"{way}, id {at}: {ids[at:][:9]} != {wanted[at:][:9]} in {text[:200]!a}")


@pytest.fixture(scope="module", params=REAL_TOKENIZERS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def pair(data_dir, name):
    return Pair(read_xz(data_dir / f"tokenizers/{name}.json.xz"))


@pytest.fixture
def sample(name, exhaustive):
    """Each tokenizer gets another sample."""
    return lambda items, count: items if exhaustive else random.Random(name).sample(items, count)


@functools.cache
def real_text(data_dir, corpus):
    return read_xz(data_dir / f"text/{corpus}.txt.xz")


@functools.cache
def characters_by_category():
    groups = {}
    for character in CHARACTERS:
        groups.setdefault(unicodedata.category(character), []).append(character)
    return list(groups.values())


@pytest.mark.parametrize(
    ("corpus", "count"), [("english", 4), ("multilingual", 12), ("shakespeare", 2)]
)
def test_real_text(pair, data_dir, sample, corpus, count):
    pair.assert_same(sample(documents(real_text(data_dir, corpus)), count))


def test_code_points(pair, sample):
    """Most are unassigned or Han, so a sample takes some of each category."""
    for group in characters_by_category():
        characters = sample(group, min(len(group), 70))
        pair.assert_same(characters)
        pair.assert_same(["".join(map(CONTEXTS.format, run)) for run in documents(characters, 50)])


@pytest.mark.parametrize(("add", "split"), [(True, False), (False, False), (True, True)])
def test_random_text_with_added_tokens(pair, sample, exhaustive, add, split):
    added = [token.content for _, token in sorted(pair.oracle.get_added_tokens_decoder().items())]
    some = added[:5] + random.Random(0).choices(added, k=10)
    near_misses = [part for token in some[:5] for part in (token[:-1], token[1:], token.upper())]
    fragments = FRAGMENTS + MORE_FRAGMENTS + some + near_misses
    texts = random_texts(20_000 if exhaustive else 300, 40, 2 * add + split, fragments)
    texts += [f"{token}a {token} b{token}" for token in sample(added, min(len(added), 100))]
    pair.assert_same(texts, add_special_tokens=add, split_special_tokens=split)


def test_a_huge_document_on_several_threads(pair, data_dir, sample, code_path):
    parts = sample(documents(real_text(data_dir, "multilingual")[:3_000_000], 1000), 270)
    last_added = max(pair.oracle.get_added_tokens_decoder().items())[1].content
    text = "".join(parts[:200]) + last_added + "".join(parts[200:])
    expected = expected_of_one(pair, text)
    for threads in (1, 3):
        result = pair.ours.encode_batch([text], num_threads=threads)
        assert_same_lists(result, expected, f"{threads} threads", [text])


@functools.lru_cache(maxsize=1)
def expected_of_one(pair, text):
    return pair.expected_ids([text])


@pytest.mark.parametrize("skip", [False, True])
def test_any_ids_decode(pair, sample, skip):
    """Low ids are mostly single bytes, which make invalid UTF-8."""
    rng = random.Random(0)
    size = pair.ours.vocab_size
    ids = list(sample(range(size), 2000))
    pool = [*range(1100), *rng.sample(ids, 500), *range(size - 30, size + 2)]
    sequences = documents(ids, 10) + [rng.choices(pool, k=rng.randint(1, 12)) for _ in range(500)]
    pair.assert_same_text(sequences, skip)


def test_vocabulary(pair, sample):
    ours, oracle = pair.ours, pair.oracle
    assert ours.vocab_size == oracle.get_vocab_size()
    for id in sample(range(ours.vocab_size), 2000):
        token = oracle.id_to_token(id)
        assert (ours.id_to_token(id), ours.token_to_id(token)) == (token, oracle.token_to_id(token))
