"""Packed rows and sliding windows get no dense mask, and the kernels for them are right."""

import copy
import warnings

import numpy as np
import pytest
import torch
from patch_models import assert_agree, assert_same_step, build, error, pair, patched_copy, step
from ragged_batches import PADDINGS, packed_batch, padded_batch, padding_mask, work_of
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import masking_utils

from hotops._patch._varlen import _layout
from hotops._patch._varlen._sequences import Sequences

NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
LENGTH = 700  # More than a block of queries.


def _case(kind, device):
    """A layout, each token's place in the batch, and which keys each place sees."""
    rows, length = 3, LENGTH if device == "cuda" else 150
    causal = torch.ones(length, length, dtype=torch.bool).tril()
    places = torch.arange(rows * length)
    if kind == "whole":
        return _layout.whole_rows(rows, length, on_host=True), places, causal.expand(rows, -1, -1)
    if kind == "packed":
        positions = packed_batch(rows=rows, length=length, share_of_starts=0.03)["position_ids"]
        positions[1] = torch.arange(length)
        numbers = (positions == 0).cumsum(1)
        layout = _layout.packed_rows(positions.numpy(), rows, torch.device(device))
        return layout, places, causal & (numbers[:, :, None] == numbers[:, None])
    mask, scored = padding_mask(kind, rows, length).bool(), torch.rand(rows, length) < 0.2
    layout, places = _layout.without_padding(mask.numpy(), scored.numpy(), torch.device(device))
    places = places.cpu()
    return layout, places.where((mask | scored).flatten()[places], -1), causal & mask[:, None]


def _check_kernel(kind, window, dtype, device, sizes=(32, 32)):
    layout, places, visible = _case(kind, device)
    rows, length, _ = visible.shape
    if window is not None:
        visible = visible.triu(1 - window)
    visible, places = visible[:, None].to(device), places.to(device)
    is_read = (places >= 0)[:, None, None]
    heads = [(4, sizes[0]), (2, sizes[0]), (2, sizes[1])]
    exact = [torch.randn(rows * length, *each, device=device).to(dtype).double() for each in heads]
    upstream = torch.randn(len(places), 4, sizes[1], device=device).to(dtype) * is_read

    def by_formula(q, k, v, mask):
        return ((q @ k.mT * sizes[0] ** -0.5).masked_fill(~mask, -1e4).softmax(-1) * mask) @ v

    def dense(q, k, v):
        q, k, v = (x.unflatten(0, (rows, length)).transpose(1, 2) for x in (q, k, v))
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        attention = by_formula if q.dtype == torch.float64 else scaled_dot_product_attention
        # cuDNN gives no zeros for a query that sees no key.
        with sdpa_kernel(NOT_CUDNN):
            return attention(q, k, v, visible).transpose(1, 2).flatten(0, 1)[places]

    def ours(*operands):
        shape = layout.rows, layout.length
        q, k, v = (x[places].unflatten(0, shape).transpose(1, 2) for x in operands)
        return Sequences(layout, window).attention(q, k, v, 0.0, None).flatten(0, 1)

    def results(function, dtype):
        operands = [x.to(dtype).requires_grad_() for x in exact]
        output = function(*operands) * is_read
        return output, *torch.autograd.grad(output, operands, upstream.to(dtype))

    all_results = results(ours, dtype), results(dense, dtype), results(dense, torch.float64)
    for actual, torchs, expected in zip(*all_results, strict=True):
        assert error(actual, expected) < 2 * error(torchs, expected) + 1e-6 < 0.1


@pytest.mark.parametrize("kind", ["whole", "packed", *PADDINGS])
@pytest.mark.parametrize("window", [None, 2, 37])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_attention_against_float64(kind, window, dtype, device):
    _check_kernel(kind, window, dtype, device)


@pytest.mark.parametrize("sizes", [(12, 12), (192, 128), (16, 32), (256, 256), (512, 512)], ids=str)
def test_head_sizes(sizes, cuda):
    _check_kernel("left", 37, torch.float16, cuda, sizes)


