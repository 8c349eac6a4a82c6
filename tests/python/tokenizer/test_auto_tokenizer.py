"""`hotops.integrations.transformers.AutoTokenizer`, against transformers' own."""

import copy
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import datasets
import pytest
import tokenizers
import torch
import transformers
from interface_samples import WORDS, plain, real_json, small_json
from tokenizer_samples import PROSE, random_texts
from torch.utils.data import DataLoader

import hotops
from hotops.compat.tokenizers.decoders import DecodeStream
from hotops.integrations.transformers import AutoTokenizer

TEXTS = random_texts(60, 30, fragments=WORDS)
SENTENCES = [line for line in PROSE[:4000].splitlines() if line.strip()][:32]
CHAT_TEMPLATE = (
    "{% for m in messages %}[CLS]{{ m.role }}: {% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}[SEP]{% endgeneration %}{% else %}{{ m.content }}[SEP]"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}[CLS]assistant: {% endif %}"
)


def write_folder(path, text, **config):
    (path / "tokenizer.json").write_text(text, "utf-8")
    (path / "tokenizer_config.json").write_text(json.dumps(config))
    return path


def load_both(path, **options):
    loaders = (AutoTokenizer, transformers.AutoTokenizer)
    return [loader.from_pretrained(path, **options) for loader in loaders]


@pytest.fixture
def folder(tmp_path):
    return write_folder(
        tmp_path,
        small_json(),
        tokenizer_class="PreTrainedTokenizerFast",
        chat_template=CHAT_TEMPLATE,
        pad_token="[PAD]",
        eos_token="[SEP]",
        mask_token="<|endoftext|>",
    )


def assert_same(both, script):
    ours, oracle = both
    assert script(ours) == script(oracle)


def usual_calls(tokenizer):
    texts = [*TEXTS, "a</s>b", " Hey", "<s>Hey"]
    windows = tokenizer(
        ["Who?"] * 4,
        [PROSE[i : i + 300] for i in range(0, 1200, 300)],
        truncation="only_second",
        max_length=32,
        stride=8,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
    )
    words = tokenizer([each.split() for each in SENTENCES], is_split_into_words=True)
    ids = tokenizer(texts).input_ids
    return (
        ids,
        dict(tokenizer(texts, split_special_tokens=True, return_offsets_mapping=True)),
        plain(tokenizer(texts, texts, truncation=True, max_length=16, return_token_type_ids=True)),
        dict(windows),
        [windows.sequence_ids(i) for i in range(len(windows.input_ids))],
        [(words.tokens(i), words.word_ids(i)) for i in range(len(SENTENCES))],
        [tokenizer.tokenize(text) for text in texts],
        [tokenizer.batch_decode(ids, skip_special_tokens=skip) for skip in (False, True)],
        tokenizer.decode(torch.tensor(ids[0])),
        (len(tokenizer), tokenizer.vocab_size, tokenizer.all_special_ids),
    )


def test_it_is_the_models_class_on_our_engine(folder):
    ours, oracle = load_both(folder)
    assert type(ours) is type(oracle)
    assert isinstance(ours, transformers.PreTrainedTokenizerBase)
    assert usual_calls(ours) == usual_calls(oracle)
    assert ours.backend_tokenizer._core().cache_stats()["words"] > 0


@pytest.mark.parametrize(
    ("name", "tokenizer_class"),
    [
        ("bert-base-uncased", "BertTokenizer"),
        ("clip", "CLIPTokenizer"),
        ("gpt2", "GPT2Tokenizer"),
        ("llama-2", "LlamaTokenizer"),
        ("roberta-base", "RobertaTokenizer"),
        ("t5-small", "T5Tokenizer"),
    ],
)
def test_real_tokenizers(data_dir, tmp_path, name, tokenizer_class):
    write_folder(tmp_path, real_json(data_dir, name), tokenizer_class=tokenizer_class)
    assert_same(load_both(tmp_path), usual_calls)


def test_llama_2_follows_transformers_and_not_its_file(data_dir, tmp_path):
    write_folder(tmp_path, real_json(data_dir, "llama-2"), tokenizer_class="LlamaTokenizer")
    ours, oracle = load_both(tmp_path)
    of_file = hotops.Tokenizer.from_pretrained(tmp_path)
    for text in ("a</s>b", " Hey", "<s>Hey"):
        expected = oracle.encode(text)
        assert ours.encode(text) == expected != of_file.encode(text)
        assert hotops.Tokenizer.from_huggingface(ours).encode(text) == expected


def test_an_added_pad_token_is_used_saved_and_reloaded(tmp_path):
    write_folder(tmp_path, small_json("byte_level"), tokenizer_class="GPT2Tokenizer")

    def call(tokenizer):
        batch = tokenizer([*TEXTS, "a<pad>Hello"], padding=True, return_tensors="pt")
        return plain(batch), tokenizer.batch_decode(batch.input_ids, skip_special_tokens=True)

    ours, oracle = load_both(tmp_path, padding_side="left")
    for tokenizer, name in ((ours, "ours"), (oracle, "theirs")):
        tokenizer(TEXTS)
        assert tokenizer.add_special_tokens({"pad_token": "<pad>"}) == 1
        assert tokenizer.add_tokens(["Hello"]) == 1
        call(tokenizer)
        tokenizer.save_pretrained(tmp_path / name)
    for path in (tmp_path / "theirs").iterdir():
        assert (tmp_path / "ours" / path.name).read_bytes() == path.read_bytes()
    for tokenizer in (ours, *load_both(tmp_path / "ours")):
        assert call(tokenizer) == call(oracle)


