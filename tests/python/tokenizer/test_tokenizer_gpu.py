"""The GPU gives the CPU engine's ids. tests/cpp runs the same steps without a GPU."""

import functools
import json
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tokenizer_samples import (
    CHARACTERS,
    FRAGMENTS,
    PROSE,
    documents,
    edited_json,
    packed_bytes,
    random_texts,
    read_xz,
    trained_json,
)

import hotops

SUPPORTED = ["gpt2", "llama-3.1", "gpt-oss", "deepseek-v3", "qwen3", "gpt-neox", "roberta-base"]
WITH_NFC = {"qwen3", "gpt-neox"}
CONTEXTS = ["a{0}b", " {0}{0} ", "1{0}'s", "\n{0}\u0323", "I'{0}", ".{0}\n/", "中{0}A", "  {0}1"]
MORE_FRAGMENTS = [
    *"/-_,Ж한の・ǅʰ\u3099\u0323\u09c7\u09be\u200b",
    *["    ", "\r\n", "'LL", "Hey", "HTTP", "1234", "<mask>", "<s>", "<think>", "<|eot_id|>"],
]


@pytest.fixture(scope="module")
def real():
    """Loads a real tokenizer, and keeps the last few."""
    return functools.lru_cache(8)(lambda path: hotops.Tokenizer(read_xz(path)))


@pytest.fixture(params=SUPPORTED)
def name(request):
    return request.param


@pytest.fixture
def tokenizer(cuda, data_dir, real, name):
    return real(data_dir / f"tokenizers/{name}.json.xz")


@pytest.fixture
def small(cuda):
    return hotops.Tokenizer(trained_json())


def check(tokenizer, texts, **options):
    """Returns how many of the texts the GPU left to the CPU."""
    before = tokenizer.cache_stats("cuda")["cpu_texts"]
    ids, offsets = tokenizer.encode_packed(texts, device="cuda", **options)
    assert ids.is_cuda and offsets.is_cuda
    expected = tokenizer.encode_packed(texts, **options)
    torch.testing.assert_close((offsets.cpu(), ids.cpu()), expected[::-1])
    return tokenizer.cache_stats("cuda")["cpu_texts"] - before


def hard_texts(rng, count):
    """Few fragments in each text, and lengths that put borders at every place in a block."""
    texts = []
    for _ in range(count):
        fragments = rng.sample(FRAGMENTS + MORE_FRAGMENTS, rng.randint(1, 8))
        texts.append("".join(rng.choices(fragments, k=rng.randrange(2 ** rng.randrange(8)))))
    return texts


@pytest.mark.parametrize("corpus", ["english", "multilingual", "shakespeare"])
def test_all_the_real_text(tokenizer, name, data_dir, corpus):
    text = read_xz(data_dir / f"text/{corpus}.txt.xz")
    lines = text.splitlines(keepends=True)
    assert check(tokenizer, lines) <= len(lines) * (0.05 if name in WITH_NFC else 0.001)
    check(tokenizer, documents(text))
    check(tokenizer, [text])


def test_every_code_point(tokenizer, name):
    # With NFC the texts are short, since one doubtful character sends its whole text to the CPU.
    step = 16 if name in WITH_NFC else 256
    runs = [CHARACTERS[start : start + step] for start in range(0, len(CHARACTERS), step)]
    for context in CONTEXTS:
        parts = context.split("{0}")
        texts = [" x".join([each.join(parts) for each in run]) for run in runs]
        left = check(tokenizer, texts)
        if name not in WITH_NFC:
            assert left == 0
        elif "\u0323" not in context:
            assert left < len(texts) / 100


