"""An FP8 weight is quantised once for each change, is never stale, and is not kept alive."""

import copy
import io

import pytest
import torch
from nn_oracle import DTYPES, assert_same_bits
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import fp8_reference as reference
import hotops
from hotops._C import fp8
from hotops.nn._fp8 import fp8_linear
from hotops.nn._sublayer import sublayer


def fused(layer, x):
    return sublayer(x, [(layer.weight, None, None, True)])[0]


CALLS = {
    "module": lambda layer, x: layer(x),
    "fused": fused,
    "checkpointed": lambda layer, x: checkpoint(fused, layer, x, use_reentrant=False),
    "compiled": lambda layer, x: torch.compile(layer, backend="aot_eager")(x),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def new_layer(device, dtype=torch.bfloat16, widths=(64, 48)):
    layer = hotops.nn.Linear(*widths, False, device, dtype, fp8=True)
    return layer, torch.randn(19, widths[0], device=device, dtype=dtype, requires_grad=True)


def both_passes(call, layer, x):
    y = call(layer, x)
    return [y, *torch.autograd.grad(y, x, y.detach().sign())]


def assert_current(weight):
    reference.assert_same_bytes(fp8.weight(weight), reference.quantize(weight.detach()))


def watch_copy(weight):
    return StorageWeakRef(fp8.weight(weight).values.untyped_storage())


@pytest.fixture
def cache_restored():
    yield
    hotops.nn.set_fp8_weight_cache(True)


@each_call
@pytest.mark.parametrize("frozen", [False, True])
def test_only_a_change_quantises_a_row_again(device, call, frozen):
    """Zeros written into the copy stay there until that happens."""
    layer, x = new_layer(device)
    layer.requires_grad_(not frozen)
    before = call(layer, x)
    fp8.weight(layer.weight).values[3] = 0
    for _ in range(2):
        y = call(layer, x)
        (dx,) = torch.autograd.grad(y[:, 3].sum(), x)
        assert not y[:, 3].any() and not dx.any()
    layer.weight.data[5] *= 2
    y = call(layer, x)
    assert not y[:, 3].any() and torch.equal(y[:, 5], 2 * before[:, 5])
    layer.weight.data[3] *= 2
    assert torch.equal(call(layer, x)[:, 3], 2 * before[:, 3])


def step_of(optimizer, **options):
    def step(layer):
        layer.weight.grad = torch.randn_like(layer.weight)
        optimizer(layer.parameters(), lr=0.1, **options).step()

    return step


def replace_data(layer):
    layer.weight.data = layer.weight.data.flip(0)


WRITES = {
    "in_place": lambda layer: layer.weight.detach().neg_(),
    "through_data": lambda layer: layer.weight.data.neg_(),
    "from_outside_torch": lambda layer: torch.from_dlpack(
        layer.weight.detach().__dlpack__()
    ).neg_(),
    "new_data": replace_data,
    "state_dict": lambda layer: layer.load_state_dict({"weight": layer.weight.flip(1)}),
    "torchs_adamw": step_of(torch.optim.AdamW, fused=True),
    "our_adamw": step_of(hotops.optim.AdamW),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("call", ["module", "fused"])
def test_every_kind_of_write_is_seen(device, call, write):
    layer, x = new_layer(device)
    before = both_passes(CALLS[call], layer, x)
    write(layer)
    after = both_passes(CALLS[call], layer, x)
    assert not torch.equal(after[0], before[0])
    assert_same_bits(after, both_passes(CALLS[call], copy.deepcopy(layer), x))


def test_a_write_by_a_graphs_replay_is_seen(cuda):
    layer, x = new_layer(cuda)
    before, graph = layer(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), torch.no_grad():
        layer.weight.mul_(2)
        replayed = layer(x)
    for factor in 2, 4:
        graph.replay()
        assert torch.equal(layer(x), factor * before) and torch.equal(replayed, factor * before)
        hotops.unpatch(layer)  # The graph must not depend on the copy that this frees.


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [16, 1040, 70_000])
def test_changes_that_a_plain_checksum_would_miss(device, dtype, width):
    layer, x = new_layer(device, dtype, (width, 16))
    layer(x)
    weight = layer.weight.data
    weight[0, -1] *= -1
    weight[1, [0, 8]] *= -1
    weight[2, [3, 7]] *= -1
    weight[3] = weight[3].roll(1)
    weight[4] = weight[4].roll(4)
    weight[5] = weight[5].roll(8)
    weight[[6, 7]] = weight[[7, 6]]
    weight[8], weight[9, 5] = 0, torch.nan
    assert_current(weight)
    weight[9, 5] = 1
    assert_current(weight)


@each_call
def test_other_values_between_a_forward_pass_and_its_backward_pass(device, call):
    """As when a reference model's weights are swapped in for a moment."""
    layer, x = new_layer(device)
    expected = both_passes(call, layer, x)
    y = call(layer, x)
    layer.weight.data.neg_()
    assert torch.equal(call(layer, x), -y)
    layer.weight.data.neg_()
    assert torch.equal(torch.autograd.grad(y, x, y.detach().sign())[0], expected[1])


def test_a_fused_backward_pass_uses_the_copy_of_its_forward_pass(device):
    layer, x = new_layer(device)
    expected = both_passes(fused, layer, x)
    y = fused(layer, x)
    layer.weight.data.neg_()
    assert torch.equal(torch.autograd.grad(y, x, y.detach().sign())[0], expected[1])
    assert torch.equal(fused(layer, x), -y)


@pytest.mark.parametrize("call", ["module", "fused"])
def test_a_change_in_place_before_the_backward_pass_is_an_error_as_in_torch(device, call):
    layer, x = new_layer(device)
    y = CALLS[call](layer, x)
    layer.weight.detach().neg_()
    with pytest.raises(RuntimeError, match="modified"):
        y.sum().backward()


def test_saved_tensors_may_come_back_on_another_device(cuda):
    layer, x = new_layer(cuda)
    expected = both_passes(fused, layer, x)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.cpu, torch.Tensor.cuda):
        assert_same_bits(both_passes(fused, layer, x), expected)


