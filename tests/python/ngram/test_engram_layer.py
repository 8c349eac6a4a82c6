"""Engram: its formulas, what may not leak, decoding and compiling."""

import copy
import functools
import itertools
import pickle

import pytest
import torch
from engram_oracle import VOCAB, random_inputs, random_layer, whole_layer

from hotops.ngram import Engram, EngramCache, NGramEmbedding, NGramHasher

SETTINGS = [
    {},
    {"scheme": "qwen", "bias": False},
    {"branches": 1, "conv_kernel": None},
    {"branches": 3, "conv_kernel": 2, "orders": (1, 5)},
    {"conv_kernel": 5, "orders": (1,)},
    {"conv_kernel": 0, "orders": (1,)},
]
each_setting = pytest.mark.parametrize("settings", SETTINGS, ids=str)


def assert_close(actual, expected, tolerance=2e-4):
    """Relative to the whole tensor: the gate's square root magnifies rounding here and there."""
    assert actual.shape == expected.shape
    error = (actual.double() - expected.double()).norm()
    assert error <= tolerance * expected.double().norm()


def gradients(layer, hidden, run, upstream):
    hidden = hidden.detach().requires_grad_()
    output = run(hidden)
    return [
        output,
        *torch.autograd.grad(output, [hidden, *layer.parameters()], upstream.to(output)),
    ]


def assert_all_close(actual, expected, tolerance=2e-4):
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, tolerance)


@each_setting
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.float64, 1e-10)])
def test_follows_the_formulas(device, settings, dtype, tolerance):
    layer = random_layer(device, **settings).to(dtype)
    hidden, ids = random_inputs(layer, 2, 19)
    upstream = torch.randn_like(hidden)
    ours = gradients(layer, hidden, lambda h: layer(h, ids), upstream)
    plain = gradients(layer, hidden, lambda h: whole_layer(layer, h, ids), upstream)
    assert_all_close(ours, plain, tolerance)


def test_one_branch_needs_no_dim_of_its_own(device):
    layer = random_layer(device, branches=1)
    hidden, ids = random_inputs(layer, 2, 9)
    assert torch.equal(layer(hidden[:, :, 0], ids), layer(hidden, ids)[:, :, 0])


@pytest.mark.parametrize("weight_offset", [0.0, 1.0])
def test_starts_with_unit_gains_and_no_convolution(weight_offset):
    embedding = NGramEmbedding(NGramHasher(VOCAB, table_size=31), 4)
    layer = Engram(embedding, 16, weight_offset=weight_offset)
    assert (layer.conv_weight == 0).all()
    for gain in (layer.query_norm, layer.key_norm, layer.conv_norm):
        assert (gain + weight_offset == 1).all()


def test_starts_on_the_meta_device():
    expected = random_layer("cpu")
    with torch.device("meta"):
        layer = random_layer("meta")
    hidden, ids = random_inputs(expected, 2, 9)
    assert layer(hidden.to("meta"), ids.to("meta")).shape == hidden.shape
    layer.to_empty(device="cpu").load_state_dict(expected.state_dict())
    assert torch.equal(layer(hidden, ids), expected(hidden, ids))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("how", ["autocast", "cast", "float32 table", "float32 hidden"])
def test_sixteen_bits(device, dtype, how):
    layer = random_layer(device)
    hidden, ids = random_inputs(layer, 2, 40)
    expected = layer(hidden, ids)
    if how != "autocast":
        layer.to(dtype)
        hidden = hidden if how == "float32 hidden" else hidden.to(dtype)
    if how == "float32 table":
        layer.embedding.float()
    with torch.autocast(device, dtype, enabled=how == "autocast"):
        output = layer(hidden, ids)
    assert output.dtype == dtype
    assert_close(output, expected, 3 * torch.finfo(dtype).eps)
    output.float().mean().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in layer.parameters())


def test_a_sparse_table_gets_the_same_gradient(device):
    dense, sparse = random_layer(device), random_layer(device, sparse=True)
    sparse.load_state_dict(dense.state_dict())
    inputs = random_inputs(dense, 2, 9)
    for layer in (dense, sparse):
        layer(*inputs).square().sum().backward()
    assert sparse.embedding.weight.grad._nnz() == 2 * 9 * 4
    assert_close(sparse.embedding.weight.grad.to_dense(), dense.embedding.weight.grad, 1e-6)


