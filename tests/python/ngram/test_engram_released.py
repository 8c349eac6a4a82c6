"""Engram loads and reproduces DeepSeek's reference layer and transformers' Qwen layer."""

import copy
import lzma

import numpy as np
import pytest
import torch
from engram_oracle import random_inputs, random_layer, randomize

from hotops.ngram import Engram, EngramCache, NGramEmbedding, NGramHasher, compress_vocab


def assert_close(actual, expected):
    tolerance = 2e-5 * expected.abs().max().item()
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=tolerance)


def assert_same_gradients(layer, blank, their_gradients):
    """Loads the gradients into `blank`, to give them our names."""
    blank.load_state_dict(their_gradients)
    for parameter, expected in zip(layer.parameters(), blank.parameters(), strict=True):
        assert_close(parameter.grad, expected.detach())


@pytest.fixture(scope="module")
def reference(data_dir):
    with np.load(data_dir / "ngram" / "deepseek_layer.npz") as arrays:
        return {name: torch.tensor(array) for name, array in arrays.items()}


@pytest.fixture(scope="module")
def token_map(data_dir, tmp_path_factory):
    path = tmp_path_factory.mktemp("gpt2") / "tokenizer.json"
    path.write_bytes(lzma.decompress((data_dir / "tokenizers" / "gpt2.json.xz").read_bytes()))
    return compress_vocab(path)


def deepseek_layer(token_map, **options):
    hasher = NGramHasher(None, token_map, heads=2, table_size=101, layer_ids=[1], pad_id=50256)
    return Engram(NGramEmbedding(hasher, 8), 32, **{"branches": 2, **options})


def group(reference, prefix):
    return {k.removeprefix(prefix): v for k, v in reference.items() if k.startswith(prefix)}


@pytest.mark.parametrize("weight_offset", [0.0, 1.0])
def test_deepseek(device, reference, token_map, weight_offset):
    layer = deepseek_layer(token_map, weight_offset=weight_offset).to(device)
    state = group(reference, "param/")
    layer.load_state_dict(state)
    assert state.keys() == group(reference, "param/").keys()
    hidden = reference["hidden"].to(device, copy=True).requires_grad_()
    output = layer(hidden, reference["input_ids"].to(device))
    output.backward(reference["grad_output"].to(device))
    assert_close(output, reference["output"])
    assert_close(hidden.grad, reference["grad_hidden"])
    assert_same_gradients(layer, deepseek_layer(token_map), group(reference, "grad/"))


def test_deepseek_inside_a_model(reference, token_map):
    model = torch.nn.ModuleDict({"engram": deepseek_layer(token_map)})
    state = {f"engram.{name}": value for name, value in group(reference, "param/").items()}
    state["engram.multi_head_embedding.offsets"] = torch.tensor([0, 101, 204, 311])
    model.load_state_dict(state)
    assert_close(model.engram(reference["hidden"], reference["input_ids"]), reference["output"])
    state["engram.multi_head_embedding.offsets"][1] = 103
    with pytest.raises(RuntimeError, match=r"offsets is \[0, 103"):
        model.load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"branches": 1}, "key_projs.1.weight"),
        ({"branches": 3}, "key_proj.weight"),
        ({"bias": False}, "key_projs.0.bias"),
        ({"conv_kernel": None}, "short_conv.conv.weight"),
        ({"conv_kernel": 3}, "conv_weight"),
    ],
)
def test_deepseek_in_a_layer_of_another_shape(reference, token_map, options, named):
    with pytest.raises(RuntimeError, match=named):
        deepseek_layer(token_map, **options).load_state_dict(group(reference, "param/"))


def their_qwen_layer(eos_token_id=7):
    qwen = pytest.importorskip("transformers.models.qwen4_exp.modeling_qwen4_exp")
    config = qwen.Qwen4ExpTextConfig(
        vocab_size=50,
        hidden_size=16,
        hc_count=3,
        ple_embed_dim=24,
        ngram_size=3,
        heads_per_ngram=2,
        ngram_vocab_size_base=101,
        eos_token_id=eos_token_id,
        seed=5,
    )
    layer = qwen.Qwen4ExpTextPLELayer(config, 4, 1)
    randomize(layer)
    return layer


