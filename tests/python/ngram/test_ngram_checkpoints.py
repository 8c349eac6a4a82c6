"""Saving and loading hashers and tables, with torch, safetensors and transformers."""

import copy
import itertools

import pytest
import torch
from hash_oracle import VOCAB, random_ids

from hotops.ngram import NGramEmbedding, NGramHasher


def make_tables(head_dim=4, layers=(1, 5), **options):
    hasher = NGramHasher(
        **{"token_map": range(VOCAB), "heads": 2, "table_size": 101, "layer_ids": (1, 5)} | options
    )
    return torch.nn.ModuleList(NGramEmbedding(hasher, head_dim, layer_id=i) for i in layers)


def assert_same_state(module, state):
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)


def test_the_first_releases_state_dict_loads(device):
    settings = (
        b'{"scheme": "deepseek", "vocab_size": 4, "has_token_map": true, "orders": [2, 3], '
        b'"heads": 1, "layer_ids": [0], "pad_id": 0}'
    )
    released = {
        "token_map": torch.tensor([0, 2, 4, 9]),
        "multipliers": torch.tensor([[3, 5, 7]]),
        "primes": torch.tensor([[11, 13]]),
        "offsets": torch.tensor([[0, 11]]),
        "_settings_json": torch.tensor(list(settings), dtype=torch.uint8),
    }
    hasher = NGramHasher(token_map=range(4), heads=1).to(device)
    hasher.load_state_dict(released)
    # 9 * 3 ^ 4 * 5 = 15, and 15 ^ 2 * 7 = 1.
    assert hasher(torch.tensor([[1, 2, 3]], device=device))[0, -1].tolist() == [[4, 12]]
    assert_same_state(hasher.cpu(), released)


def test_a_shared_hasher_saves_with_safetensors(device, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    saved = make_tables(seed=1, token_map=torch.randperm(VOCAB)).to(device)
    safetensors.save_file(saved.state_dict(), tmp_path / "tables.safetensors")
    tables, ids = make_tables().to(device), random_ids(2, 19, device=device)
    tables.load_state_dict(safetensors.load_file(tmp_path / "tables.safetensors"))
    assert tables[0].hasher is tables[1].hasher
    for table, original in zip(tables, saved, strict=True):
        assert torch.equal(table(ids), original(ids))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"table_size": 211}, "need a table of .* rows in the checkpoint.*table_size"),
        ({"table_size": 19}, "need a table of"),
        ({"primes": [[101, 103, 107, 109], [5, 7, 11, 13]]}, "need a table of 36 rows"),
        ({"pad_id": 1}, "pad_id is 1 in the checkpoint"),
        ({"head_dim": 5}, "head_dim is 4"),
    ],
    ids=str,
)
@pytest.mark.parametrize("assign", [False, True])
def test_a_checkpoint_that_does_not_fit_changes_nothing(change, message, assign):
    tables = make_tables()
    before = copy.deepcopy(tables.state_dict())
    with pytest.raises(RuntimeError, match=message):
        tables.load_state_dict(make_tables(seed=1, **change).state_dict(), False, assign)
    assert_same_state(tables, before)


def test_a_hasher_refuses_primes_that_its_tables_do_not_fit():
    hasher = make_tables()[0].hasher
    before = copy.deepcopy(hasher.state_dict())
    with pytest.raises(RuntimeError, match="need a table of"):
        hasher.load_state_dict(make_tables(table_size=19)[0].hasher.state_dict())
    assert_same_state(hasher, before)


def test_a_table_is_sized_for_the_primes_that_were_loaded():
    hasher = NGramHasher(VOCAB, heads=1)
    hasher.load_state_dict(NGramHasher(VOCAB, heads=1, table_size=10).state_dict())
    assert NGramEmbedding(hasher, 4).weight.shape == (11 + 13, 4)


def test_tables_start_on_the_meta_device(device):
    with torch.device("meta"):
        tables = make_tables()
    assert tables[1](random_ids(2, 19, device="meta")).shape == (2, 19, 16)
    tables.to_empty(device=device)
    saved, ids = make_tables().to(device), random_ids(2, 19, device=device)
    assert torch.equal(tables[1].hasher(ids), saved[1].hasher(ids))
    tables.load_state_dict(saved.state_dict())
    assert torch.equal(tables[1](ids), saved[1](ids))


@pytest.fixture(scope="module")
def model_class():
    transformers = pytest.importorskip("transformers")

    class Config(transformers.PretrainedConfig):
        model_type = "ngram_tables"

    class Model(transformers.PreTrainedModel):
        config_class = Config

        def __init__(self, config=None, **options):
            super().__init__(config or Config())
            self.head = torch.nn.Linear(2, 2)
            self.tables = make_tables(**options)
            self.post_init()

    return Model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_survives_from_pretrained(model_class, tmp_path, dtype):
    saved = model_class(seed=1, token_map=torch.randperm(VOCAB))
    saved.save_pretrained(tmp_path)
    model = model_class.from_pretrained(tmp_path, dtype=dtype)
    assert_same_state(model, saved.to(dtype).state_dict())


@pytest.mark.parametrize("layers", [(), (1,)])
def test_from_pretrained_initializes_what_the_checkpoint_lacks(
    model_class, tmp_path, monkeypatch, layers
):
    model_class(layers=layers, seed=1).save_pretrained(tmp_path)
    # Two pieces of uninitialized memory can be as alike as a constant and its rounded copy.
    junk = itertools.count(2**40)
    monkeypatch.setattr(
        torch, "empty_like", lambda x, **options: torch.ones_like(x, **options) * next(junk)
    )
    added = model_class.from_pretrained(tmp_path, seed=2).tables[1]
    assert_same_state(added.hasher, make_tables(seed=1 if layers else 2)[0].hasher.state_dict())
    assert 0.9 < added.weight.std() < 1.1


@pytest.mark.parametrize(
    "change, message",
    [
        ({"pad_id": 1}, "pad_id is 0 in the checkpoint"),
        ({"pad_id": 100}, "other settings"),
        ({"table_size": 211}, "need a table of"),
    ],
    ids=str,
)
def test_from_pretrained_names_a_difference(model_class, tmp_path, change, message):
    model_class().save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match=message):
        model_class.from_pretrained(tmp_path, ignore_mismatched_sizes=True, **change)
