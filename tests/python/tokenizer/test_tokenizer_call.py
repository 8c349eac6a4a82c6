"""The transformers-style call, against transformers."""

import json
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import datasets
import numpy as np
import pandas
import pyarrow
import pytest
import tokenizers
import torch
from interface_samples import PAD, PROCESSORS, WORDS, outcome, plain, real_json, small_json
from tokenizer_samples import PROSE, documents, random_texts, trained_json
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerFast

import hotops
from hotops.compat import tokenizers as compat

TEXTS = random_texts(200, 30, fragments=WORDS)
ALL_OUTPUTS = dict.fromkeys(
    ["return_token_type_ids", "return_special_tokens_mask", "return_offsets_mapping"], True
)


def with_transformers(text, pad_token=PAD[0]):
    backend = tokenizers.Tokenizer.from_str(text)
    oracle = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token=pad_token)
    # transformers makes up a template for a file that has no post-processor.
    oracle.backend_tokenizer.post_processor = backend.post_processor
    return hotops.Tokenizer(text), oracle


def random_call(rng):
    count = rng.choice([None, 1, 2, 5])
    draw = partial(rng.choice, TEXTS) if count is None else partial(rng.choices, TEXTS, k=count)
    texts = [draw() for _ in range(rng.choice([1, 2]))]
    if count and len(texts) == 2 and rng.random() < 0.3:
        texts = [list(zip(*texts, strict=True))]
    return texts, {
        "add_special_tokens": rng.random() < 0.8,
        "padding": rng.choice([False, True, "longest", "max_length", "do_not_pad"]),
        "truncation": rng.choice([None, False, True, True, "only_first", "only_second"]),
        "max_length": rng.choice([4, 8, 12, 24, 40]),
        "pad_to_multiple_of": rng.choice([None, None, 4]),
        "padding_side": rng.choice(["left", "right"]),
        "return_tensors": rng.choice([None, None, "pt"]),
        "return_attention_mask": rng.random() < 0.8,
        "split_special_tokens": rng.random() < 0.2,
        **ALL_OUTPUTS,
    }


def assert_random_calls_agree(ours, oracle, count, **extra):
    rng = random.Random(0)
    errors = 0
    for _ in range(count):
        texts, options = random_call(rng)
        oracle.truncation_side = side = rng.choice(["left", "right"])
        expected = outcome(oracle, *texts, **options)
        found = outcome(ours, *texts, **options, truncation_side=side, **extra)
        if expected == "error":
            errors += 1
            assert found == "error", (texts, options, side)
        else:
            assert found != "error", (texts, options, side)
            assert plain(found) == plain(expected), (texts, options, side)
    assert errors < count / 2


@pytest.mark.parametrize("processor", PROCESSORS)
def test_random_calls(processor):
    assert_random_calls_agree(*with_transformers(small_json(processor)), 400)


@pytest.mark.parametrize(
    ("name", "pad_token"),
    [("bert-base-uncased", "[PAD]"), ("roberta-base", "<pad>"), ("t5-small", "<pad>")],
)
def test_random_calls_of_real_tokenizers(data_dir, name, pad_token):
    assert_random_calls_agree(*with_transformers(real_json(data_dir, name), pad_token), 300)


def test_default_keys_and_types():
    ours, oracle = with_transformers(small_json())
    assert ours(TEXTS) == {key: oracle(TEXTS)[key] for key in ("input_ids", "attention_mask")}
    for kind, dtype in (("pt", torch.int64), ("np", np.int64)):
        batch = ours(TEXTS, padding=True, return_tensors=kind)
        assert batch.input_ids.dtype == dtype
        assert plain(batch) == plain(oracle(TEXTS, padding=True, return_tensors=kind))
        assert plain(pickle.loads(pickle.dumps(batch))) == plain(batch)
    assert ours("a", return_tensors="pt").to("meta").attention_mask.is_meta


def test_any_iterable_of_text_or_bytes():
    tokenizer = hotops.Tokenizer(small_json())
    expected = tokenizer(TEXTS, **ALL_OUTPUTS)
    assert tokenizer(map(str.encode, TEXTS), **ALL_OUTPUTS) == expected
    assert tokenizer(np.array(TEXTS, dtype=object), **ALL_OUTPUTS) == expected


