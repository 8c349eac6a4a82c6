"""Averaging or casting a model's tensors keeps its hash, and never mixes two hashes."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.optim import swa_utils

from hotops.ngram import NGramEmbedding, NGramHasher

# Ids this large drift by more than 1 in a long float32 average.
VOCAB = 100_000
TOKEN_MAP = torch.arange(VOCAB) * 9 // 10
IDS = torch.arange(2 * 64).view(2, 64) * 773 % VOCAB


def make_model(device="cpu", tables=2, **options):
    options = {"token_map": TOKEN_MAP, "heads": 2, "table_size": 1009} | options
    hasher = NGramHasher(layer_ids=range(tables), **options)
    embeddings = (NGramEmbedding(hasher, 2, layer_id=i) for i in range(tables))
    return torch.nn.ModuleList(embeddings).to(device)


def assert_is_mixture(average, models, weights):
    """The hash is exactly the models', and each table is their weighted sum."""
    for buffer, original in zip(average.buffers(), make_model().buffers(), strict=True):
        assert buffer.dtype == original.dtype
        assert buffer.tolist() == original.tolist()
    ids = IDS.to(average[0].weight.device)
    for layer, embedding in enumerate(average):
        expected = sum(w * model[layer](ids) for w, model in zip(weights, models, strict=True))
        torch.testing.assert_close(embedding(ids), expected)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize(
    "options, weights",
    [
        ({}, [1 / 3] * 3),
        ({"avg_fn": swa_utils.get_swa_avg_fn()}, [1 / 3] * 3),
        ({"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()}, [1 / 3] * 3),
        ({"avg_fn": swa_utils.get_ema_avg_fn(0.9)}, [0.81, 0.09, 0.1]),
        ({"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9)}, [0.81, 0.09, 0.1]),
    ],
)
def test_averaged_model(device, use_buffers, options, weights):
    models = [make_model(device) for _ in range(3)]
    average = swa_utils.AveragedModel(models[0], use_buffers=use_buffers, **options)
    for model in models:
        average.update_parameters(model)
    assert_is_mixture(average.module, models, weights)
    if use_buffers:
        with pytest.raises(RuntimeError, match="same hash"):
            average.update_parameters(make_model(device, seed=1))


def with_operators(old, new):
    old *= 0.9
    old += 0.1 * new


IN_PLACE_UPDATES = {
    "copy": lambda old, new: old.copy_(0.9 * old + 0.1 * new),
    "cast back": lambda old, new: old.copy_((0.9 * old + 0.1 * new).to(old.dtype)),
    "data": lambda old, new: old.data.copy_(0.9 * old.data + 0.1 * new.data),
    "slice": lambda old, new: old.__setitem__(..., 0.9 * old + 0.1 * new),
    "mul add": lambda old, new: old.mul_(0.9).add_(new, alpha=0.1),
    "sub": lambda old, new: old.sub_(0.1 * (old - new)),
    "lerp": lambda old, new: old.lerp_(new, 0.1),
    "foreach": lambda old, new: torch._foreach_lerp_([old], [new], 0.1),
    "operators": with_operators,
    "flat": lambda old, new: old.view(-1).copy_(0.9 * old.view(-1) + 0.1 * new.view(-1)),
    "part": lambda old, new: old.__setitem__(slice(0, len(old)), 0.9 * old + 0.1 * new),
}


@pytest.mark.parametrize("update", IN_PLACE_UPDATES)
def test_an_ema_over_the_state_dict_in_place(device, update):
    models = [make_model(device) for _ in range(2)]
    average = copy.deepcopy(models[0])

    def step(model):
        for old, new in zip(
            average.state_dict().values(), model.state_dict().values(), strict=True
        ):
            IN_PLACE_UPDATES[update](old, new)

    step(models[1])
    assert_is_mixture(average, models, [0.9, 0.1])
    for other in ({"seed": 1}, {"token_map": TOKEN_MAP.flip(0)}, {"pad_id": 1}):
        with pytest.raises(RuntimeError, match="same hash"):
            step(make_model(device, **other))


@pytest.mark.parametrize("update", IN_PLACE_UPDATES)
@torch.no_grad()
def test_an_ema_over_the_buffers(update):
    average, model = make_model().double().float(), make_model()
    for old, new in zip(average.buffers(), model.buffers(), strict=True):
        IN_PLACE_UPDATES[update](old, new)
    assert_is_mixture(average, [average], [1])


def in_place(update):
    return lambda hasher, name, new: update(getattr(hasher, name), new)


def mean_with(hasher, name, new):
    return 0.9 * hasher.get_buffer(name) + 0.1 * new


UPDATES_BY_NAME = {
    **{name: in_place(update) for name, update in IN_PLACE_UPDATES.items()},
    "setattr": lambda h, name, new: setattr(h, name, mean_with(h, name, new)),
    "setattr cast": lambda h, name, new: setattr(h, name, mean_with(h, name, new).to(new.dtype)),
    "register": lambda h, name, new: h.register_buffer(name, mean_with(h, name, new)),
    "set data": lambda h, name, new: setattr(h.get_buffer(name), "data", mean_with(h, name, new)),
}


@pytest.mark.parametrize("update", UPDATES_BY_NAME)
def test_an_ema_that_finds_the_constants_by_name(device, update):
    average = make_model(device)

    def step(model):
        for name in dict(model[0].hasher.named_buffers()):
            UPDATES_BY_NAME[update](average[0].hasher, name, model.get_buffer(f"0.hasher.{name}"))

    step(make_model(device))
    assert_is_mixture(average, [average], [1])
    with pytest.raises(RuntimeError, match="same hash"):
        step(make_model(device, seed=1))
    assert_is_mixture(average, [average], [1])


def test_a_constant_can_be_changed_on_purpose():
    hasher, token_map = make_model()[0].hasher, TOKEN_MAP.flip(0)
    multipliers = torch.tensor(hasher.multipliers.tolist()) - 2
    hasher.token_map = token_map.clone()
    hasher.multipliers -= 2
    for ids in hasher.token_map, token_map:
        ids[773] -= 1
        ids[0] = 7
        ids[1000:2000] = torch.arange(1000)
    expected = make_model(token_map=token_map, multipliers=multipliers)[0].hasher
    assert torch.equal(hasher(IDS), expected(IDS))


def test_compiled_code_reads_a_constant_by_attribute():
    hasher = make_model()[0].hasher

    @torch.compile(fullgraph=True, backend="aot_eager")
    def hashes(ids):
        return hasher(ids) - hasher.offsets

    for _ in range(2):
        assert torch.equal(hashes(IDS), hasher(IDS) - hasher.offsets)
        hasher.offsets = hasher.offsets.flip(1)


def test_compiled_code_takes_the_constants_as_inputs():
    hasher = make_model()[0].hasher

    @torch.compile(fullgraph=True, backend="aot_eager")
    def hashes(ids, *constants):
        rows = torch.ops.hotops.ngram_hash(ids, *constants, (2, 3), VOCAB, 0)
        return rows - constants[2][:, :1] + constants[3][ids].sum()

    constants = hasher.multipliers, hasher.primes, hasher.offsets, hasher.token_map
    assert torch.equal(hashes(IDS, *constants), hasher(IDS) + TOKEN_MAP[IDS].sum())


@pytest.mark.parametrize("update", ["copy", "cast back", "mul add"])
def test_a_compiled_ema(update):
    average, model = make_model(), make_model()
    step = torch.compile(IN_PLACE_UPDATES[update], backend="aot_eager")
    step(average[0].hasher.multipliers, model[0].hasher.multipliers)
    assert_is_mixture(average, [average], [1])


@pytest.mark.parametrize("decay, steps", [(0.9, 3), (0.9999, 300)])
@pytest.mark.parametrize("cast_back", [False, True])
def test_an_ema_through_load_state_dict(decay, steps, cast_back):
    model = make_model()
    state = through_a_file(model.state_dict())
    shadow = dict(state)
    for _ in range(steps):
        for key, value in state.items():
            mean = decay * shadow[key] + (1 - decay) * value if "hasher" in key else value
            shadow[key] = mean.to(value.dtype) if cast_back else mean
    average = make_model()
    average.load_state_dict(shadow)
    assert_is_mixture(average, [model], [1])
    swapped = TOKEN_MAP.clone()
    swapped[[-20, -40]] = TOKEN_MAP[[-40, -20]]
    for other in ({"seed": 1}, {"token_map": swapped}):
        with pytest.raises(RuntimeError, match="do not match the module's"):
            make_model(**other).load_state_dict(shadow, strict=False)


SOUPS = {
    "sum": lambda values: sum(values) / len(values),
    "stack": lambda values: torch.stack([value.float() for value in values]).mean(0),
    "weighted": lambda values: sum(value / len(values) for value in values),
}


@pytest.mark.parametrize("soup", SOUPS)
@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("count", [2, 5])
def test_a_model_soup(soup, stored, count):
    def mean(models):
        states = [copy.deepcopy(model).state_dict() for model in models]
        states = through_a_file(states) if stored else states
        return {key: SOUPS[soup]([state[key] for state in states]) for key in states[0]}

    models, average = [make_model() for _ in range(count)], make_model()
    average.load_state_dict(mean(models))
    assert_is_mixture(average, models, [1 / count] * count)
    with pytest.raises(RuntimeError, match="hash"):
        average.load_state_dict(mean([*models[1:], make_model(seed=1)]))
    assert_is_mixture(average, models, [1 / count] * count)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_cast_to_floats(device, dtype, assign):
    model = make_model(device).to(dtype)
    with torch.device("meta" if assign else "cpu"):
        loaded = make_model("meta" if assign else device)
    cast = through_a_file({key: value.to(dtype) for key, value in model.state_dict().items()})
    loaded.to(dtype).load_state_dict(cast, assign=assign)
    assert_is_mixture(loaded, [model], [1])


@pytest.mark.parametrize(
    "dtype, other",
    [
        (torch.float32, {"token_map": torch.where(TOKEN_MAP == 80_000, 80_001, TOKEN_MAP)}),
        (torch.float32, {"id_bound": 90_001}),
        (torch.float32, {"pad_id": 1}),
        (torch.bfloat16, {"token_map": torch.where(TOKEN_MAP == 80_000, 80_001, TOKEN_MAP)}),
        (torch.float16, {"seed": 1}),
    ],
)
def test_a_cast_does_not_hide_another_hash(dtype, other):
    stored = through_a_file(make_model(**other).state_dict())
    model = make_model()
    before = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match="do not match the module's"):
        model.load_state_dict({key: value.to(dtype) for key, value in stored.items()}, strict=False)
    assert_is_mixture(model, [before], [1])


def test_integers_that_a_float64_average_truncated_are_refused():
    state = through_a_file(make_model().state_dict())
    state["0.hasher.token_map"][TOKEN_MAP % 7 == 6] -= 1
    with pytest.raises(RuntimeError, match="token_map"):
        make_model().load_state_dict(state)
    with pytest.raises(RuntimeError, match="rounded copy"):
        make_model().state_dict()["0.hasher.token_map"].copy_(state["0.hasher.token_map"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("tables", [1, 2])
def test_a_checkpoint_loaded_in_place_brings_its_hash(tmp_path, tables):
    saved = make_model(tables=tables, seed=1, token_map=TOKEN_MAP.flip(0))
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
    model = make_model(tables=tables)
    dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    assert torch.equal(model[-1](IDS), saved[-1](IDS))


def test_a_buffer_can_be_moved_through_its_data(device):
    """As FSDP moves a model to its device."""
    model = make_model()
    expected = model[0].hasher(IDS)
    for buffer in model.buffers():
        buffer.data = buffer.to(device, copy=True)
    for name, buffer in model[0].hasher.named_buffers():
        assert buffer.data_ptr() == model[0].hasher.get_buffer(name).data_ptr()
    assert torch.equal(model[0].hasher(IDS.to(device)).cpu(), expected)
