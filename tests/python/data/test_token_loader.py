import copy
import gc
import itertools
import json
import multiprocessing
import os
import threading
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist
from shard_samples import as_lists, numbered_runs, write_shards

from hotops.data import TokenDataset, TokenLoader, _loader


@pytest.fixture
def dataset(tmp_path):
    return TokenDataset(numbered_runs(tmp_path / "shards", 37), 4)


def runs_of(batches):
    return [run for batch in batches for run in batch["input_ids"][:, 0].tolist()]


def on_ranks(dataset, batch_size, world_size, **options):
    return [
        TokenLoader(dataset, batch_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def global_runs(loaders, steps=None):
    together = itertools.islice(zip(*loaders, strict=True), steps)
    return runs_of(itertools.chain.from_iterable(together))


@pytest.mark.parametrize("block_tokens", [1, 50, 1 << 18])
def test_batches_hold_the_datasets_items(dataset, device, block_tokens, monkeypatch):
    monkeypatch.setattr(_loader, "_BLOCK_TOKENS", block_tokens)
    loader = TokenLoader(dataset, 5, device=device)
    batches = [*loader, *loader]
    assert [len(batch["labels"]) for batch in batches] == ([5] * 7 + [2]) * 2
    for batch in batches:
        assert all(x.device.type == device and x.is_contiguous() for x in batch.values())
        expected = torch.utils.data.default_collate([dataset[run] for run in runs_of([batch])])
        assert as_lists(batch) == as_lists(expected)


def test_each_epoch_and_seed_has_its_own_order(dataset):
    loader = TokenLoader(dataset, 4, seed=1)
    orders = [runs_of(loader), runs_of(loader), runs_of(TokenLoader(dataset, 4, seed=2))]
    assert loader.epoch == 2
    assert all(sorted(order) == list(range(37)) for order in orders)
    assert len(set(map(tuple, orders))) == 3
    in_order = TokenLoader(dataset, 4, shuffle=False)
    assert runs_of(in_order) == runs_of(in_order) == list(range(37))


def test_the_order_is_the_one_that_stored_states_expect(dataset):
    assert runs_of(TokenLoader(dataset, 37, seed=7))[:6] == [19, 18, 15, 20, 13, 2]


def test_the_shuffle_is_uniform(tmp_path):
    loader = TokenLoader(TokenDataset(numbered_runs(tmp_path / "few", 3), 4), 3)
    counts = Counter(tuple(runs_of(loader)) for _ in range(600))
    assert len(counts) == 6
    assert all(65 < count < 135 for count in counts.values())
    many = TokenDataset(numbered_runs(tmp_path / "many", 5000, 1), 1)
    order = np.array(runs_of(TokenLoader(many, 5000)))
    assert np.array_equal(np.sort(order), np.arange(5000))
    for other in (np.arange(5000), np.roll(order, 1), np.roll(order, 64)):
        assert abs(np.corrcoef(order, other)[0, 1]) < 0.05


@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_share_one_order_and_take_equally_many_batches(dataset, drop_last):
    order = runs_of(TokenLoader(dataset, 1))
    for batch_size, world_size in itertools.product((1, 2, 3, 4), (1, 2, 3, 5, 9)):
        loaders = on_ranks(dataset, batch_size, world_size, drop_last=drop_last)
        batches = list(map(list, loaders))
        assert {len(own) for own in batches} == {len(loaders[0])}
        sizes = {len(batch["labels"]) for own in batches for batch in own}
        assert sizes <= ({batch_size} if drop_last else set(range(1, batch_size + 1)))
        skipped = 37 % (batch_size * world_size) if drop_last or batch_size == 1 else 0
        assert global_runs(batches) == order[: 37 - skipped]


@pytest.mark.parametrize("steps", [0, 1, 4, 6, 7])
def test_a_state_resumes_the_order_on_other_ranks(dataset, device, steps):
    unbroken = TokenLoader(dataset, 1, seed=3)
    order = runs_of(unbroken) + runs_of(unbroken)
    before = on_ranks(dataset, 3, 2, seed=3, device=device)
    seen = global_runs(before, steps)
    assert before[0].state_dict() == before[1].state_dict()
    after = on_ranks(dataset, 2, 4, device=device)
    for loader in after:
        next(iter(loader))
        loader.load_state_dict(json.loads(json.dumps(before[0].state_dict())))
    while after[0].epoch < 2:
        seen += global_runs(after)
    # One run is left after 6 steps of 6, so that step had to leave two.
    assert seen == (order if steps != 6 else order[:35] + order[37:])


def test_a_folder_of_a_mixture_repeats_only_when_it_is_used_up(tmp_path):
    small, large = numbered_runs(tmp_path / "a", 7), numbered_runs(tmp_path / "b", 30, first=100)
    loader = TokenLoader(TokenDataset({small: 1, large: 1}, 4), 2)
    runs = runs_of(loader) + runs_of(loader)
    assert [run < 100 for run in runs] == [True, False] * 60
    passes = [tuple(runs[::2][start : start + 7]) for start in range(0, 56, 7)]
    assert all(sorted(each) == list(range(7)) for each in passes)
    assert len(set(passes)) == 8
    assert sorted(runs[1:60:2]) == sorted(runs[61::2]) == list(range(100, 130))


def test_a_state_follows_the_tokens_not_the_folder(tmp_path):
    documents = [[i, i, i] for i in range(8)]
    first = write_shards(tmp_path / "first", [documents])
    state = TokenLoader(TokenDataset(first, 3), 2).state_dict()
    resharded = write_shards(tmp_path / "resharded", [documents[:3], documents[3:]])
    TokenLoader(TokenDataset(resharded, 3), 2).load_state_dict(state)
    for folder, length, name in [
        (first, 4, "sequence_length"),
        (write_shards(tmp_path / "shorter", [documents[1:]]), 3, "tokens"),
        (write_shards(tmp_path / "reversed", [documents[::-1]]), 3, "fingerprint"),
    ]:
        with pytest.raises(ValueError, match=f"another dataset: its {name} was"):
            TokenLoader(TokenDataset(folder, length), 2).load_state_dict(state)
    with pytest.raises(ValueError, match="state of a TokenLoader"):
        TokenLoader(TokenDataset(first, 3), 2).load_state_dict({})


def test_the_ranks_come_from_the_job(dataset, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert runs_of(TokenLoader(dataset, 1, shuffle=False))[:2] == [1, 3]
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert len(TokenLoader(dataset, 1)) == 37
    finally:
        dist.destroy_process_group()


def test_a_loader_from_before_the_job_began_is_refused(dataset, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    early, whole = TokenLoader(dataset, 1), TokenLoader(dataset, 1, rank=0, world_size=1)
    monkeypatch.setattr(_loader, "_joined_ranks", lambda: (1, 2))
    with pytest.raises(RuntimeError, match="made for rank 0 of 1, but this is rank 1 of 2"):
        next(iter(early))
    assert len(runs_of(whole)) == 37
    assert len(runs_of(TokenLoader(dataset, 1))) == 18


def test_a_copy_and_a_forked_process_continue_the_order(dataset, monkeypatch):
    monkeypatch.setattr(_loader, "_BLOCK_TOKENS", 1)
    loader = TokenLoader(dataset, 2)
    next(iter(loader))
    results = multiprocessing.SimpleQueue()
    child = multiprocessing.get_context("fork").Process(target=lambda: results.put(runs_of(loader)))
    child.start()
    child.join(30)
    assert child.exitcode == 0
    assert results.get() == runs_of(copy.deepcopy(loader)) == runs_of(loader)


def test_a_dropped_loader_ends_its_thread(dataset):
    others = set(threading.enumerate())
    loader = TokenLoader(dataset, 2)
    next(iter(loader))
    (thread,) = set(threading.enumerate()) - others
    gc.disable()
    try:
        del loader
        thread.join(10)
    finally:
        gc.enable()
    assert not thread.is_alive()


def test_a_failed_read_loses_no_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(_loader, "_BLOCK_TOKENS", 1)
    folder = write_shards(tmp_path / "shards", [[[i]] for i in range(64)])
    loader = TokenLoader(TokenDataset(folder, 1), 1, shuffle=False)
    os.rename(folder / "tokens-000005.npy", folder / "aside")
    batches = []
    with pytest.raises(FileNotFoundError, match="tokens-000005"):
        batches.extend(loader)
    assert runs_of(batches) == list(range(5))
    os.rename(folder / "aside", folder / "tokens-000005.npy")
    assert runs_of(loader) == list(range(5, 64))


def test_batches_are_independent_for_autograd(dataset, device):
    batches = iter(TokenLoader(dataset, 2, device=device))
    with torch.inference_mode():
        next(batches)
    embedding = torch.nn.Embedding(37, 1, device=device)
    batch = next(batches)
    loss = embedding(batch["input_ids"]).sum()
    batch["labels"].fill_(0)
    next(batches)["input_ids"].fill_(0)
    loss.backward()
    assert embedding.weight.grad.nonzero()[:, 0].tolist() == sorted(runs_of([batch]))


def test_a_busy_gpu_sees_every_batch_and_the_host_never_waits(tmp_path, cuda, monkeypatch):
    monkeypatch.setattr(_loader, "_BLOCK_TOKENS", 64)
    dataset = TokenDataset(numbered_runs(tmp_path / "shards", 400, 16), 16)
    loader, seen = TokenLoader(dataset, 2, device=cuda), []
    work = torch.zeros(2048, 2048, device=cuda)
    streams = [torch.cuda.current_stream(), torch.cuda.Stream()]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in range(len(loader)):
            with torch.cuda.stream(streams[step % 3 == 0]):
                batch = next(iter(loader))
                work @ work
                seen.append({"input_ids": batch["input_ids"].clone()})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert runs_of(seen) == runs_of(TokenLoader(dataset, 2))


def test_bad_arguments_are_named(dataset, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for options, error, message in [
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"batch_size": 1, "device": "cuda"}, ValueError, "finds no GPU"),
        ({"batch_size": 1, "seed": -1}, ValueError, "seed"),
        ({"batch_size": 1, "rank": 0}, ValueError, "both rank and world_size"),
        ({"batch_size": 1, "rank": 2, "world_size": 2}, ValueError, "rank to be from 0 to 1"),
        ({"batch_size": 38, "drop_last": True}, ValueError, "37 runs, .* at least 38"),
        ({"batch_size": 1, "rank": 0, "world_size": 40}, ValueError, "at least 40"),
    ]:
        with pytest.raises(error, match=message):
            TokenLoader(dataset, **options)
    with pytest.raises(TypeError, match="a TokenDataset"):
        TokenLoader("shards", 1)
    with pytest.raises(TypeError, match="the state of a TokenLoader"):
        TokenLoader(dataset, 1).load_state_dict(None)
