import json
import os
import pickle
import random
import resource
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from shard_samples import as_lists, expected_runs, numbered_runs, tokenizer_json, write_shards
from torch.utils.data import DataLoader

from hotops.data import TokenDataset, TokenLoader

STORED = Path(__file__).parents[1] / "stored"
SHARDS = [[[1, 2, 3], [4, 5], [6, 7, 8, 9]], [[10, 11, 12], [13, 14, 15, 16]]]


def first_ids(dataset):
    return [item["input_ids"][0].item() for item in dataset]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32"])
def test_runs_cross_shards_and_restart_at_documents(tmp_path, dtype):
    rng, size = random.Random(0), np.iinfo(dtype).max + 1
    lengths = [0, 0, 1, 2, 3, 7, 8, 40]
    shards = [
        [[rng.randrange(size) for _ in range(rng.choice(lengths))] for _ in range(rng.randrange(6))]
        for _ in range(25)
    ]
    folder = write_shards(tmp_path / "shards", shards, size, dtype)
    for length in (1, 2, 7, 8, 101):
        dataset = TokenDataset(folder, length)
        assert list(map(as_lists, dataset)) == list(expected_runs(shards, length))
    assert {value.dtype for value in dataset[0].values()} == {torch.int64}
    assert dataset.vocab_size == size


def test_indices_work_as_in_a_list(tmp_path):
    dataset = TokenDataset(str(numbered_runs(tmp_path / "shards", 5)), 4)
    assert first_ids(dataset[i] for i in (-1, np.int32(2), torch.tensor(3))) == [4, 2, 3]
    for index in (5, -6):
        with pytest.raises(IndexError, match="out of range for a dataset of 5"):
            dataset[index]
    with pytest.raises(TypeError, match="the index to be an integer"):
        dataset[1:3]


def test_shards_of_the_first_release_open():
    folder = STORED / "v1" / "shards"
    dataset = TokenDataset(folder, 5)
    lines = (STORED / "v1" / "documents.jsonl").read_text().splitlines()
    documents = dataset.tokenizer().encode_batch(json.loads(line)["text"] for line in lines)
    expected = expected_runs([[[*ids, 0] for ids in documents]], 5)
    assert list(map(as_lists, dataset)) == list(expected)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_dataloader_gives_each_run_once(tmp_path, monkeypatch, start):
    numbered_runs(tmp_path / "shards", 23)
    monkeypatch.chdir(tmp_path)
    dataset = TokenDataset("shards", 4)
    monkeypatch.chdir("/")
    next(iter(TokenLoader(dataset, 1)))  # Maps the shards, and leaves a thread reading ahead.
    workers = 2 if start == "fork" else 1
    loader = DataLoader(dataset, 5, True, num_workers=workers, multiprocessing_context=start)
    assert sorted(torch.cat([batch["input_ids"][:, 0] for batch in loader])) == list(range(23))
    assert len(pickle.dumps(dataset)) < 2000


def test_there_may_be_more_shards_than_open_files_or_kept_maps(tmp_path):
    folder = write_shards(tmp_path / "shards", [[[1, 2], [3]]])
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest |= {"shards": manifest["shards"] * 1000, "tokens": 3000}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 50, limits[1]))
    try:
        stored = pickle.dumps(TokenDataset(folder, 3000))
        datasets = [pickle.loads(stored) for _ in range(10)]
        for dataset in datasets:
            assert dataset[0]["position_ids"].tolist() == [0, 1, 0] * 1000
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert Path("/proc/self/maps").read_text().count(str(folder)) <= 2 * 8192


def test_a_list_of_folders_gives_each_run_once(tmp_path):
    folders = [numbered_runs(tmp_path / f"{n}", n, first=100 * n) for n in (7, 2, 30)]
    expected = [*range(200, 202), *range(700, 707), *range(3000, 3030)]
    assert sorted(first_ids(TokenDataset(folders, 4))) == expected