def test_the_dense_form_of_a_row_without_padding():
    layout, places, visible = _case("holes", "cpu")
    kept = places[places >= 0]
    expected = torch.block_diag(*visible.triu(-8))[kept][:, kept]
    actual = Sequences(layout, 9).dense_mask(torch.device("cpu"))[0, 0]
    assert torch.equal(actual[places >= 0][:, places >= 0], expected)


def _cu_seq_lens(positions):
    starts = np.flatnonzero(positions.cpu().numpy() == 0).tolist()
    # TRL appends empty sequences.
    bounds = torch.tensor([*starts, *[positions.numel()] * 3], dtype=torch.int32)
    bounds, longest = bounds.to(positions.device), int(positions.max()) + 1
    return {f"cu_seq_lens_{x}": bounds for x in "qk"} | {f"max_length_{x}": longest for x in "qk"}


def _batches(device, length=24):
    packed = packed_batch(device, length=length)
    whole = {name: value for name, value in packed.items() if name != "position_ids"}
    return {
        "packed": packed,
        "bounded": packed | _cu_seq_lens(packed["position_ids"]),
        "whole": whole,
        "ones": whole | {"attention_mask": torch.ones_like(packed["input_ids"])},
    }


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
def test_no_dense_mask_is_built(family, device):
    plain, patched = pair(family, device)
    assert work_of(plain, packed_batch(device)).has_dense_mask(2, 24)
    for inputs in _batches(device).values():
        assert_same_step(patched, plain, inputs)
        assert not work_of(patched, inputs).has_dense_mask(2, 24)


@pytest.mark.parametrize("cause", ["use_cache", "attention_mask"])
def test_packing_that_transformers_ignores_gives_one_warning(cause, device):
    plain, patched = pair("gemma3_text", device)
    padded, packed = padded_batch("left", device), packed_batch(device)
    padded["position_ids"] = (padded["attention_mask"].cumsum(1) - 1).clamp(min=0)
    packed[cause] = True if cause == "use_cache" else torch.ones_like(packed["input_ids"])
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "position_ids restart")
        patched(**padded)
        assert not caught
        for _ in range(2):
            assert_same_step(patched, plain, packed)
    assert sum("attend to each other" in str(each.message) for each in caught) == 1


def test_cu_seq_lens_as_collators_leave_them():
    plain, patched = pair("llama")
    inputs = _batches("cpu")["bounded"]
    bounds = inputs["cu_seq_lens_q"]
    for given in (bounds[None], bounds.tolist(), bounds.numpy(), torch.tensor([[0, 5], [0, 9]])):
        assert_same_step(patched, plain, inputs | {"cu_seq_lens_q": given})


def test_cu_seq_lens_alone_keep_sequences_apart(device):
    plain, patched = pair("llama", device)
    batches = _batches(device)
    ours = step(patched, batches["bounded"] | {"position_ids": None})
    assert_agree(ours, step(plain, batches["packed"]))  # Rotary positions are relative.


@pytest.mark.parametrize("length", [4, 5])
def test_rows_within_the_window_are_one_causal_call(length, monkeypatch):
    calls = []

    def spy(*args, attn_mask, is_causal, **kwargs):
        calls.append((attn_mask, is_causal))
        return scaled_dot_product_attention(*args, is_causal=is_causal, **kwargs)

    model = patched_copy(build("mistral"))
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    for name in ("whole", "ones"):
        model(**_batches("cpu", length)[name])
    assert calls == [(None, True)] * 4


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_hook_can_read_and_edit_the_mask(use_cache):
    plain, patched = pair("mistral")

    def edit(layer, args, kwargs):
        assert isinstance(kwargs["attention_mask"], torch.Tensor)
        kwargs["attention_mask"][:, :, 1:, 0] = False

    for model in (plain, patched):
        model.model.layers[1].register_forward_pre_hook(edit, with_kwargs=True)
    assert_same_step(patched, plain, packed_batch(rows=1) | {"use_cache": use_cache})


def test_a_mask_function_that_other_code_has_replaced(monkeypatch):
    plain, patched = pair("mistral")
    overlay = masking_utils.sliding_window_overlay
    monkeypatch.setattr(masking_utils, "sliding_window_overlay", lambda window: overlay(2))
    for inputs in (padded_batch(), packed_batch()):
        assert_same_step(patched, plain, inputs)