@pytest.mark.parametrize("shape", [(0, 4), (2, 0), (1, 1)])
def test_tiny_batches(device, shape):
    layer = random_layer(device)
    hidden, ids = random_inputs(layer, *shape)
    output = layer(hidden, ids, mask=torch.ones_like(ids), cache=EngramCache())
    assert_close(output, whole_layer(layer, hidden, ids))
    output.sum().backward()
    assert all(p.grad.isfinite().all() for p in layer.parameters())


@each_setting
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_packed_documents_are_as_if_alone(device, settings, dtype):
    layer = random_layer(device, **settings)
    hidden, ids = random_inputs(layer, 2, 20)
    bounds = [0, 0, 1, 3, 3, 16, 33, 40, 40]  # Empty, short, and across the rows.
    cu_seqlens = torch.tensor(bounds, dtype=dtype, device=device)

    def one_by_one(hidden):
        spans = itertools.starmap(slice, itertools.pairwise(bounds))
        parts = [layer(hidden.flatten(0, 1)[None, s], ids.view(1, -1)[:, s]) for s in spans]
        return torch.cat(parts, 1).view_as(hidden)

    upstream = torch.randn_like(hidden)
    packed = gradients(layer, hidden, lambda h: layer(h, ids, cu_seqlens=cu_seqlens), upstream)
    assert_all_close(packed, gradients(layer, hidden, one_by_one, upstream))


@each_setting
def test_left_padding_may_hold_anything(device, settings):
    layer = random_layer(device, **settings)
    hidden, ids = random_inputs(layer, 2, 20)
    hidden[:, :5], hidden[0, 1], ids[:, :5], ids[0, 2] = torch.nan, torch.inf, -100, 10**9
    mask = (torch.arange(20, device=device) >= 5).long().expand(2, 20)
    upstream = torch.randn_like(hidden)

    def unpadded(hidden):
        return torch.nn.functional.pad(layer(hidden[:, 5:], ids[:, 5:]), (0, 0, 0, 0, 5, 0))

    padded = gradients(layer, hidden, lambda h: layer(h, ids, mask=mask), upstream)
    assert_all_close(padded, gradients(layer, hidden, unpadded, upstream))
    with torch.no_grad():
        assert torch.equal(layer(hidden, ids, mask=mask), padded[0])


@each_setting
def test_padding_after_the_last_document_may_hold_anything(device, settings):
    layer = random_layer(device, **settings)
    hidden, ids = random_inputs(layer, 1, 9)
    hidden[:, 6:], ids[:, 6:] = torch.nan, -100
    bounds, upstream = torch.tensor([0, 3, 6], device=device), torch.randn_like(hidden[:, :6])

    def run(hidden, length):
        mask = torch.ones(1, length, device=device)
        return layer(hidden[:, :length], ids[:, :length], cu_seqlens=bounds, mask=mask)[:, :6]

    padded = gradients(layer, hidden, lambda h: run(h, 9), upstream)
    assert_all_close(padded, gradients(layer, hidden, lambda h: run(h, 6), upstream))


def in_pieces(layer, hidden, ids, mask, sizes, cache):
    outputs = []
    for span in itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(sizes)])):
        part = None if mask is None or mask[:, span].all() else mask[:, span]
        outputs.append(layer(hidden[:, span], ids[:, span], mask=part, cache=cache))
    return torch.cat(outputs, 1)


@each_setting
@pytest.mark.parametrize("sizes", [[1] * 30, [2, 0, 13, 1, 14], [0, 29, 1]], ids=len)
@pytest.mark.parametrize("padding", [None, "left", "middle"])
@torch.no_grad()
def test_decoding_equals_the_full_pass(device, settings, sizes, padding):
    layer = random_layer(device, **settings)
    hidden, ids = random_inputs(layer, 3, 30)
    mask = torch.ones_like(ids, dtype=torch.bool) if padding else None
    if padding == "left":
        mask[0, :4], mask[1, :17] = False, False
    elif padding == "middle":
        mask[0, 16:18], mask[2, 25] = False, False
    if padding:
        hidden[~mask], ids[~mask] = torch.nan, -1
    cache = EngramCache()
    assert_close(in_pieces(layer, hidden, ids, mask, sizes, cache), layer(hidden, ids, mask=mask))
    assert cache.length == 30