def test_weights_hold_in_every_stretch_and_no_run_is_left_out(tmp_path):
    folders = [numbered_runs(tmp_path / f"{i}", n, first=100 * i) for i, n in enumerate((7, 30, 4))]
    weights = dict(zip(folders, (0.5, 0.3, 0.2), strict=True)) | {tmp_path / "unused": 0}
    ids = first_ids(TokenDataset(weights, 4))
    assert len(ids) == 100
    assert set(ids) == {*range(7), *range(100, 130), *range(200, 204)}
    for start in range(80):
        counts = Counter(id // 100 for id in ids[start : start + 20])
        assert [counts[i] for i in range(3)] == pytest.approx([10, 6, 4], abs=1)


def test_a_split_holds_out_the_end_of_each_folder(tmp_path):
    first, second = numbered_runs(tmp_path / "a", 10), numbered_runs(tmp_path / "b", 20, first=100)
    dataset = TokenDataset({first: 1, second: 1}, 4)
    training, held_out = pickle.loads(pickle.dumps(dataset.split(0.2)))
    (shuffled,) = TokenLoader(training, 32)
    assert sorted(shuffled["input_ids"][:, 0]) == sorted([*range(8), *range(8), *range(100, 116)])
    assert first_ids(held_out) == [8, 116, 9, 117, 8, 118, 9, 119]
    assert first_ids(held_out.split(0.01)[1]) == [9, 119]
    assert len(dataset) == 40
    for share, message in [(0, "above 0 and below 1"), (0.99, "leaves nothing to train on")]:
        with pytest.raises(ValueError, match=message):
            dataset.split(share)


def test_mixed_folders_need_one_vocabulary(tmp_path):
    first = write_shards(tmp_path / "first", SHARDS)
    indented = json.dumps(json.loads(tokenizer_json()), indent=1)
    same = write_shards(tmp_path / "same", SHARDS, dtype="uint32", tokenizer=indented)
    other = write_shards(tmp_path / "other", SHARDS, tokenizer=tokenizer_json("xyz xyz"))
    assert first_ids(TokenDataset([first, same], 8)) == [1, 1, 9, 9]
    with pytest.raises(ValueError, match=r"cannot mix .*first and .*other"):
        TokenDataset([first, other], 8)


def test_bad_arguments_are_named(tmp_path):
    folder = write_shards(tmp_path / "shards", SHARDS)
    for arguments, error, message in [
        ((folder, 0), ValueError, "sequence_length"),
        ((folder, 17), ValueError, "16 tokens, too few for one sequence of 17"),
        (([], 4), ValueError, "at least one folder"),
        (({folder}, 4), TypeError, "a list of them or a dict"),
        (([(folder, 0.5)], 4), TypeError, "a list of them or a dict"),
        (({folder: -1}, 4), ValueError, "weight of .*shards"),
        (({folder: float("nan")}, 4), ValueError, "weight of .*shards"),
        (({folder: "1"}, 4), TypeError, "weight of .*shards"),
        (({folder: 0}, 4), ValueError, "a weight above 0"),
        (({folder: 1, str(folder): 1e-30}, 4), ValueError, "too far apart"),
        ((tmp_path / "none", 4), FileNotFoundError, "no such folder"),
        ((tmp_path, 4), FileNotFoundError, "has no manifest.json"),
        ((folder / "manifest.json", 4), NotADirectoryError, "this is a file"),
        ((STORED / "v1_unfinished", 4), ValueError, "unfinished.*--resume"),
    ]:
        with pytest.raises(error, match=message):
            TokenDataset(*arguments)


def edited(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def saved(values, dtype):
    return lambda path: np.save(path, np.array(values, dtype))


DAMAGE = [
    ("manifest.json", lambda path: os.truncate(path, 50), "is damaged"),
    ("manifest.json", lambda path: path.write_text("[]"), "expected the format"),
    ("manifest.json", edited(format="megatron"), "but got 'megatron'"),
    ("manifest.json", edited(version=2), "Upgrade hotops"),
    ("manifest.json", edited(tokens=15), "counts 15 tokens"),
    ("manifest.json", edited(dtype="float32"), "expected dtype"),
    ("manifest.json", edited(shards=[{}]), "lacks 'tokens_file'"),
    ("tokens-000001.npy", Path.unlink, "it is gone"),
    ("tokens-000001.npy", lambda path: os.truncate(path, 130), "cut short"),
    ("tokens-000001.npy", lambda path: os.truncate(path, 0), "cut short"),
    ("tokens-000001.npy", lambda path: os.truncate(path, 200), "bytes follow"),
    ("tokens-000001.npy", lambda path: path.write_bytes(b"\x93NUMPY\1\0\4\0{'a\n"), "damaged"),
    ("tokens-000001.npy", saved(range(6), "uint16"), "doesn't match the manifest"),
    ("tokens-000001.npy", saved(range(7), ">u2"), "doesn't match the manifest"),
    ("tokens-000001.npy", saved([60_000] * 7, "uint16"), "holds the id 60000"),
    ("offsets-000000.npy", saved([0, 3, 5, 8], "int64"), "don't run from 0"),
    ("offsets-000000.npy", saved([0, 5, 3, 9], "int64"), "rising order"),
    ("offsets-000000.npy", saved([0, -(2**63), 2**62, 9], "int64"), "rising order"),
]


@pytest.mark.parametrize(("name", "damage", "message"), DAMAGE)
def test_damage_is_named(tmp_path, name, damage, message):
    folder = write_shards(tmp_path / "shards", SHARDS)
    damage(folder / name)
    with pytest.raises((ValueError, FileNotFoundError), match=f"{name}: .*{message}"):
        list(TokenDataset(folder, 4))


def test_a_shard_that_changes_before_its_first_read_is_named(tmp_path):
    folder = write_shards(tmp_path / "shards", SHARDS)
    dataset = TokenDataset(folder, 4)
    os.truncate(folder / "tokens-000001.npy", 130)
    with pytest.raises(ValueError, match=r"tokens-000001.npy: .*size has changed"):
        dataset[3]
    shutil.rmtree(folder)
    with pytest.raises(FileNotFoundError, match=r"tokens-000000.npy"):
        dataset[0]