def test_a_model_that_is_not_causal():
    plain, patched = pair("llama")
    for inputs in (padded_batch(), packed_batch()):
        assert_same_step(patched, plain, inputs | {"is_causal": False})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_attention_dropout(dtype, device):
    """The output is linear in the values, so their gradient shows the forward pass's mask."""
    layout, _, _ = _case("packed", device)
    q, k = torch.randn(2, layout.rows, 2, layout.length, 16, device=device, dtype=dtype)
    v = torch.ones_like(q, requires_grad=True)
    output = Sequences(layout, None).attention(q, k, v, 0.5, None).float()
    assert abs(output.mean() - 1) < 0.1 < output.std()
    (grad,) = torch.autograd.grad(output.square().sum(), v)
    torch.testing.assert_close(grad.float().sum(), 2 * output.square().sum(), rtol=0.01, atol=0)


def _flat(results):
    return torch.cat([each.flatten().float() for each in results.values()])


def _assert_as_accurate(run, plain, inputs):
    exact = _flat(step(copy.deepcopy(plain).float(), inputs))
    assert error(_flat(run()), exact) < 2 * error(_flat(step(plain, inputs, True)), exact) < 0.5


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
def test_autocast(weights, device):
    plain = build("gemma3_text", device).to(weights)
    patched = patched_copy(plain)
    for inputs in (padded_batch("right", device), *_batches(device).values()):
        _assert_as_accurate(lambda inputs=inputs: step(patched, inputs, True), plain, inputs)


@pytest.mark.parametrize("kind", ["whole", "bounded"])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_compiles_whole(kind, checkpoints, cuda):
    plain = build("mistral", cuda).bfloat16()
    patched, inputs = patched_copy(plain), _batches(cuda)[kind]
    if checkpoints:
        patched.gradient_checkpointing_enable()
    torch.compiler.reset()
    compiled = torch.compile(patched, fullgraph=True)
    _assert_as_accurate(lambda: step(compiled, inputs, True), plain, inputs)
    with torch.profiler.profile() as profile:
        step(compiled, inputs, True)
    assert "aten::_flash_attention_forward" in {event.name for event in profile.events()}


def test_a_compiled_model_reads_no_count():
    plain, patched = pair("mistral", num_hidden_layers=1)
    torch.compiler.reset()
    compiled = torch.compile(patched, backend="eager", fullgraph=True, dynamic=True)
    for inputs in (padded_batch("left"), _batches("cpu")["bounded"]):
        assert_same_step(compiled, plain, inputs)


def test_compiled_layers():
    plain, patched = pair("mistral", num_hidden_layers=1)
    torch.compiler.reset()
    patched.model.layers[0].compile(backend="eager", fullgraph=True)
    for inputs in (padded_batch(rows=2), packed_batch()):
        assert_same_step(patched, plain, inputs)


@pytest.mark.parametrize("kind", ["whole", "padded"])
def test_a_cuda_graph_suits_other_batches(kind, cuda):
    plain = build("mistral", cuda).bfloat16()
    patched = patched_copy(plain)
    static, other = (
        padded_batch("right", cuda) if kind == "padded" else _batches(cuda)[kind] for _ in range(2)
    )
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(patched, static)
    with torch.cuda.graph(graph, stream=stream):
        results = step(patched, static)
    for name in static.keys() - {"use_cache"}:
        static[name].copy_(other[name])
    graph.replay()
    _assert_as_accurate(lambda: results, plain, other)


@pytest.mark.parametrize("kind", ["whole", "packed", "left"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_backward_pass_repeats_in_deterministic_mode(kind, dtype, cuda):
    layout, _, _ = _case(kind, cuda)
    shape = layout.rows, layout.length, 4, 64
    operands = [torch.randn(shape, device=cuda, dtype=dtype, requires_grad=True) for _ in range(3)]
    sequences = Sequences(layout, 600 if kind == "whole" else None)

    def gradients():
        output = sequences.attention(*(x.transpose(1, 2) for x in operands), 0.0, None)
        return torch.stack(torch.autograd.grad(output.square().sum(), operands))

    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (gradients() for _ in range(8))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(first, each) for each in others)