def test_edits_of_the_backend_take_effect(folder):
    def script(tokenizer):
        backend = tokenizer.backend_tokenizer
        results = [tokenizer(TEXTS).input_ids]
        for edit in (
            lambda: setattr(backend, "normalizer", tokenizers.normalizers.Lowercase()),
            lambda: setattr(backend.pre_tokenizer, "add_prefix_space", True),
            lambda: setattr(tokenizer, "add_eos_token", True),
            lambda: backend.add_tokens(["hello"]),
        ):
            edit()
            results.append(tokenizer(TEXTS).input_ids)
            assert results[-1] != results[-2]
        backend.decoder = tokenizers.decoders.WordPiece()
        return results, tokenizer.batch_decode(results[0])

    assert_same(load_both(folder), script)


def test_edits_through_a_kept_reference_take_effect(folder):
    def script(tokenizer):
        backend = tokenizer.backend_tokenizer
        assigned = backend.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=False)
        fetched = backend.pre_tokenizer
        results = [tokenizer(TEXTS).input_ids]
        for part, option in ((assigned, "lowercase"), (fetched, "add_prefix_space")):
            setattr(part, option, True)
            results.append(tokenizer(TEXTS).input_ids)
            assert results[-1] != results[-2]
        return results

    assert_same(load_both(folder), script)


def test_options_reach_a_thread_that_has_encoded(folder):
    def script(tokenizer):
        backend, texts, results = tokenizer.backend_tokenizer, ["a [SEP] b c d e f"], []
        with ThreadPoolExecutor(1) as worker:
            for edit in (
                lambda: backend.enable_truncation(4),
                backend.no_truncation,
                lambda: backend.enable_padding(length=40),
                lambda: setattr(backend, "encode_special_tokens", True),
                lambda: worker.submit(tokenizer, texts, max_length=5).result(),
                lambda: tokenizer(texts),
            ):
                edit()
                results.append(worker.submit(backend.encode_batch, texts).result()[0].ids)
                results.append(backend.encode_batch(texts)[0].ids)
        return results

    assert_same(load_both(folder), script)


def test_unigram_sampling_is_refused(tmp_path):
    model = tokenizers.models.Unigram([("<unk>", 0.0), ("a", -1.0), ("aa", -1.5)], 0)
    ours, oracle = load_both(write_folder(tmp_path, tokenizers.Tokenizer(model).to_str()))
    kept = ours.backend_tokenizer.model
    assert ours.encode("aaaa") == oracle.encode("aaaa")
    kept.alpha = oracle.backend_tokenizer.model.alpha = 0.5
    for live in (ours, oracle, oracle.backend_tokenizer):
        with pytest.raises(ValueError, match="Unigram sampling"):
            hotops.Tokenizer.from_huggingface(live)
    with pytest.raises(ValueError, match="Unigram sampling"):
        ours.encode("aaaa")
    kept.alpha = None
    assert ours.encode("aaaa") == [2, 2]


def test_what_the_engine_lacks_fails_at_load(tmp_path):
    spec = json.loads(small_json())
    spec["model"]["dropout"] = 0.1
    write_folder(tmp_path, json.dumps(spec), tokenizer_class="PreTrainedTokenizerFast")
    with pytest.raises(ValueError, match="dropout"):
        AutoTokenizer.from_pretrained(tmp_path)
    write_folder(tmp_path, small_json(), tokenizer_class="ByT5Tokenizer")
    with pytest.raises(ValueError, match="ByT5Tokenizer is not supported"):
        AutoTokenizer.from_pretrained(tmp_path)