@pytest.mark.parametrize("seed", range(4))
def test_random_texts(tokenizer, name, seed):
    texts = hard_texts(random.Random(seed), 10_000)
    left = check(tokenizer, texts, add_special_tokens=seed % 2, split_special_tokens=seed // 2)
    assert left <= len(texts) * (0.25 if name in WITH_NFC else 0.001)


def test_megabyte_runs_and_long_words(tokenizer):
    runs = ["a", "1", " ", "\n", "^", "中", "A", "\u0301", " \n", "'s", "a1", "<|endoftext|>"]
    check(tokenizer, [text for run in runs for text in ("x y", run * (2**20 // len(run)))])
    assert check(tokenizer, [run * count for run in "a1 \n^" for count in range(1025)]) == 0
    letters = "".join(filter(str.isalpha, PROSE.lower()))
    assert check(tokenizer, [letters[size : 2 * size] for size in range(1, 1000)]) == 0


@pytest.mark.parametrize("cache_bytes", [0, 100, 5000, 1 << 20])
def test_any_cache(cuda, cache_bytes):
    tokenizer = hotops.Tokenizer(trained_json(), cache_bytes=cache_bytes)
    for seed in [0, 1, 0, 2, 2]:
        assert check(tokenizer, hard_texts(random.Random(seed), 3000) * 3) == 0
    assert tokenizer.cache_stats(cuda)["bytes"] <= cache_bytes


def test_the_cache_stays_warm(small, cuda):
    check(small, documents(PROSE) * 3)
    cold = small.cache_stats(cuda)
    assert 0 < cold["misses"] == cold["entries"] < cold["words"] / 30
    check(small, documents(PROSE))
    assert small.cache_stats(cuda)["misses"] == cold["misses"]
    assert small.cache_stats(cuda)["texts"] == 4 * len(documents(PROSE))
    module = small.as_module()
    module(*packed_bytes(["a" * 2000, "b"], cuda))
    assert (module.cache_stats(cuda)["texts"], module.cache_stats(cuda)["cpu_texts"]) == (2, 1)
    assert pickle.loads(pickle.dumps(small)).cache_stats(cuda)["texts"] == 0


def test_many_threads_and_streams(small, cuda):
    batches = [hard_texts(random.Random(seed), 2000) + documents(PROSE) * seed for seed in range(8)]
    expected = [small.encode_packed(texts) for texts in batches]

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()), torch.inference_mode(index % 2 == 0):
            torch.cuda._sleep(100_000 * (index % 5))
            result = small.encode_packed(batches[index % 8], device=cuda, num_threads=3)
            return tuple(each.cpu() for each in result)

    with ThreadPoolExecutor(8) as pool:
        torch.testing.assert_close(list(pool.map(work, range(96))), expected * 12)


@pytest.mark.parametrize(
    "texts",
    [
        ["ok", b"a\xffb", b"\xc3"],
        ["a" * 100, "é".encode()[:1], "é".encode()[1:]],
        ["ok", b"x" * 100_000 + b"\xed\xa0\x80"],
        ["ok", "é" * 100_000 + "\ud800"],
        [b"\xf4\x90\x80\x80", "\udc00"],
        ["ok", 5],
    ],
)
def test_bad_text_gives_the_cpus_error(small, cuda, texts):
    with pytest.raises((TypeError, ValueError)) as expected:
        small.encode_packed(texts)
    with pytest.raises(expected.type) as error:
        small.encode_packed(texts, device=cuda)
    assert str(error.value) == str(expected.value)
    check(small, ["It still works."])


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("llama-2", r"normalizer.normalizers\[0\]: Prepend"),
        ("t5-small", "normalizer: Precompiled|model: Unigram"),
        ("bert-base-uncased", "normalizer: BertNormalizer|model: WordPiece"),
        ("falcon", r"pretokenizers\[0\]: Punctuation"),
    ],
)
def test_other_tokenizers_are_refused_by_name(cuda, data_dir, file, message):
    tokenizer = hotops.Tokenizer(read_xz(data_dir / f"tokenizers/{file}.json.xz"))
    with pytest.raises(ValueError, match=f"({message}) is not supported on a GPU"):
        tokenizer.encode_packed(["a"], device=cuda)


@pytest.mark.parametrize("side", ["Left", "Right"])
def test_the_files_truncation_and_padding(cuda, side):
    def edit(spec):
        spec["truncation"] = {"max_length": 30, "stride": 0, "strategy": "LongestFirst"}
        spec["padding"] = {"strategy": "BatchLongest", "pad_to_multiple_of": 8, "pad_id": 5}
        spec["padding"] |= {"pad_type_id": 0, "pad_token": "x"}
        spec["truncation"]["direction"] = spec["padding"]["direction"] = side
        spec["post_processor"] = {"type": "BertProcessing", "cls": ["a", 1], "sep": ["b", 2]}

    assert check(hotops.Tokenizer(edited_json(edit)), [*random_texts(300, 60), "a" * 2000]) == 1


@pytest.mark.parametrize(("pattern", "cache"), [("gpt2", 1 << 20), ("cl100k", 0), ("o200k", 2000)])
def test_every_kernel(cuda, pattern, cache):
    """Small enough for compute-sanitizer, which `make sanitize-cuda` runs it under."""
    rng = random.Random(0)
    trained = hotops.Tokenizer.train(hard_texts(rng, 2000), 1000, pattern=pattern)
    spec = json.loads(trained._json) | {"normalizer": {"type": "NFC"}}
    spec["added_tokens"] = [
        {"id": 0, "content": content, "lstrip": i % 2 == 0, "rstrip": i % 3 == 0}
        | {"single_word": i == 1, "normalized": i < 2}
        for i, content in enumerate(["<s>", "the", "<|end", "<|endoftext|>"])
    ]
    tokenizer = hotops.Tokenizer(json.dumps(spec), cache_bytes=cache)
    words = ["".join(rng.choices("asd", k=size)) for size in (16, 17, 48, 49, 160, 161, 1024)]
    assert check(tokenizer, [*words, "a" * 1025, "1" * 5000, "e\u0301"]) == 3
    for texts in hard_texts(rng, 500), hard_texts(rng, 500), [], [""], ["a" * 32]:
        assert check(tokenizer, texts) <= len(texts) / 4
    with pytest.raises(ValueError, match="text 1: invalid UTF-8"):
        tokenizer.encode_packed([b"ab", b"\xf0\x9f"], device=cuda)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("count", [0, 1, 50])
def test_the_call(small, cuda, side, count):
    texts = random_texts(count, 40), random_texts(count, 20, seed=1)
    options = {"padding": True, "pad_token": 0, "truncation": True, "max_length": 24}
    options |= {"padding_side": side, "truncation_side": side, "return_offsets_mapping": True}
    options |= {"return_token_type_ids": True, "return_special_tokens_mask": True}
    for columns in texts, texts[:1]:
        expected = small(*columns, return_tensors="pt", **options).to(cuda)
        torch.testing.assert_close(small(*columns, device=cuda, **options), expected)


def test_a_call_past_2_to_the_31(small, cuda, roomy_gpu):
    """The ids pass 2^31 too. The text ends a word, so each copy has the same ids."""
    unit = "x" + "\x01a" * 40_000 + "".join(hard_texts(random.Random(0), 30)) + PROSE[:999] + "1"
    expected = small.encode_packed([unit])[0].to(cuda)
    copies = 2**31 // len(expected) + 2
    one, _ = packed_bytes([unit], cuda)
    text, module = one.repeat(copies), small.as_module()
    for step in 1, copies:
        firsts = torch.arange(0, copies + 1, step, device=cuda)
        ids, offsets = module(text, firsts * len(one))
        assert torch.equal(offsets, firsts * len(expected))
        assert (ids.view(copies, -1) == expected).all()
        del ids
    assert module.cache_stats(cuda)["cpu_texts"] == 0
