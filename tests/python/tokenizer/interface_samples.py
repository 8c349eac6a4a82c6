"""Small tokenizers with every kind of post-processor, and the real ones, for the interfaces."""

import functools

import tokenizers
from tokenizer_samples import FRAGMENTS, read_xz, trained_json
from tokenizers import processors

CLS, SEP, PAD = ("[CLS]", 3000), ("[SEP]", 3001), ("[PAD]", 3002)
WORDS = [
    *FRAGMENTS,
    *[" "] * 12,
    *["of", "Hello", "world", ",", "running", "naïve", "İ", "ﬁ", "①", "한국"],
    *["<s>", "</s>", "[SEP]"],
]


def _template(single, pair):
    return processors.TemplateProcessing(single, pair, [CLS, SEP])


PROCESSORS = {
    "none": None,
    "byte_level": processors.ByteLevel(trim_offsets=True),
    "bert": processors.BertProcessing(SEP, CLS),
    "roberta": processors.RobertaProcessing(SEP, CLS),
    "roberta_no_prefix": processors.RobertaProcessing(SEP, CLS, add_prefix_space=False),
    "template": _template("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"),
    "swapped": _template("$A:1 [SEP] [CLS]:2", "$B:2 [SEP] $A:1 [CLS]:3"),
    "sequence": processors.Sequence(
        [processors.ByteLevel(trim_offsets=True), _template("[CLS] $A", "[CLS] $A [CLS]:1 $B:1")]
    ),
}


@functools.cache
def small_json(processor="template"):
    tokenizer = tokenizers.Tokenizer.from_str(trained_json())
    tokenizer.add_tokens([f"<unused{id}>" for id in range(tokenizer.get_vocab_size(), CLS[1])])
    tokenizer.add_special_tokens([CLS[0], SEP[0], PAD[0]])
    assert tokenizer.token_to_id(PAD[0]) == PAD[1]
    tokenizer.post_processor = PROCESSORS[processor]
    return tokenizer.to_str()


def real_json(data_dir, name):
    return read_xz(data_dir / "tokenizers" / f"{name}.json.xz")


def plain(batch):
    """A call's result with its tensors as lists, and their types, so that == compares it."""
    return {
        key: (value.dtype, value.tolist()) if hasattr(value, "dtype") else value
        for key, value in batch.items()
    }


def outcome(call, *args, **kwargs):
    """The call's result, or "error". Rust's panics are no `Exception`."""
    try:
        return call(*args, **kwargs)
    except BaseException as error:
        if type(error).__name__ not in ("Exception", "PanicException", "ValueError"):
            raise
        return "error"