def test_gradients_flow_through_the_cache(device):
    layer = random_layer(device)
    hidden, ids = random_inputs(layer, 2, 20)
    upstream = torch.randn_like(hidden)

    def chunked(hidden):
        return in_pieces(layer, hidden, ids, None, [6, 1, 13], EngramCache())

    whole = gradients(layer, hidden, lambda h: layer(h, ids), upstream)
    assert_all_close(gradients(layer, hidden, chunked, upstream), whole)


@pytest.mark.parametrize("count", [0, 1, 4, 25, 30])
@torch.no_grad()
def test_rewinding_a_rejected_draft(device, count):
    layers, cache = [random_layer(device), random_layer(device)], EngramCache()
    hidden, ids = random_inputs(layers[0], 2, 36)
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    kept = 30 - count
    for inputs, part in (
        ((hidden, ids), slice(kept)),
        (random_inputs(layers[0], 2, 30), slice(count)),
    ):
        for layer in layers:
            layer(inputs[0][:, part], inputs[1][:, part], mask=mask[:, part], cache=cache)
    cache.rewind(count)
    assert cache.length == kept
    for layer in layers:
        rest = layer(hidden[:, kept:], ids[:, kept:], mask=mask[:, kept:], cache=cache)
        assert_close(rest, layer(hidden, ids, mask=mask)[:, kept:])


@torch.no_grad()
def test_reordering_a_copy_for_beams(device):
    layer, cache = random_layer(device), EngramCache()
    hidden, ids = random_inputs(layer, 3, 8)
    mask = torch.ones_like(ids)
    mask[2, :4] = 0
    expected = layer(hidden, ids, mask=mask)[:, 5:]
    layer(hidden[:, :5], ids[:, :5], mask=mask[:, :5], cache=cache)
    beams, order = copy.deepcopy(cache), torch.tensor([2, 0, 2, 1])
    beams.reorder(order)
    assert_close(layer(hidden[order, 5:], ids[order, 5:], cache=beams), expected[order])
    assert_close(layer(hidden[:, 5:], ids[:, 5:], cache=cache), expected)


@torch.inference_mode()
def test_decoding_from_one_reused_buffer(device):
    layer, cache = random_layer(device), EngramCache()
    hidden, ids = random_inputs(layer, 2, 4)
    token = torch.empty_like(ids[:, :1])
    steps = [layer(hidden[:, [t]], token.copy_(ids[:, [t]]), cache=cache) for t in range(4)]
    assert_close(torch.cat(steps, 1), layer(hidden, ids))


def test_decoding_continues_the_last_packed_document(device):
    layer, cache = random_layer(device), EngramCache()
    hidden, ids = random_inputs(layer, 1, 15)
    cu_seqlens = torch.tensor([0, 9, 10], device=device)
    layer(hidden[:, :10], ids[:, :10], cu_seqlens=cu_seqlens, cache=cache)
    with pytest.raises(ValueError, match="cu_seqlens"):
        layer(hidden[:, :10], ids[:, :10], cu_seqlens=cu_seqlens, cache=cache)
    expected = layer(hidden[:, 9:], ids[:, 9:])[:, 1:]
    assert_close(layer(hidden[:, 10:], ids[:, 10:], cache=cache), expected)


def test_a_failed_step_leaves_the_cache_alone():
    layer, cache = random_layer("cpu"), EngramCache()
    hidden, ids = random_inputs(layer, 2, 6)
    layer(hidden[:, :5], ids[:, :5], cache=cache)
    for bad_id in (-1, VOCAB):
        with pytest.raises((IndexError, RuntimeError), match=str(bad_id)):
            layer(hidden[:, 5:], torch.full((2, 1), bad_id), cache=cache)
    with pytest.raises(ValueError, match="cache's 2 rows"):
        layer(hidden[:1, 5:], ids[:1, 5:], cache=cache)
    for count in (-1, 6):
        with pytest.raises(ValueError, match="count to be from 0 to 5"):
            cache.rewind(count)
    assert_close(layer(hidden[:, 5:], ids[:, 5:], cache=cache), layer(hidden, ids)[:, 5:])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@torch.no_grad()
def test_layers_and_their_cache_are_copied_together(device, duplicate):
    first, cache = random_layer(device), EngramCache()
    layers = [first, copy.deepcopy(first)]
    hidden, ids = random_inputs(first, 2, 9)
    inputs = hidden, -hidden
    for layer, each in zip(layers, inputs, strict=True):
        layer(each[:, :6], ids[:, :6], cache=cache)
    layers, cache = duplicate(duplicate((layers, cache)))
    for layer, each in zip(layers, inputs, strict=True):
        assert_close(layer(each[:, 6:], ids[:, 6:], cache=cache), layer(each, ids)[:, 6:])
    assert cache.length == 9


