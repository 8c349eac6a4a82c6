"""`hotops.compat.tokenizers`, against the library whose interface it has."""

import asyncio
import copy
import inspect
import json
import pickle
import random

import pytest
import tokenizers
from interface_samples import PROCESSORS, WORDS, outcome, real_json, small_json
from tokenizer_samples import PROSE, random_texts

from hotops.compat import tokenizers as compat

TEXTS = random_texts(200, 16, fragments=WORDS)
LIBRARIES = (compat, tokenizers)
COLUMNS = (
    *("ids", "tokens", "offsets", "word_ids", "type_ids", "sequence_ids", "n_sequences"),
    *("attention_mask", "special_tokens_mask"),
)


def both(text):
    return [library.Tokenizer.from_str(text) for library in LIBRARIES]


def columns(encoding):
    return {name: getattr(encoding, name) for name in COLUMNS} | {"len": len(encoding)}


def contents(encoding):
    return columns(encoding), [columns(window) for window in encoding.overflowing]


def lookups(encoding):
    found = {}
    for i in range(len(encoding) + 2):
        for name in ("token_to_chars", "token_to_word"):
            found[name, i] = getattr(encoding, name)(i)
        # `tokenizers` can give a sequence to the token just past the end.
        if i != len(encoding):
            found["token_to_sequence", i] = encoding.token_to_sequence(i)
        for name in ("word_to_tokens", "word_to_chars", "char_to_token", "char_to_word"):
            for sequence in range(encoding.n_sequences):
                found[name, i, sequence] = getattr(encoding, name)(i, sequence)
    return found


def random_lengths(rng, tokenizer):
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if rng.random() < 0.6:
        tokenizer.enable_truncation(
            rng.choice([6, 9, 14, 30]),
            stride=rng.choice([0, 0, 1, 2]),
            strategy=rng.choice(["longest_first", "longest_first", "only_first", "only_second"]),
            direction=rng.choice(["left", "right"]),
        )
    if rng.random() < 0.5:
        tokenizer.enable_padding(
            direction=rng.choice(["left", "right"]),
            pad_id=7,
            pad_type_id=rng.choice([0, 4]),
            pad_token="<p>",
            length=rng.choice([None, 12]),
            pad_to_multiple_of=rng.choice([None, 8]),
        )


def random_batch(seed, tokenizer):
    rng = random.Random(seed)
    random_lengths(rng, tokenizer)
    tokenizer.encode_special_tokens = rng.random() < 0.2
    in_words = rng.random() < 0.3

    def sequence():
        return rng.choice(TEXTS).split(" ") if in_words else rng.choice(TEXTS)

    inputs = [(sequence(), sequence()) if rng.random() < 0.5 else sequence() for _ in range(2)]
    return tokenizer.encode_batch(inputs, in_words, add_special_tokens=rng.random() < 0.8)


def assert_random_batches_agree(text, count):
    ours, oracle = both(text)
    errors = 0
    for seed in range(count):
        expected = outcome(random_batch, seed, oracle)
        found = outcome(random_batch, seed, ours)
        assert (ours.truncation, ours.padding) == (oracle.truncation, oracle.padding)
        if "error" in (found, expected):
            assert found == expected, seed
            errors += 1
            continue
        assert list(map(contents, found)) == list(map(contents, expected)), seed
        if seed % 4 == 0:
            assert lookups(found[0]) == lookups(expected[0]), seed
        ids = [each.ids for each in expected]
        assert ours.decode_batch(ids) == oracle.decode_batch(ids)
        assert ours.decode(ids[0], False) == oracle.decode(ids[0], False)
    assert errors < count / 2


@pytest.mark.parametrize("processor", PROCESSORS)
def test_random_batches(processor):
    assert_random_batches_agree(small_json(processor), 200)


@pytest.mark.parametrize(
    "name", ["bert-base-uncased", "clip", "gpt-neox", "llama-2", "roberta-base", "t5-small"]
)
def test_random_batches_of_real_tokenizers(data_dir, name):
    assert_random_batches_agree(real_json(data_dir, name), 100)