def test_a_transposed_weight_keeps_its_copy_under_inductor(device):
    layer, x = new_layer(device, widths=(48, 48))
    compiled = torch.compile(lambda x: fp8_linear(x, layer.weight, None, transposed=True))
    found = both_passes(lambda _, x: compiled(x), layer, x)
    assert not watch_copy(layer.weight.t()).expired()
    assert_same_bits(
        found, both_passes(lambda _, x: fp8_linear(x, layer.weight.t(), None), layer, x)
    )


def test_a_copy_is_freed_after_resharding(device):
    """FSDP resizes the weight's storage to nothing."""
    (first, x), (second, _), (third, _) = (new_layer(device) for _ in range(3))
    for layer in third, second, first:
        layer(x)
    watched = [watch_copy(each.weight) for each in (first, second)]
    for layer in first, second:
        layer.weight.untyped_storage().resize_(0)
    third(x)
    assert all(each.expired() for each in watched)


def test_weights_that_share_a_storage_or_have_odd_widths(device):
    flat = torch.randn(2, 32, 32, device=device)
    for weight in flat[0], flat[1], flat[1].t(), flat[0, :19, :21]:
        x = torch.randn(5, weight.shape[1], device=device)
        for _ in range(2):
            pair = [torch.ops.hotops._fp8_linear(x, w, None) for w in (weight, weight.clone())]
            assert torch.equal(*pair)
            assert fp8.weight(weight).values.data_ptr() == fp8.weight(weight).values.data_ptr()
            flat.data.mul_(3)


def test_a_copy_made_in_inference_mode_serves_training(device):
    layer, x = new_layer(device)
    with torch.inference_mode():
        before = layer(x)
    layer.weight.data.mul_(2)
    assert torch.equal(layer(x), 2 * before)


@pytest.mark.parametrize(
    "release",
    [
        list.clear,
        lambda layers: layers[0].float(),
        lambda layers: hotops.patch(layers[0]),
        lambda layers: hotops.unpatch(layers[0]),
        lambda layers: hotops.nn.set_fp8_weight_cache(False),
    ],
    ids=["deleted", "converted", "patched", "unpatched", "turned_off"],
)
@pytest.mark.parametrize("call", ["module", "fused"])
def test_the_copy_is_freed(device, cache_restored, call, release):
    *layers, x = new_layer(device)
    both_passes(CALLS[call], layers[0], x)
    watched = watch_copy(layers[0].weight)
    assert not watched.expired()
    release(layers)
    assert watched.expired()


@each_call
def test_without_the_cache_the_bits_are_the_same(device, cache_restored, call):
    layer, x = new_layer(device)
    expected = both_passes(call, layer, x)
    hotops.nn.set_fp8_weight_cache(False)
    assert_same_bits(both_passes(call, layer, x), expected)
    assert watch_copy(layer.weight).expired()


def test_the_copy_is_not_saved(device):
    def saved_size():
        torch.save(layer, file := io.BytesIO())
        return file.tell()

    layer, x = new_layer(device)
    before = saved_size()
    layer(x)
    assert saved_size() == before


def test_the_compilers_cuda_graphs(cuda):
    layer, x = new_layer(cuda)
    compiled = torch.compile(layer, backend="cudagraphs")
    for _ in range(4):
        layer.weight.data.neg_()
        layer.zero_grad()
        torch.compiler.cudagraph_mark_step_begin()
        found = [each.detach().clone() for each in both_passes(lambda _, x: compiled(x), layer, x)]
        assert_same_bits(found, both_passes(fused, layer, x))
