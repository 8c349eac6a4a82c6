"""python -m hotops tokenize --resume, after a stop at any point."""

import errno
import fcntl
import itertools
import json
import multiprocessing
import os
import runpy
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
from tokenizer_samples import random_texts, trained_json

from hotops.data import _records, _shards, _tokenize

FILES = {"a.jsonl": 25, "empty.jsonl": 0, "b.jsonl": 3, "c.jsonl": 40}
LINE = f"hotops tokenize {' '.join(FILES)} --tokenizer tokenizer.json --shard-tokens 70 --threads 1"


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(_tokenize, "_BATCH_DOCUMENTS", 7)
    Path("tokenizer.json").write_bytes(trained_json().encode())
    texts = iter(["", *random_texts(sum(FILES.values()), 12)])
    for name, count in FILES.items():
        lines = (json.dumps({"text": text}) + "\n" for text in itertools.islice(texts, count))
        Path(name).write_text("".join(lines))


def tokenize(options="", out="out"):
    sys.argv = f"{LINE} --quiet --out {out} {options}".split()
    runpy.run_module("hotops", run_name="__main__")
    return contents(out)


def contents(out="out"):
    return {path.name: path.read_bytes() for path in Path(out).iterdir()}


def is_killed(step, options=""):
    """Runs the command in a child that dies just before its `step`th change to the folder."""

    def child():
        steps = itertools.count()

        def deadly(function):
            def call(*arguments, **options):
                if next(steps) == step:
                    signal.raise_signal(signal.SIGKILL)
                return function(*arguments, **options)

            return call

        Path.replace, Path.unlink = deadly(Path.replace), deadly(Path.unlink)
        tokenize(options)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def test_a_run_killed_at_any_step_resumes_to_the_same_bytes():
    expected = tokenize(out="unbroken")
    assert "tokens-000003.npy" in expected
    for step in itertools.takewhile(is_killed, itertools.count()):
        is_killed(step % 9, "--resume")
        assert tokenize("--resume") == expected, step
        shutil.rmtree("out")
    assert step > 20


def stop_at_shard(monkeypatch, count, fault, message):
    start = _shards.ShardWriter._start_shard

    def start_or_fail(writer):
        if len(writer._shards) == count:
            raise fault
        return start(writer)

    with monkeypatch.context() as patches, pytest.raises(SystemExit, match=message):
        patches.setattr(_shards.ShardWriter, "_start_shard", start_or_fail)
        tokenize("--resume")


def test_a_full_disk_keeps_the_shards_and_their_files_are_not_read_again(monkeypatch):
    expected = tokenize(out="unbroken")
    last = len(json.loads(expected["manifest.json"])["shards"]) - 1
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    stop_at_shard(monkeypatch, last, full, "the disk is full.*run the same command")
    read, documents = [], _records.Source.documents

    def noting_the_file(source, advance):
        read.append(source.path.name)
        return documents(source, advance)

    monkeypatch.setattr(_records.Source, "documents", noting_the_file)
    assert tokenize("--resume") == expected
    assert read == ["c.jsonl"]


@pytest.mark.parametrize(
    "options, message",
    [
        ("", "pass --resume"),
        ("--resume --shard-tokens 71", "--shard-tokens: the stopped one had 70"),
        ("--resume --end-token <|endoftext|>", "differ in --end-token"),
        ("--resume --tokenizer other.json", "differ in the tokenizer"),
    ],
)
def test_another_run_is_refused_and_changes_nothing(monkeypatch, options, message):
    Path("other.json").write_bytes(trained_json().encode() + b"\n")
    stop_at_shard(monkeypatch, 2, KeyboardInterrupt(), "130")
    before = contents()
    with pytest.raises(SystemExit, match=message):
        tokenize(options)
    assert contents() == before


def test_a_changed_file_is_refused(monkeypatch):
    stop_at_shard(monkeypatch, 2, KeyboardInterrupt(), "130")
    Path("a.jsonl").write_text('{"text": "new"}\n')
    with pytest.raises(SystemExit, match=r"differ in the files.*a\.jsonl"):
        tokenize("--resume")


def test_a_live_run_is_not_taken_over(monkeypatch):
    expected, add = tokenize(out="unbroken"), _shards.ShardWriter.add

    def add_and_intrude(writer, *batch):
        add(writer, *batch)
        with pytest.raises(SystemExit, match="still writing"):
            tokenize("--resume")

    monkeypatch.setattr(_shards.ShardWriter, "add", add_and_intrude)
    assert tokenize("--resume") == expected


@pytest.mark.parametrize("options", ["", "--resume"])
@pytest.mark.parametrize("name", ["notes.txt", "UNFINISHED.todo.json", "v.20240101.partial"])
def test_a_folder_of_other_files_is_left_alone(name, options):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    with pytest.raises(SystemExit, match="not empty"):
        tokenize(options)
    assert contents() == {name: b"mine"}


def test_a_run_without_a_shard_binds_no_options_and_takes_no_files():
    with pytest.raises(SystemExit, match="Name the --field"):
        tokenize("--resume --field body")
    Path("out/manifest.json").write_text("mine")
    before = contents()
    with pytest.raises(SystemExit, match="not empty"):
        tokenize("--resume")
    assert contents() == before
    Path("out/manifest.json").unlink()
    assert tokenize("--resume") == tokenize(out="unbroken")


def test_the_claim_may_have_been_removed_by_hand(monkeypatch):
    stop_at_shard(monkeypatch, 2, KeyboardInterrupt(), "130")
    Path("out/UNFINISHED").unlink()
    with pytest.raises(SystemExit, match="not empty"):
        tokenize()
    assert tokenize("--resume") == tokenize(out="unbroken")


def test_a_finished_run_is_not_repeated(monkeypatch, capsys):
    expected, summary = tokenize("--resume"), capsys.readouterr()
    monkeypatch.delattr(_records.Source, "documents")
    assert (tokenize("--resume"), capsys.readouterr()) == (expected, summary)


@pytest.mark.parametrize("change", ["option", "file", "shard"])
def test_a_finished_run_must_be_this_one(change):
    tokenize()
    if change == "file":
        time.sleep(0.02)  # The file system's clock is coarse.
        Path("b.jsonl").write_text('{"text": "new"}\n')
    if change == "shard":
        Path("out/tokens-000001.npy").unlink()
    before = contents()
    with pytest.raises(SystemExit, match="a run has finished there"):
        tokenize("--resume" + " --field body" * (change == "option"))
    assert contents() == before


def test_missing_locks_are_found_before_any_work(monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with pytest.raises(SystemExit, match="needs a file system with locks"):
        tokenize("--resume")
    assert contents() == {}
    assert "manifest.json" in tokenize()