def test_chat_templates(folder):
    chat = [{"role": "user", "content": "Hi 🙂"}, {"role": "assistant", "content": "Hello there"}]

    def script(tokenizer):
        apply = tokenizer.apply_chat_template
        masked = apply(chat, return_assistant_tokens_mask=True)
        assert 0 < sum(masked["assistant_masks"]) < len(masked["input_ids"])
        batch = apply(
            [chat, chat[:1]], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        return dict(masked), plain(batch), apply(chat, tokenize=False)

    assert_same(load_both(folder), script)


def test_parsing_a_response_from_ids(folder):
    template = {"start_anchor": "[CLS]assistant: ", "fields": {"content": {"close": "[SEP]"}}}

    def script(tokenizer):
        ids = tokenizer.encode("Hello 🫨[SEP]", add_special_tokens=False)
        parsed = tokenizer.parse_response(ids, template, prefix="[CLS]assistant: ")
        assert parsed["content"] == "Hello 🫨"
        return parsed

    ours, oracle = load_both(folder)
    assert script(ours) == script(pickle.loads(pickle.dumps(ours))) == script(oracle)


def test_decode_stream_takes_the_backend(folder):
    tokenizer, stream = AutoTokenizer.from_pretrained(folder), DecodeStream()
    ids = tokenizer.encode("a 🫨", add_special_tokens=False)
    assert "".join(stream.step(tokenizer.backend_tokenizer, id) or "" for id in ids) == "a 🫨"


def with_word_labels(tokenizer):
    batch = tokenizer([each.split() for each in SENTENCES], is_split_into_words=True)
    words = map(batch.word_ids, range(len(SENTENCES)))
    batch["labels"] = [[-100 if word is None else word % 3 for word in row] for row in words]
    return batch


@pytest.mark.parametrize(
    ("collator", "encode"),
    [
        (transformers.DataCollatorWithPadding, lambda tokenizer: tokenizer(SENTENCES)),
        (transformers.DataCollatorForLanguageModeling, lambda tokenizer: tokenizer(SENTENCES)),
        (
            partial(transformers.DataCollatorForLanguageModeling, mlm=False, pad_to_multiple_of=8),
            lambda tokenizer: tokenizer(SENTENCES),
        ),
        (
            partial(transformers.DataCollatorForLanguageModeling, whole_word_mask=True),
            lambda tokenizer: tokenizer(SENTENCES, return_offsets_mapping=True, padding=True),
        ),
        (
            transformers.DataCollatorForSeq2Seq,
            lambda tokenizer: tokenizer(SENTENCES, text_target=SENTENCES[::-1]),
        ),
        (transformers.DataCollatorForTokenClassification, with_word_labels),
    ],
    ids=["padding", "masked", "causal", "whole_word", "seq2seq", "token_classification"],
)
@pytest.mark.filterwarnings("ignore:Random token replacement")
def test_collators(folder, collator, encode):
    def script(tokenizer):
        rows = datasets.Dataset.from_dict(dict(encode(tokenizer))).to_list()
        torch.manual_seed(0)
        return plain(collator(tokenizer)(rows))

    assert_same(load_both(folder), script)


def test_trainer(folder):
    def train(tokenizer, output):
        transformers.set_seed(0)
        config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=16, n_layer=1, n_head=1)
        dataset = datasets.Dataset.from_dict({"text": SENTENCES})
        trainer = transformers.Trainer(
            transformers.GPT2LMHeadModel(config),
            transformers.TrainingArguments(output, max_steps=2, use_cpu=True, disable_tqdm=True),
            transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            dataset.map(lambda rows: tokenizer(rows["text"]), batched=True),
            processing_class=tokenizer,
        )
        return trainer.train().training_loss

    ours, oracle = load_both(folder)
    assert train(ours, folder / "ours") == train(oracle, folder / "theirs")
    for reloaded in load_both(folder / "ours" / "checkpoint-2"):
        assert reloaded(TEXTS) == oracle(TEXTS)


def test_copies_are_independent_and_stay_on_our_engine(folder):
    ours, oracle = load_both(folder)
    for tokenizer in (ours, oracle):
        tokenizer.add_tokens(["Hello"])
    expected = usual_calls(oracle)
    for twin in (pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours)):
        assert type(twin.backend_tokenizer) is type(ours.backend_tokenizer)
        assert usual_calls(twin) == expected
        twin.add_tokens(["world"])
    assert usual_calls(ours) == expected
    batch = pickle.loads(pickle.dumps(ours(TEXTS)))
    assert batch.word_ids(1) == oracle(TEXTS).word_ids(1)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_datasets_map_and_data_loader(folder):
    dataset = datasets.Dataset.from_dict({"text": TEXTS})

    def mapped(tokenizer, num_proc=None):
        def encode(rows):
            return tokenizer(rows["text"], truncation=True, padding="max_length", max_length=9)

        return dataset.map(encode, batched=True, num_proc=num_proc)

    ours, oracle = load_both(folder)
    first = mapped(ours)
    assert mapped(ours)._fingerprint == first._fingerprint
    assert mapped(AutoTokenizer.from_pretrained(folder))._fingerprint == first._fingerprint
    assert first.to_dict() == mapped(ours, 2).to_dict() == mapped(oracle).to_dict()
    loader = DataLoader(TEXTS, len(TEXTS), num_workers=1, collate_fn=ours, timeout=120)
    assert [dict(batch) for batch in loader] == [dict(oracle(TEXTS))]
    ours.add_tokens(["Hello"])
    assert mapped(ours)._fingerprint != first._fingerprint


def test_threads_with_different_truncation(folder):
    ours, oracle = load_both(folder)
    options = [
        {"max_length": n, "truncation": n % 3 > 0, "padding": n % 2 == 0} for n in range(3, 35)
    ]
    expected = [oracle(TEXTS[:4], **each).input_ids for each in options]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            found = list(pool.map(lambda each: ours(TEXTS[:4], **each).input_ids, options * 20))
    finally:
        sys.setswitchinterval(interval)
    assert found == expected * 20
