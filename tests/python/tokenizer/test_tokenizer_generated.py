"""Random tokenizer.json files give the oracle's ids and text, and fail where it fails."""

import json
import random

import pytest
import tokenizers
from tokenizer_generator import Generator, sequence

import hotops
from hotops import _C

FAILS, PANICS = "fails", "panics"


def outcome(call, *arguments, **options):
    """The oracle raises Exception itself. A panic in its Rust code leaves no right result."""
    try:
        return call(*arguments, **options)
    except BaseException as error:
        if type(error).__name__ == "PanicException":
            return PANICS
        if type(error) in (Exception, ValueError):
            return FAILS
        raise


class Trial:
    def __init__(self, generator, spec):
        self.draw, self.spec = generator, spec
        text = json.dumps(spec, ensure_ascii=generator.flag())
        self.oracle = tokenizers.Tokenizer.from_str(text)
        self.ours = hotops.Tokenizer(text, cache_bytes=generator.pick(0, 2000, 1 << 18, 1 << 18))
        self.compared = 0

    def expect(self, result, expected, subject):
        if expected != PANICS and result != expected:
            pytest.fail(
                f"{result!a:.500} != {expected!a:.500}\nfor {subject!a:.500}\n"
                f"in {json.dumps(self.spec)}"
            )
        self.compared += expected not in (FAILS, PANICS)

    def check_batch(self, texts):
        add, split = self.draw.flag(0.7), self.draw.flag(0.3)
        self.oracle.encode_special_tokens = split
        options = {"add_special_tokens": add, "split_special_tokens": split}
        expected = outcome(
            lambda: [each.ids for each in self.oracle.encode_batch(texts, add_special_tokens=add)]
        )
        result = outcome(self.ours.encode_batch, texts, num_threads=2, **options)
        self.expect(result, expected, (options, texts))
        return [] if result == FAILS else result

    def check_decoding(self, ids):
        skip = self.draw.flag()
        expected = outcome(self.oracle.decode, ids, skip_special_tokens=skip)
        self.expect(self.ours.decode(ids, skip_special_tokens=skip), expected, (skip, ids))

    def check_vocabulary(self):
        vocab = self.oracle.get_vocab()
        self.expect(self.ours.vocab_size, max(vocab.values(), default=-1) + 1, "vocab_size")
        self.expect({token: self.ours.token_to_id(token) for token in vocab}, vocab, "the ids")
        ids = range(self.ours.vocab_size + 1)
        tokens = [[each.id_to_token(id) for id in ids] for each in (self.ours, self.oracle)]
        self.expect(*tokens, "the tokens")

    def check(self):
        self.check_vocabulary()
        for text in self.draw.texts(self.spec):
            for ids in self.check_batch([text]):
                self.check_decoding(ids)


@pytest.fixture
def generators(request, exhaustive):
    """Seeded by the test's name. They take turns on the native and the portable code."""

    def generate(count):
        for index in range(count * (20 if exhaustive else 1)):
            _C.set_portable_only(index % 4 == 3)
            yield Generator(random.Random(f"{request.node.name} {index}"))

    yield generate
    _C.set_portable_only(False)


def check_files(generators, make_spec, check=Trial.check):
    files = compared = 0
    for draw in generators:
        trial = Trial(draw, make_spec(draw))
        check(trial)
        files += 1
        compared += trial.compared
    assert compared > files / 2


@pytest.mark.parametrize("model", ["bpe", "word_piece", "unigram", "word_level"])
def test_models(generators, model):
    def make(draw):
        step = draw.pick(None, draw.byte_level(), draw.metaspace(), {"type": "WhitespaceSplit"})
        return draw.spec({"pre_tokenizer": step}, model)

    check_files(generators({"bpe": 300, "word_level": 30}.get(model, 100)), make)


def test_added_tokens(generators):
    def make(draw):
        normalizer = sequence("normalizers", draw.several(draw.normalizer, 2))
        step = draw.pick(None, draw.metaspace())
        return draw.spec({"normalizer": normalizer, "pre_tokenizer": step}, added=8)

    check_files(generators(300), make)


def test_post_processors_truncation_and_padding(generators):
    def make(draw):
        processors = draw.several(draw.post_processor, 3)
        while [each["type"] for each in processors].count("TemplateProcessing") > 1:
            processors.pop()
        return draw.spec({}, "unigram") | {
            "post_processor": sequence("processors", processors),
            "truncation": draw.pick(None, draw.truncation()),
            "padding": draw.pick(None, draw.padding()),
        }

    def check(trial):
        for count in (0, 1, 1, 1, 2, 2, 3, 5):
            trial.check_batch(trial.draw.texts(trial.spec, count))

    check_files(generators(300), make, check)


def test_decoders(generators):
    def make(draw):
        spec = draw.spec({"pre_tokenizer": draw.pick(None, draw.byte_level())}, added=3)
        return spec | {"decoder": sequence("decoders", draw.several(draw.decoder, 3))}

    def check(trial):
        ids = range(trial.ours.vocab_size + 1)
        for length in [*range(10)] * 3:
            trial.check_decoding(trial.draw.rng.choices(ids, k=length))

    check_files(generators(300), make, check)


def test_whole_pipelines(generators):
    def make(draw):
        return draw.spec(draw.front(), added=2) | {
            "post_processor": draw.pick(None, draw.post_processor()),
            "decoder": draw.pick(None, draw.decoder()),
        }

    check_files(generators(600), make)


def test_long_texts(generators):
    """These are cut into passages, which threads share."""

    def check(trial):
        size = trial.draw.pick(70_000, 70_000, 70_000, 270_000)
        text = trial.draw.text(3000, 2000)
        trial.check_batch([text * (size // len(text) + 1)])

    check_files(generators(40), lambda draw: draw.spec(draw.front()), check)