@torch.no_grad()
def test_refuses_a_cache_that_other_layers_filled():
    layer, cache = random_layer("cpu"), EngramCache()
    hidden, ids = random_inputs(layer, 2, 6)
    layer(hidden[:, :3], ids[:, :3], cache=cache)
    for other, given in (copy.deepcopy(layer), cache), (random_layer("cpu"), copy.deepcopy(cache)):
        with pytest.raises(ValueError, match="has not seen"):
            other(hidden[:, 3:], ids[:, 3:], cache=given)


def test_rewinding_a_step_that_failed_between_two_layers():
    layers, cache = [random_layer("cpu"), random_layer("cpu")], EngramCache()
    hidden, ids = random_inputs(layers[0], 2, 6)
    for layer in layers:
        layer(hidden[:, :4], ids[:, :4], cache=cache)
    layers[0](hidden[:, 4:], ids[:, 4:], cache=cache)
    with pytest.raises(ValueError, match=r"rewind\(0\)"):
        layers[0](hidden[:, 4:], ids[:, 4:], cache=cache)
    cache.rewind(0)
    for layer in layers:
        assert_close(layer(hidden[:, 4:], ids[:, 4:], cache=cache), layer(hidden, ids)[:, 4:])


def test_bad_arguments():
    layer = random_layer("cpu")
    hidden, ids = random_inputs(layer, 2, 6)
    for name, value in {"hidden_size": 0, "branches": 0, "conv_kernel": -1, "norm_eps": 0}.items():
        with pytest.raises(ValueError, match=name):
            Engram(layer.embedding, **{"hidden_size": 8, name: value})
    with pytest.raises(TypeError, match="NGramEmbedding"):
        Engram(layer.embedding.hasher, 8)
    for wrong in (hidden[:, :, 0], hidden.flatten(2), hidden[:, 1:]):
        with pytest.raises(ValueError, match=r"hidden of shape \[2, 6, 2, 16\]"):
            layer(wrong, ids)
    with pytest.raises(TypeError, match="hidden to be floating point"):
        layer(hidden.long(), ids)
    with pytest.raises(ValueError, match="input_ids"):
        layer(hidden, ids[0])
    with pytest.raises(ValueError, match="mask"):
        layer(hidden, ids, mask=ids[:, 1:])
    with pytest.raises(TypeError, match="EngramCache"):
        layer(hidden, ids, cache={})


@pytest.mark.parametrize("packed", [False, True])
def test_compiles_once_for_all_sizes(device, packed):
    torch.compiler.reset()
    layer = random_layer(device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, (batch, length) in enumerate([(3, 21), (5, 8)]):
        hidden, ids = random_inputs(layer, batch, length)
        cu_seqlens = torch.tensor([0, 5, 9, ids.numel()], device=device)
        options = {"mask": ids > 5, "cu_seqlens": cu_seqlens} if packed else {}
        upstream = torch.randn_like(hidden)
        results = []
        for module in (compiled, layer):
            with torch._dynamo.config.patch(error_on_recompile=index > 0):
                run = functools.partial(module, input_ids=ids, **options)
                results.append(gradients(layer, hidden, run, upstream))
        assert_all_close(*results)


@torch.no_grad()
def test_decoding_compiles(device):
    torch.compiler.reset()
    layer = random_layer(device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")
    hidden, ids = random_inputs(layer, 3, 18)
    decoded = in_pieces(compiled, hidden, ids, None, [14, 1, 1, 1, 1], EngramCache())
    assert_close(decoded, layer(hidden, ids))


def test_a_captured_step_ignores_its_padded_rows(cuda):
    layer = random_layer(cuda)
    hidden, ids = random_inputs(layer, 4, 20)
    mask, upstream = torch.ones_like(ids), torch.randn_like(hidden)

    def step():
        results = gradients(layer, hidden, lambda h: layer(h, ids, mask=mask), upstream)
        return [result.detach() for result in results]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    hidden[2:], ids[2:], mask[2:] = torch.nan, 10**12, 0
    graph.replay()
    expected = gradients(layer, hidden[:2], lambda h: layer(h, ids[:2]), upstream[:2])
    assert_all_close([captured[0][:2], captured[1][:2], *captured[2:]], expected)
