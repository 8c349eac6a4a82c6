"""Random tokenizer.json files give the oracle's ids and text, and fail where it fails."""

import json
import random

import pytest
import tokenizers
from tokenizer_generator import Generator, sequence
from tokenizer_samples import assert_same_ids, with_oracle

import hotops
from hotops import _C

FAILS, PANICS = "fails", "panics"
TABLES = ("vocab", "merges", "special_tokens")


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


def test_spaces_that_are_marked_last(generators):
    """BPE then takes the text with its spaces."""
    check_files(generators(600), lambda draw: draw.spec(draw.marked_spaces(), "bpe", added=1))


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

    check_files(generators(400), make)


def test_tokens_offsets_and_words(generators):
    def make(draw):
        spec = draw.spec(draw.marked_spaces() if draw.flag(0.2) else draw.front(), added=2)
        model = spec["model"]
        # The oracle gives the bytes of an affix offsets that lie outside the word.
        if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
            model["byte_fallback"] = False
        return spec

    def check(trial):
        engine = _C.Tokenizer(json.dumps(trial.spec), 0)

        def traced(text):
            encoding = trial.oracle.encode(text)
            return encoding.ids, encoding.tokens, encoding.offsets, encoding.word_ids

        for text in trial.draw.texts(trial.spec, 10):
            trial.expect(outcome(engine.trace, text, False), outcome(traced, text), text)

    check_files(generators(300), make, check)


def members(value):
    """Each object in a part of a file, with each of its keys."""
    if isinstance(value, dict):
        yield from ((value, key) for key in value)
        value = [inner for key, inner in value.items() if key not in TABLES]
    for inner in value if isinstance(value, list) else ():
        yield from members(inner)


def test_older_files_that_lack_members(generators):
    """Whatever the oracle can do without, so can we."""

    def make(draw):
        spec = draw.spec(draw.front(), added=1) | {
            "post_processor": draw.post_processor(),
            "decoder": draw.decoder(),
            "truncation": draw.pick(None, draw.truncation()),
            "padding": draw.pick(None, draw.padding()),
        }
        # Types go last: without one, the oracle takes any broken model for a WordLevel.
        for part, key in sorted(members(spec), key=lambda member: member[1] == "type"):
            if part is not spec and draw.flag(0.5 if key == "type" else 0.1):
                value = part.pop(key)
                if outcome(tokenizers.Tokenizer.from_str, json.dumps(spec)) in (FAILS, PANICS):
                    part[key] = value
        return spec

    check_files(generators(150), make)


def test_scores_are_rounded_as_the_oracle_rounds_them():
    """Two spellings of nearly one number compete, so a last bit decides the ids."""
    rng = random.Random(0)
    vocab, texts = ['["<unk>", 0]', '["b", 0]'], []
    for letter in map(chr, range(0x4E00, 0x4E00 + 5000)):
        score = -rng.random() * 10.0 ** rng.choice([-320, -305, -30, -5, 0, 1, 1, 15, 25, 300])
        for token in (letter, letter + "b"):
            digits, form = rng.randint(15, 25), rng.choice("eEfg")
            vocab.append(f'["{token}", {score:.{digits}{form}}]')
        texts.append(letter + "b")
    ours, oracle = with_oracle(f'{{"model": {{"unk_id": 0, "vocab": [{", ".join(vocab)}]}}}}')
    assert {len(ids) for ids in ours.encode_batch(texts)} == {1, 2}
    assert_same_ids(ours, oracle, texts)


def test_an_unknown_token_that_is_also_a_byte():
    vocab = [["b", 0], ["<0x61>", 0]]
    text = json.dumps({"model": {"unk_id": 1, "vocab": vocab, "byte_fallback": True}})
    ours, oracle = with_oracle(text)
    assert ours._engine.trace("abc", False)[1] == oracle.encode("abc").tokens
    assert oracle.encode("abc").tokens == ["<0x61>", "b", "c"]


def test_long_texts(generators):
    """These are cut into passages, which threads share."""

    def check(trial):
        size = trial.draw.pick(70_000, 70_000, 70_000, 270_000)
        text = trial.draw.text(3000, 2000)
        trial.check_batch([text * (size // len(text) + 1)])

    check_files(generators(24), lambda draw: draw.spec(draw.front()), check)
    check_files(generators(8), lambda draw: draw.spec(draw.marked_spaces(), "bpe"), check)