@pytest.mark.parametrize("class_name", ["Tokenizer", "Encoding"])
def test_names_and_defaults(class_name):
    ours, theirs = (getattr(library, class_name) for library in LIBRARIES)
    parts = {"model", "normalizer", "pre_tokenizer", "post_processor", "decoder"}
    for name in set(dir(theirs)) - parts - {"train", "train_from_iterator"}:
        if name.startswith("_"):
            continue
        member = getattr(ours, name)
        if callable(member) and not name.startswith("async"):
            found, expected = (
                [(each.name, each.default) for each in inspect.signature(call).parameters.values()]
                for call in (member, getattr(theirs, name))
            )
            assert found == expected, name


@pytest.mark.parametrize("processor", ["none", "roberta", "template"])
def test_editing_encodings(processor):
    def edited(library, tokenizer, seed):
        rng = random.Random(seed)
        first, second = tokenizer.encode_batch(rng.choices(TEXTS, k=2), add_special_tokens=False)
        for encoding in (first, second):
            if rng.random() < 0.6:
                encoding.truncate(rng.choice([0, 3, 8]), rng.randrange(3), rng.choice(sides))
            if rng.random() < 0.6:
                encoding.pad(10, direction=rng.choice(sides), pad_id=1, pad_type_id=2)
        merged = library.Encoding.merge([first, second], rng.random() < 0.5)
        return contents(first), contents(second), merged.ids, merged.offsets, merged.type_ids

    sides = ["left", "right"]
    ours, oracle = both(small_json(processor))
    for seed in range(100):
        assert edited(compat, ours, seed) == edited(tokenizers, oracle, seed), seed


@pytest.mark.parametrize("processor", ["none", "bert", "template"])
def test_post_process(processor):
    def processed(tokenizer, seed):
        rng = random.Random(seed)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        parts = tokenizer.encode_batch(rng.choices(TEXTS, k=rng.choice([1, 2])), False, False)
        random_lengths(rng, tokenizer)
        result = tokenizer.post_process(*parts)
        return result.ids, result.tokens, result.offsets, result.type_ids, result.attention_mask

    ours, oracle = both(small_json(processor))
    for seed in range(60):
        assert outcome(processed, ours, seed) == outcome(processed, oracle, seed), seed


def test_added_tokens():
    def script(library):
        tokenizer = library.Tokenizer.from_str(small_json())
        token = library.AddedToken
        counts = [
            tokenizer.add_tokens(["Hello", "the", "", "Hello", token("<m>", lstrip=True)]),
            tokenizer.get_vocab_size(),
            tokenizer.add_special_tokens(["<new>", "[SEP]", token("<r>", rstrip=True), "the"]),
            tokenizer.add_tokens([token("of", single_word=True), "Hello"]),
            tokenizer.add_tokens([token("<m>", lstrip=True)]),
        ]
        encoding = tokenizer.encode("Hello the  <m><new> <r>  of oft [SEP]")
        return (
            counts,
            contents(encoding),
            [tokenizer.decode(encoding.ids, skip) for skip in (True, False)],
            [(tokenizer.get_vocab(b), tokenizer.get_vocab_size(b)) for b in (True, False)],
            [tokenizer.id_to_token(id) for id in range(2990, 3020)],
            [tokenizer.token_to_id(each) for each in ("<r>", "a", "<no>")],
            {id: str(each) for id, each in tokenizer.get_added_tokens_decoder().items()},
            json.loads(tokenizer.to_str()),
        )

    assert script(compat) == script(tokenizers)


def test_an_encoding_outlives_changes_of_its_tokenizer():
    ours, oracle = both(small_json())
    encoding = ours.encode("Hello world")
    ours.add_tokens(["Hello"])
    ours.enable_truncation(3)
    assert contents(encoding) == contents(oracle.encode("Hello world"))


