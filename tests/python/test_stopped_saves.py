"""Every save, stopped part of the way by a full disk or by a kill."""

import errno
import multiprocessing
import os
import resource
import runpy
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hotops import Tokenizer
from hotops._atomic import LOCK_NAME
from hotops.compat import tokenizers
from hotops.pq import PQEncoder, PQKMeans
from trainer.run_folder import RunFolder

ROWS = np.random.default_rng(0).random((300, 8), np.float32)
CPU = {"device": "cpu"}


def encoder(iterations=1, **options):
    return PQEncoder(16, 4, iterations).fit(ROWS, verbose=0, **CPU, **options)


def kmeans(iterations, **options):
    codes = encoder().transform(ROWS, verbose=0, **CPU)
    return PQKMeans(encoder(), 40, iterations, tol=0).fit(codes, **CPU, **options)


def tokenizer(version):
    return Tokenizer.train(["one two three"], 256 + version)


def cluster(version, codewords=2):
    if version == 1:
        np.save("rows.npy", ROWS)
    options = f"-k 9 --codewords {codewords} --seed {version} --device cpu --quiet"
    sys.argv = f"hotops cluster rows.npy --labels labels.npy --model model {options}".split()
    runpy.run_module("hotops", run_name="__main__")


def save_run(version):
    state = {"model": {"weight": torch.full((100_000,), version)}}
    trainer = SimpleNamespace(state_dict=lambda: state, losses=[1.0], held_out_losses={})
    RunFolder(Path()).save(trainer)


def save_compat(version):
    tokenizers.Tokenizer(tokenizer(version)).save("file")


# The file whose writing is stopped, and what saves a version of it.
SAVES = {
    "tokenizer": ("file", lambda version: tokenizer(version).save("file")),
    "compat tokenizer": ("file", save_compat),
    "encoder": ("file", lambda version: encoder(version).save("file")),
    "clustering": ("file", lambda version: kmeans(version).save("file")),
    "encoder checkpoint": ("file", lambda version: encoder(version, checkpoint="file")),
    "clustering checkpoint": ("file", lambda version: kmeans(version, checkpoint="file")),
    "command's labels": ("labels.npy", cluster),
    "command's model": ("model", lambda version: cluster(version, codewords=256)),
    "example's run": ("checkpoint.pt", save_run),
}


def save_with_room_for(size, save, at_the_limit):
    """The exit code and the error of a child whose files can't grow past `size`."""

    def child():
        torch.set_num_threads(1)
        signal.signal(signal.SIGXFSZ, at_the_limit)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        try:
            save(2)
        except (OSError, SystemExit) as error:
            errors.put(str(error))

    context = multiprocessing.get_context("fork")
    errors = context.SimpleQueue()
    process = context.Process(target=child, daemon=True)
    process.start()
    process.join(60)
    return process.exitcode, None if errors.empty() else errors.get()


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])


@pytest.mark.parametrize("kind", SAVES)
def test_a_full_disk_is_named_and_changes_nothing(kind):
    name, save = SAVES[kind]
    save(1)
    before = contents()
    code, error = save_with_room_for(len(before[name]) // 2, save, signal.SIG_IGN)
    assert code == 0 and error.endswith(f"File too large: '{name}'")
    assert contents() == before


@pytest.mark.parametrize("kind", SAVES)
def test_a_kill_leaves_the_previous_files(kind):
    name, save = SAVES[kind]
    save(1)
    before = contents()
    # Like SIGKILL, this signal runs no clean-up, and it comes in the middle of the write.
    code, _ = save_with_room_for(len(before[name]) // 2, save, signal.SIG_DFL)
    assert code == -signal.SIGXFSZ
    assert {
        key: value for key, value in contents().items() if not key.endswith((".partial", LOCK_NAME))
    } == before
    save(2)
    assert contents()[name] != before[name]


def test_room_for_the_labels_is_taken_before_the_clustering(monkeypatch):
    def no_room(descriptor, offset, size):
        assert (offset, size) == (0, len(before["labels.npy"]))
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    cluster(1)
    before = contents()
    monkeypatch.setattr(os, "posix_fallocate", no_room)
    with pytest.raises(SystemExit, match=r"No space left on device: 'labels\.npy'"):
        cluster(2)
    assert contents() == before
