"""The tokenizer's op and bindings, called directly, give a result or an ordinary error."""

import itertools

import numpy as np
import pytest
import tokenizers
import torch
from tokenizer_samples import PROSE, packed_bytes, random_texts, trained_json

import raw_calls
from hotops import _C

ops = torch.ops.hotops
Engine = torch.classes.hotops._Tokenizer
# Long enough to be shared among threads.
LONG_TEXT = PROSE[:1000] * 270

OTHER_VALUES = [
    *(None, True, 1.5, object(), len),
    *(-(2**63), -(2**31), -1, 0, 1, 64, 2**31 - 1, 2**63 - 1, 2**64 - 1, 2**64),
    *("", "{}", "[" * 100_000, "\ud800", b"\xff", b"\0", bytearray(b"a")),
    *((), [], (None,), ("a", 1), ("\ud800",), (b"\xc3",), [b""], [b"\xff"], [-1], [2**63 - 1]),
    *(np.zeros((2, 2), np.int64), np.arange(9)[::-2], np.array(3), np.zeros(2), torch.ones(2)),
]


@pytest.fixture(scope="module")
def small_json():
    trainer = new_trainer()
    trainer.add((PROSE[:2000],))
    return trainer.finish(int)


def new_trainer():
    return _C.BpeTrainer(300, [b"<end>"], 0, 2)


def check_other_values(function, *arguments):
    """Makes the call, and then replaces each argument with each of OTHER_VALUES."""
    function(*arguments)
    refused = 0
    for place, value in itertools.product(range(len(arguments)), OTHER_VALUES):
        print(function, place, ascii(value)[:40], flush=True)
        try:
            function(*arguments[:place], value, *arguments[place + 1 :])
        except raw_calls.ORDINARY_ERRORS:
            refused += 1
    assert refused > 0


TOKENIZER_CALLS = {
    "encode": (LONG_TEXT, 2, True, False),
    "encode_packed": (("a b", LONG_TEXT), 2, True, False, True),
    "encode_lists": (("a b", "é"), 2, True, False, True),
    "trace": ("a b", False),
    "decode": (np.arange(9), False),
    "vocab": (True,),
    "token_to_id": ("a",),
    "id_to_token": (5,),
    "cache_stats": (None,),
    **dict.fromkeys(["settings", "drop_scratches", "vocab_size"], ()),
}
TRAINER_CALLS = {"add": (("a b", "é"),), "max_merges": (), "finish": (int,)}


def test_every_op_and_method_has_a_call():
    assert raw_calls.ops_defined_in("tokenizer") == {"tokenize", "_tokenize_documents"}
    special = {"init", "len", "eq", "obj_flatten", "getstate", "setstate"}
    methods = {f"__{name}__" for name in special} | {"cache_stats", "drop_scratches"}
    assert raw_calls.methods_of("_Tokenizer") == methods
    tokenizer_calls = {*TOKENIZER_CALLS, "encode_on_gpu"}
    for bound, calls in [(_C.Tokenizer, tokenizer_calls), (_C.BpeTrainer, {*TRAINER_CALLS})]:
        assert {name for name in vars(bound) if not name.startswith("_")} == calls


def test_variations_of_the_op(small_json, device):
    text, offsets = packed_bytes(["a b", "", "é中 and the rest"], device)
    arguments = {"tokenizer": Engine(small_json, 1 << 16), "text": text, "offsets": offsets}
    assert "text spread" in raw_calls.check_variations(ops.tokenize, arguments)
    arguments |= {"add_special_tokens": True, "split_special_tokens": False, "end_id": 1}
    arguments |= {"dtype": torch.uint16, "threads": 2}
    assert "text spread" in raw_calls.check_variations(ops._tokenize_documents, arguments)


def test_the_ops_class(small_json):
    def tokenize(json, cache_bytes):
        return ops.tokenize(Engine(json, cache_bytes), *packed_bytes(["a b"]))

    engine = Engine(small_json, 1 << 16)
    check_other_values(tokenize, small_json, 1 << 16)
    check_other_values(engine.__eq__, engine)
    check_other_values(engine.cache_stats, 0)
    engine.drop_scratches()
    with pytest.raises(ValueError, match="cache_bytes of 0 or more, but got -1"):
        Engine(small_json, -1)


@pytest.mark.parametrize("method", TOKENIZER_CALLS)
def test_the_tokenizers_methods(small_json, method):
    engine = _C.Tokenizer(small_json, 1 << 16)
    check_other_values(getattr(_C.Tokenizer, method), engine, *TOKENIZER_CALLS[method])


def test_encode_on_gpu(small_json, cuda):
    arguments = ("a b", "é"), torch.device(cuda), 2, True, False, True
    check_other_values(_C.Tokenizer.encode_on_gpu, _C.Tokenizer(small_json, 1 << 16), *arguments)


@pytest.mark.parametrize("method", TRAINER_CALLS)
def test_the_trainers_methods(method):
    check_other_values(getattr(_C.BpeTrainer, method), new_trainer(), *TRAINER_CALLS[method])


def test_constructors_and_functions(small_json):
    def train(*arguments):
        trainer = _C.BpeTrainer(*arguments)
        trainer.add(("a b a b",))
        return trainer.finish(int)

    def encode(*arguments):
        return _C.Tokenizer(*arguments).encode(LONG_TEXT, 2, True, False)

    check_other_values(train, 300, [b"<end>"], 0, 2)
    check_other_values(encode, small_json, 1 << 16)
    check_other_values(_C.dense_token_map, small_json)
    check_other_values(_C.hashed_token_map, small_json, 24)
    with pytest.raises(ValueError, match="from 1 to 63, got 64"):
        _C.hashed_token_map(small_json, 64)


@pytest.mark.parametrize("seed", range(30))
def test_random_texts_in_tensors(seed):
    """The text ends where memory does, which a Python string's never does."""
    rng = raw_calls.seeded(seed)
    texts = random_texts(rng.choice([0, 1, 2, 30]), rng.choice([1, 5, 40, 300]), seed)
    first = rng.randint(0, len(texts) // 2)
    text, offsets = packed_bytes(texts)
    tensors = [raw_calls.restrided(x, rng, "cpu") for x in (text, offsets[first:])]
    ids, edges = ops.tokenize(Engine(trained_json(), 1 << 16), *tensors)
    expected = tokenizers.Tokenizer.from_str(trained_json()).encode_batch(texts[first:])
    lists = [ids[start:end].tolist() for start, end in itertools.pairwise(edges.tolist())]
    assert lists == [encoding.ids for encoding in expected]


@pytest.mark.parametrize("ending", ["a", " ", "'", "1", "é", "中", "🙂", "<|endoftext|"])
def test_no_byte_past_the_text_is_read(ending):
    engine, oracle = Engine(trained_json(), 1 << 16), tokenizers.Tokenizer.from_str(trained_json())
    for length in range(140):
        whole = PROSE[:length] + ending
        text, offsets = packed_bytes([whole])
        ids, _ = ops.tokenize(engine, raw_calls.fenced(text), offsets)
        assert ids.tolist() == oracle.encode(whole).ids
        if not ending.isascii():
            with pytest.raises(ValueError, match="invalid UTF-8"):
                ops.tokenize(engine, raw_calls.fenced(text[:-1].clone()), offsets - offsets.sign())