def test_one_huge_text_on_several_threads():
    ours, oracle = with_transformers(small_json())
    text = PROSE[:300_000]
    assert ours.encode(text, num_threads=4) == ours(text, num_threads=4).input_ids
    assert ours.encode(text, num_threads=4) == oracle.encode(text)


def test_empty_batch():
    tokenizer = hotops.Tokenizer(small_json())
    options = {"padding": True, "truncation": True, "max_length": 8, **ALL_OUTPUTS}
    assert list(tokenizer([], **options).values()) == [[]] * 5
    assert tokenizer([], return_tensors="pt", **options).input_ids.shape == (0, 0)


def test_python_work_does_not_grow_with_the_tokens():
    tokenizer = hotops.Tokenizer(small_json())

    def lines_run(length, tensors):
        texts, events = [PROSE[:length], PROSE[: length // 4]], []

        def count(frame, event, argument):
            events.append(event)
            return count

        sys.settrace(count)
        try:
            tokenizer(texts, texts, padding=True, truncation=True, max_length=length // 4,
                      return_token_type_ids=True, return_tensors=tensors)  # fmt: skip
        finally:
            sys.settrace(None)
        return len(events)

    lines_run(100, None)
    for tensors in (None, "pt"):
        assert lines_run(100_000, tensors) == lines_run(100, tensors)


def test_the_files_lengths_are_only_defaults():
    oracle = tokenizers.Tokenizer.from_str(small_json())
    whole = [each.ids for each in oracle.encode_batch(TEXTS)]
    oracle.enable_truncation(9, direction="left")
    oracle.enable_padding(direction="left", pad_id=5, pad_type_id=2, length=9)
    tokenizer = hotops.Tokenizer(oracle.to_str())
    assert tokenizer(TEXTS).input_ids == whole
    batch = tokenizer(TEXTS, padding="max_length", truncation=True, return_token_type_ids=True)
    assert batch.input_ids == [each.ids for each in oracle.encode_batch(TEXTS)]
    assert batch.token_type_ids == [each.type_ids for each in oracle.encode_batch(TEXTS)]


def test_pad_token_of_the_call():
    tokenizer = hotops.Tokenizer(trained_json())
    with pytest.raises(ValueError, match="has no pad token"):
        tokenizer(["a", ""], padding=True)
    end = tokenizer.token_to_id("<|endoftext|>")
    for pad_token in ("<|endoftext|>", end):
        assert tokenizer(["a", ""], padding=True, pad_token=pad_token).input_ids[1] == [end]


def test_truncation_without_a_limit():
    ours, oracle = with_transformers(small_json())
    with pytest.raises(ValueError, match="truncation: needs max_length"):
        ours(TEXTS, truncation=True)
    unlimited = hotops.Tokenizer.from_huggingface(oracle)
    assert unlimited(TEXTS, truncation=True) == dict(oracle(TEXTS, truncation=True))


@pytest.mark.parametrize("processor", PROCESSORS)
def test_type_ids_come_when_the_template_assigns_them(processor):
    ours = hotops.Tokenizer(small_json(processor))
    oracle = tokenizers.Tokenizer.from_str(small_json(processor))
    is_typed = processor in ("bert", "template", "swapped", "sequence")
    expected = oracle.encode("a b", "c").type_ids if is_typed else None
    assert ours("a b", "c").get("token_type_ids") == expected
    assert "token_type_ids" not in ours("a b", "c", return_token_type_ids=False)
    assert ("token_type_ids" in ours("a b")) == (processor == "swapped")


@pytest.mark.parametrize(
    "make", [dict, pandas.DataFrame, pyarrow.table, datasets.Dataset.from_dict]
)
def test_a_table_is_not_a_list_of_texts(make):
    table = make({"text": ["a", "b"], "title": ["c", "d"]})
    ours, drop_in = hotops.Tokenizer(small_json()), compat.Tokenizer.from_str(small_json())
    for call in (
        ours,
        partial(ours, ["a", "b"]),
        ours.encode_batch,
        ours.encode_packed,
        partial(hotops.Tokenizer.train, vocab_size=300),
        drop_in.encode_batch,
        drop_in.add_tokens,
        lambda table: drop_in.encode_batch([table]),
        partial(drop_in.encode, is_pretokenized=True),
    ):
        with pytest.raises(TypeError, match="expected"):
            call(table)
    assert ours.encode_batch(pandas.Series(["a", "b"])) == ours.encode_batch(["a", "b"])


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ([None], {}, TypeError, "texts: expected a list of texts, got NoneType"),
        ([["a", None]], {}, TypeError, "text 1: expected str or bytes, got NoneType"),
        ([["a", "b"], ["c", 3]], {}, TypeError, "text_pair: text 1: expected str"),
        ([["a", "b"], ["c", "ok\ud800"]], {}, ValueError, "text_pair: text 1: .*position 2"),
        ([["a", "b"], ["c"]], {}, ValueError, "text_pair: expected 2 texts, got 1"),
        ([["a"], "b"], {}, TypeError, "text_pair: expected a list"),
        (["a", ["b"]], {}, TypeError, "text_pair: expected one text"),
        (["a"], {"padding": "yes"}, ValueError, "padding to be one of"),
        (["a"], {"padding": "max_length"}, ValueError, "needs max_length"),
        (["a"], {"padding": True, "padding_side": "up"}, ValueError, "padding_side to be"),
        (["a"], {"padding": True, "pad_token": "<no>"}, ValueError, "not in the vocabulary"),
        (["a"], {"padding": True, "pad_to_multiple_of": -8}, ValueError, "pad_to_multiple_of"),
        (["a"], {"truncation": "yes"}, ValueError, "truncation to be one of"),
        (["a"], {"max_length": 1}, ValueError, "max_length to be at least 2"),
        (["a"], {"max_length": 8.5}, TypeError, "max_length to be an integer"),
        (["a"], {"return_tensors": "tf"}, ValueError, "return_tensors to be one of"),
        ([["a", "a b c"]], {"return_tensors": "pt"}, ValueError, "pass padding=True"),
        (["a b c d"], {"truncation": "only_second", "max_length": 3}, ValueError, "needs a pair"),
    ],
)
def test_bad_arguments(args, options, error, message):
    with pytest.raises(error, match=message):
        hotops.Tokenizer(small_json())(*args, **options)