def test_saving_loading_and_copying(tmp_path):
    ours, oracle = both(small_json())
    for tokenizer in (ours, oracle):
        tokenizer.add_special_tokens(["<new>"])
        tokenizer.enable_truncation(8, stride=1, strategy="only_first", direction="left")
        tokenizer.enable_padding(length=10, pad_to_multiple_of=4, pad_id=3)
    path = tmp_path / "tokenizer.json"
    ours.save(str(path))
    assert json.loads(path.read_bytes()) == json.loads(oracle.to_str())
    text = "<new> Hello, you world of the <new>"
    expected = contents(oracle.encode(text))
    assert contents(pickle.loads(pickle.dumps(ours.encode(text)))) == expected
    for twin in (
        tokenizers.Tokenizer.from_file(str(path)),
        compat.Tokenizer.from_file(path),
        compat.Tokenizer.from_buffer(path.read_bytes()),
        compat.Tokenizer.from_pretrained(str(tmp_path)),
        pickle.loads(pickle.dumps(ours)),
        copy.deepcopy(ours),
    ):
        assert contents(twin.encode(text)) == expected


def test_async_calls():
    async def script(tokenizer):
        one = await tokenizer.async_encode("Hello", "world")
        many = await tokenizer.async_encode_batch(TEXTS, add_special_tokens=False)
        ids = [each.ids for each in await tokenizer.async_encode_batch_fast(TEXTS)]
        return contents(one), list(map(contents, many)), await tokenizer.async_decode_batch(ids)

    ours, oracle = both(small_json())
    assert asyncio.run(script(ours)) == asyncio.run(script(oracle))


@pytest.mark.parametrize("skip", [False, True])
def test_decode_stream(skip):
    def pieces(library):
        tokenizer = library.Tokenizer.from_str(small_json())
        ids = tokenizer.encode(PROSE[:200] + " 🫨 [SEP] é").ids
        stream = library.decoders.DecodeStream(ids[:5], skip_special_tokens=skip)
        return [stream.step(tokenizer, ids[5:8])] + [stream.step(tokenizer, id) for id in ids[8:]]

    assert pieces(compat) == pieces(tokenizers)


def test_decode_stream_primed_at_every_place():
    text = "a สวัสดี 🫨🫨 é\ufffd b"

    def pieces(library):
        tokenizer = library.Tokenizer.from_str(small_json())
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        streams = [library.decoders.DecodeStream(ids[:cut]) for cut in range(len(ids))]
        return [[each.step(tokenizer, id) for id in ids[cut:]] for cut, each in enumerate(streams)]

    assert pieces(compat) == pieces(tokenizers)


def test_async_calls_take_the_options_of_their_moment():
    async def lengths(library):
        tokenizer, calls = library.Tokenizer.from_str(small_json()), []
        for limit in (4, 8):
            tokenizer.enable_truncation(limit)
            calls.append(tokenizer.async_encode(PROSE[:200]))
        return list(map(len, await asyncio.gather(*calls)))

    assert asyncio.run(lengths(compat)) == asyncio.run(lengths(tokenizers)) == [4, 8]


def test_what_is_not_supported_fails():
    tokenizer = compat.Tokenizer.from_str(small_json())
    with pytest.raises(AttributeError):
        tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    with pytest.raises(TypeError, match="built of parts"):
        compat.Tokenizer(tokenizers.models.BPE())


@pytest.mark.parametrize(
    "call",
    [
        lambda tokenizer: tokenizer.encode(None),
        lambda tokenizer: tokenizer.encode(["a", "b"]),
        lambda tokenizer: tokenizer.encode("a", 1),
        lambda tokenizer: tokenizer.encode("a", is_pretokenized=True),
        lambda tokenizer: tokenizer.encode_batch([("a", "b", "c")]),
        lambda tokenizer: tokenizer.encode_batch(["a", None]),
        lambda tokenizer: tokenizer.add_tokens([1]),
        lambda tokenizer: tokenizer.enable_truncation(4, stride=3),
        lambda tokenizer: tokenizer.enable_truncation(4, strategy="shortest"),
        lambda tokenizer: tokenizer.enable_padding(direction="up"),
    ],
)
def test_bad_arguments_raise_the_same_type(call):
    ours, oracle = both(small_json())
    with pytest.raises((TypeError, ValueError)) as expected:
        call(oracle)
    with pytest.raises(expected.type, match="expected"):
        call(ours)