def our_qwen_layer(**hashing):
    hashing = {"scheme": "qwen", "eos_id": 7, "seed": 5, **hashing}
    hasher = NGramHasher(50, heads=2, table_size=101, layer_ids=(2, 4), **hashing)
    embedding = NGramEmbedding(hasher, 6, layer_id=4, pad_rows_to=128)
    return Engram(embedding, 16, branches=3, bias=False, norm_eps=1e-6, weight_offset=1.0)


@pytest.mark.parametrize("padding", [0, 4])
def test_qwen(device, padding):
    theirs, ours = their_qwen_layer(), our_qwen_layer().to(device)
    ours.load_state_dict(theirs.state_dict())
    ids, mask = torch.randint(12, (2, 40)), torch.ones(2, 40, dtype=torch.int64)
    ids[1, :padding], mask[1, :padding] = 7, 0
    hidden, upstream = torch.randn(2, 40, 48, requires_grad=True), torch.randn(2, 40, 48)
    expected = theirs(hidden, ids, None, conv_mask=mask)
    expected.backward(upstream)

    our_hidden = hidden.detach().to(device).view(2, 40, 3, 16).requires_grad_()
    ids, mask = ids.to(device), mask.to(device)
    output = ours(our_hidden, ids, mask=mask).flatten(2)
    output.backward(upstream.to(device))
    assert_close(output, expected)
    assert_close(our_hidden.grad.flatten(2), hidden.grad)
    assert_same_gradients(ours, our_qwen_layer(), {k: p.grad for k, p in theirs.named_parameters()})

    cache = EngramCache()
    steps = [
        ours(our_hidden[:, [t]], ids[:, [t]], mask=mask[:, [t]], cache=cache) for t in range(40)
    ]
    assert_close(torch.cat(steps, 1).flatten(2), expected)


@pytest.mark.parametrize(
    ("hashing", "named"),
    [({"seed": 6}, "multipliers"), ({"scheme": "deepseek", "eos_id": None}, "scheme")],
)
def test_qwen_with_another_hash(hashing, named):
    layer = our_qwen_layer(**hashing)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match=named):
        layer.load_state_dict(as_stored(their_qwen_layer()), strict=False)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def as_stored(layer, prefix=""):
    """With the table in 12 uneven shards, and the keys sorted as text, as in a safetensors file."""
    state = layer.state_dict(prefix=prefix)
    table = prefix + "ple_embedding.ngram_embedding."
    shards = state.pop(table + "weight").chunk(12)
    state |= {f"{table}shard_{number}.weight": shard for number, shard in enumerate(shards)}
    return dict(sorted(state.items()))


@pytest.mark.parametrize("start", ["allocated", "meta"])
def test_qwen_as_stored_inside_a_model(device, start):
    theirs = their_qwen_layer([7, 3])
    with torch.device("meta" if start == "meta" else "cpu"):
        model = torch.nn.ModuleDict({"ple": our_qwen_layer(eos_id=[7, 3])})
    state = as_stored(theirs, "ple.")
    model.load_state_dict(state, assign=start == "meta")
    assert state.keys() == as_stored(theirs, "ple.").keys()
    hidden, ids = torch.randn(2, 40, 48), torch.randint(12, (2, 40))
    output = model.to(device).ple(hidden.view(2, 40, 3, 16).to(device), ids.to(device))
    assert_close(output.flatten(2), theirs(hidden, ids, None))


@pytest.mark.parametrize(("lost", "named"), [(0, "shard_0"), (10, "shard_10"), (11, "11 shards")])
def test_qwen_with_a_shard_missing(lost, named):
    layer, state = our_qwen_layer(), as_stored(their_qwen_layer())
    before = copy.deepcopy(layer.state_dict())
    del state[f"ple_embedding.ngram_embedding.shard_{lost}.weight"]
    with pytest.raises(RuntimeError, match=named):
        layer.load_state_dict(state, strict=False)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_an_empty_list_of_eos_ids_is_refused():
    with pytest.raises(ValueError, match="eos_id"):
        our_qwen_layer(eos_id=[])


def test_our_own_checkpoint_brings_its_hash(device):
    saved = random_layer(device)
    hasher = NGramHasher(50, heads=2, table_size=31, pad_id=3, seed=9)
    loaded = Engram(NGramEmbedding(hasher, 4), 16, branches=2).to(device)
    loaded.load_state_dict(saved.state_dict())
    inputs = random_inputs(saved, 2, 9)
    assert torch.equal(loaded(*inputs), saved(*inputs))
