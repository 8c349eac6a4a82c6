import copy
import pickle

import pytest
import torch
from tokenizer_samples import packed_bytes, random_texts, trained_json

import hotops

TEXTS = ["", *random_texts(30, 100), ""]


@pytest.fixture(scope="module")
def tokenizer():
    return hotops.Tokenizer(trained_json())


def assert_result(result, expected, device):
    torch.testing.assert_close(result, tuple(each.to(device) for each in expected))


@pytest.mark.parametrize("texts", [TEXTS, [""], []], ids=["many", "empty", "none"])
@pytest.mark.parametrize("split", [False, True])
def test_module_equals_encode_packed(tokenizer, texts, split, device):
    expected = tokenizer.encode_packed(texts, split_special_tokens=split)
    result = tokenizer.as_module()(*packed_bytes(texts, device), split_special_tokens=split)
    assert_result(result, expected, device)
    result = tokenizer.encode_packed(texts, split_special_tokens=split, device=device)
    assert_result(result, expected, device)


def test_strided_inputs_and_a_range_of_the_texts(tokenizer, device):
    text, offsets = (tensor.repeat_interleave(2)[::2] for tensor in packed_bytes(TEXTS, device))
    result = tokenizer.as_module()(text, offsets[5:10])
    assert_result(result, tokenizer.encode_packed(TEXTS[5:9]), device)


def test_module_can_be_copied_and_called_from_compiled_code(tokenizer, device):
    module = tokenizer.as_module()
    compiled = torch.compile(module, backend="aot_eager")
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), compiled):
        assert_result(twin(*packed_bytes(TEXTS, device)), tokenizer.encode_packed(TEXTS), device)


def test_opcheck(tokenizer, device):
    arguments = (tokenizer.as_module()._engine, *packed_bytes(TEXTS, device))
    torch.library.opcheck(torch.ops.hotops.tokenize.default, arguments)


@pytest.mark.parametrize(
    ("text", "offsets", "message"),
    [
        (b"abc", [0, 4], r"offsets\[1\] between 0 and 3, but got 4"),
        (b"abc", [-1, 3], r"offsets\[0\] between 0 and 3, but got -1"),
        (b"abc", [0, 2, 1], r"offsets\[2\] between 2 and 3, but got 1"),
        (b"abc", [0, 9, 3], r"offsets\[1\] between 0 and 3, but got 9"),
        (b"abc", [0, -(2**62), 3], r"offsets\[1\] between 0 and 3, but got -4"),
        (b"abc", [[0, 3]], "offsets to be a 1-D int64 tensor"),
        (b"abc", [0.0, 3.0], "offsets to be a 1-D int64 tensor"),
        ("aé".encode(), [0, 2, 3], "text 0: invalid UTF-8: byte 0xC3 at position 1"),
    ],
)
def test_bad_input(tokenizer, text, offsets, message, device):
    with pytest.raises(ValueError, match=message):
        tokenizer.as_module()(packed_bytes([text], device)[0], torch.tensor(offsets, device=device))


def test_text_and_offsets_must_share_a_device(tokenizer, cuda):
    text, offsets = packed_bytes(TEXTS)
    with pytest.raises(
        ValueError, match="offsets on the text's device, cuda:0, but they are on cpu"
    ):
        tokenizer.as_module()(text.to(cuda), offsets)


def test_device_argument(tokenizer):
    batch = tokenizer(["a", "a"], device="cpu")
    assert batch.input_ids.tolist() == tokenizer.encode_batch(["a", "a"])
    with pytest.raises(ValueError, match="'pt' or None with a device"):
        tokenizer(["a"], device="cpu", return_tensors="np")
    with pytest.raises(ValueError, match="device: expected 'cpu' or a CUDA device, got 'meta'"):
        tokenizer.encode_packed(["a"], device="meta")
    with pytest.raises(ValueError, match=r"torch finds no GPU|index of device to be from 0"):
        tokenizer.encode_packed(["a"], device="cuda:99")