def test_threads_with_different_truncation():
    ours, oracle = with_transformers(small_json())
    options = [{"max_length": n, "truncation": True, "padding": n % 2 == 0} for n in range(3, 35)]
    expected = [oracle(TEXTS, **each).input_ids for each in options]
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda each: ours(TEXTS, **each).input_ids, options * 4)
    assert list(found) == expected * 4


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_data_loader(start_method):
    ours, oracle = with_transformers(small_json())
    ours(documents(PROSE), num_threads=4)
    options = {"padding": True, "truncation": True, "max_length": 16, "return_tensors": "pt"}
    loader = DataLoader(
        TEXTS,
        batch_size=100,
        num_workers=1,
        collate_fn=partial(ours, **options),
        multiprocessing_context=start_method,
        timeout=120,
    )
    expected = [plain(oracle(texts, **options)) for texts in (TEXTS[:100], TEXTS[100:])]
    assert list(map(plain, loader)) == expected


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@pytest.mark.parametrize(("batched", "num_proc"), [(False, None), (True, None), (True, 2)])
def test_datasets_map(batched, num_proc):
    ours, oracle = with_transformers(small_json())
    dataset = datasets.Dataset.from_dict({"text": TEXTS})
    options = {"input_columns": "text", "remove_columns": "text", "batched": batched}
    options["fn_kwargs"] = {"truncation": True, "max_length": 16, **ALL_OUTPUTS}
    found = dataset.map(ours, num_proc=num_proc, **options)
    assert found.to_dict() == dataset.map(oracle, **options).to_dict()


def test_fingerprint_follows_the_file_and_not_its_use():
    def fingerprint(tokenizer):
        dataset = datasets.Dataset.from_dict({"text": TEXTS})
        return dataset.map(
            lambda row: tokenizer(row["text"], padding=True), batched=True
        )._fingerprint

    tokenizer = hotops.Tokenizer(small_json())
    first = fingerprint(tokenizer)
    assert fingerprint(tokenizer) == first
    assert fingerprint(pickle.loads(pickle.dumps(tokenizer))) == first
    assert fingerprint(hotops.Tokenizer(small_json())) == first
    assert fingerprint(hotops.Tokenizer(small_json("bert"))) != first


def test_an_untyped_post_processor():
    for processor in ("bert", "roberta", "template"):
        spec = json.loads(small_json(processor))
        del spec["post_processor"]["type"]
        assert_random_calls_agree(*with_transformers(json.dumps(spec)), 30)
