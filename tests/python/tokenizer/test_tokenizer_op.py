import copy
import itertools
import pickle

import pytest
import torch
from tokenizer_samples import random_texts, trained_json

import hotops

TEXTS = ["", *random_texts(30, 100), ""]


@pytest.fixture(scope="module")
def tokenizer():
    return hotops.Tokenizer(trained_json())


def packed_bytes(texts):
    encoded = [text.encode() for text in texts]
    offsets = torch.tensor([0, *itertools.accumulate(map(len, encoded))])
    return torch.tensor(list(b"".join(encoded)), dtype=torch.uint8), offsets


@pytest.mark.parametrize("texts", [TEXTS, [""], []], ids=["many", "empty", "none"])
@pytest.mark.parametrize("split", [False, True])
def test_module_equals_encode_packed(tokenizer, texts, split):
    result = tokenizer.as_module()(*packed_bytes(texts), split_special_tokens=split)
    torch.testing.assert_close(result, tokenizer.encode_packed(texts, split_special_tokens=split))


def test_strided_inputs_and_a_range_of_the_texts(tokenizer):
    text, offsets = (tensor.repeat_interleave(2)[::2] for tensor in packed_bytes(TEXTS))
    result = tokenizer.as_module()(text, offsets[5:10])
    torch.testing.assert_close(result, tokenizer.encode_packed(TEXTS[5:9]))


def test_module_can_be_copied_and_called_from_compiled_code(tokenizer):
    module = tokenizer.as_module()
    compiled = torch.compile(module, backend="aot_eager")
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), compiled):
        torch.testing.assert_close(twin(*packed_bytes(TEXTS)), tokenizer.encode_packed(TEXTS))


def test_opcheck(tokenizer):
    arguments = (tokenizer.as_module()._engine, *packed_bytes(TEXTS))
    torch.library.opcheck(torch.ops.hotops.tokenize.default, arguments)


@pytest.mark.parametrize(
    ("text", "offsets", "message"),
    [
        (b"abc", [0, 4], r"offsets\[1\] between 0 and 3, but got 4"),
        (b"abc", [-1, 3], r"offsets\[0\] between 0 and 3, but got -1"),
        (b"abc", [0, 2, 1], r"offsets\[2\] between 2 and 3, but got 1"),
        (b"abc", [[0, 3]], "offsets to be a 1-D int64 tensor"),
        (b"abc", [0.0, 3.0], "offsets to be a 1-D int64 tensor"),
        ("aé".encode(), [0, 2, 3], "text 0: invalid UTF-8: byte 0xC3 at position 1"),
    ],
)
def test_bad_input(tokenizer, text, offsets, message):
    with pytest.raises(ValueError, match=message):
        tokenizer.as_module()(torch.tensor(list(text), dtype=torch.uint8), torch.tensor(offsets))


def test_text_on_a_gpu_is_refused(tokenizer, cuda):
    text, offsets = packed_bytes(TEXTS)
    with pytest.raises(ValueError, match="on the CPU"):
        tokenizer.as_module()(text.to(cuda), offsets)
