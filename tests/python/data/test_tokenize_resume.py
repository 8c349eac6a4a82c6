"""python -m hotops tokenize --resume, after a stop at any point."""

import errno
import fcntl
import gzip
import itertools
import json
import multiprocessing
import os
import runpy
import shutil
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from corpus_samples import random_texts, trained_json
from pyarrow import parquet

from hotops.data import _blocks, _encoder, _shards
from hotops.data._source import Source

FILES = {"a.jsonl": 25, "empty.jsonl": 0, "b.jsonl": 3, "c.jsonl": 40}
DEFAULTS = {"--tokenizer": "tokenizer.json", "--shard-tokens": 70, "--threads": 1}
# Version 0.1 left v1_unfinished after a Ctrl-C, on the documents and tokenizer of v1.
STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(Source, "chunk_bytes", 200)
    Path("tokenizer.json").write_bytes(trained_json().encode())
    texts = iter(["", *random_texts(sum(FILES.values()), 12)])
    for name, count in FILES.items():
        lines = (json.dumps({"text": text}) + "\n" for text in itertools.islice(texts, count))
        Path(name).write_text("".join(lines))


def tokenize(options="", out="out", files=FILES):
    defaults = [f"{name}={value}" for name, value in DEFAULTS.items() if name not in options]
    sys.argv = [
        "hotops",
        "tokenize",
        *files,
        *defaults,
        *f"-q --out {out} {options}".split(),
    ]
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
    options = "--export megatron --threads 3"
    expected = tokenize(options, "unbroken")
    assert "tokens-000003.npy" in expected
    for step in itertools.takewhile(lambda x: is_killed(x, options), itertools.count()):
        is_killed(step % 9, f"{options} --resume")
        assert tokenize(f"{options} --resume") == expected, step
        shutil.rmtree("out")
    assert step > 20


def stop_at_shard(count, stop=lambda: signal.raise_signal(signal.SIGINT), message="130", **run):
    start = _shards.ShardWriter._start_shard

    def start_then_stop(writer):
        arrays = start(writer)
        if len(writer.shards) > count:
            stop()
        return arrays

    with pytest.MonkeyPatch.context() as patches, pytest.raises(SystemExit, match=message):
        patches.setattr(_shards.ShardWriter, "_start_shard", start_then_stop)
        tokenize(**run)
    assert len(shards_in(contents())) == 2 * count


def shards_in(files):
    return {name: data for name, data in files.items() if ".npy" in name}


def edit(name, change):
    """Changes a file's lines, but not its modification time."""
    facts = os.stat(name)
    Path(name).write_text("".join(change(Path(name).read_text().splitlines(keepends=True))))
    os.utime(name, ns=(facts.st_atime_ns, facts.st_mtime_ns))


def swap_two(lines):
    return [lines[0], lines[2], lines[1], *lines[3:]]


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("options", ["", "--resume"])
@pytest.mark.parametrize(
    "stop, message",
    [
        (lambda: signal.raise_signal(signal.SIGINT), "130"),
        (lambda: signal.raise_signal(signal.SIGTERM), "143"),
        (fill_the_disk, "the disk is full.*--resume"),
    ],
    ids=["Ctrl-C", "SIGTERM", "full disk"],
)
def test_any_stop_keeps_the_finished_shards(stop, message, options):
    expected = tokenize(out="unbroken")
    stop_at_shard(3, stop, message, options=options)
    assert shards_in(contents()).items() <= expected.items()
    assert tokenize("--resume") == expected


def test_a_disk_that_fills_at_any_write_loses_nothing(monkeypatch):
    expected, fsync = tokenize("--export nanogpt", "unbroken"), os.fsync
    for step in itertools.count():
        steps = itertools.count(-step)
        with monkeypatch.context() as patches:
            patches.setattr(
                os, "fsync", lambda x, steps=steps: fsync(x) if next(steps) else fill_the_disk()
            )
            try:
                tokenize("--export nanogpt")
                break
            except SystemExit as stop:
                assert "the disk is full" in str(stop)
        assert tokenize("--export nanogpt --resume") == expected, step
        shutil.rmtree("out")
    assert step > 15


@pytest.mark.parametrize("shards", [1, 3])
def test_skipped_records_are_the_same_after_resuming(shards):
    for name in "a.jsonl", "c.jsonl":
        edit(name, lambda lines: ["{\n", *lines[:20], "[]\n", *lines[20:]])
    stop_at_shard(shards, options="--skip-bad-records")
    with pytest.raises(SystemExit, match=r"a\.jsonl: line 1: "):
        tokenize("--resume")
    assert tokenize("--skip-bad-records --resume") == tokenize("--skip-bad-records", "unbroken")


def test_unchanged_files_are_not_parsed_or_encoded_again(monkeypatch):
    expected = tokenize(out="unbroken")
    *kept, last = json.loads(expected["manifest.json"])["shards"]
    stop_at_shard(len(kept))
    read, checked_file = [], _blocks._CheckedFile
    encoded, encode = [], _encoder.Encoder.encode
    monkeypatch.setattr(_blocks, "_CheckedFile", lambda *x: read.append(x[0]) or checked_file(*x))
    monkeypatch.setattr(
        _encoder.Encoder, "encode", lambda *x: encoded.extend(x[1].numbers) or encode(*x)
    )
    for name in FILES:
        os.utime(name, (1, 1))
    assert tokenize("--resume") == expected
    assert (read, len(encoded)) == ([Path("c.jsonl")], last["documents"])


@pytest.mark.parametrize("read_bytes", [16, 1 << 20])
@pytest.mark.parametrize("mended", [[], ['{"text": "mended"}\n']], ids=["deleted", "replaced"])
@pytest.mark.parametrize("name, line", [("a.jsonl", 24), ("b.jsonl", 0), ("c.jsonl", 30)])
def test_resumes_after_a_bad_record_is_mended(monkeypatch, name, line, mended, read_bytes):
    monkeypatch.setattr(Source, "chunk_bytes", read_bytes)
    edit(name, lambda lines: [*lines[:line], '{"text": null}\n', *lines[line:]])
    for options in "", "--resume":
        with pytest.raises(SystemExit, match=f"(?s){name}: line {line + 1}: .*--resume"):
            tokenize(options)
    kept = {path: path.stat().st_ino for path in Path("out").glob("*.npy")}
    edit(name, lambda lines: [*lines[:line], *mended, *lines[line + 1 :]])
    assert tokenize("--resume") == tokenize(out="unbroken")
    assert kept and kept == {path: path.stat().st_ino for path in kept}


def test_resumes_after_a_bad_parquet_row_is_mended():
    texts = random_texts(60, 12)
    parquet.write_table(pa.table({"text": [*texts, None]}), "a.parquet")
    with pytest.raises(SystemExit, match=r"(?s)row 61.*--resume"):
        tokenize(files=["a.parquet"])
    parquet.write_table(pa.table({"text": [*texts, "mended"]}), "a.parquet")
    assert tokenize("--resume", files=["a.parquet"]) == tokenize(out="all", files=["a.parquet"])


@pytest.mark.parametrize(
    "files", [["a.jsonl"], ["a.jsonl", "c.jsonl"], ["a.jsonl.gz", "b.jsonl", "b.jsonl"]], ids=str
)
def test_the_files_may_change_if_the_stored_documents_stay(files):
    Path("a.jsonl.gz").write_bytes(gzip.compress(Path("a.jsonl").read_bytes()))
    stop_at_shard(1)
    assert tokenize("--resume", files=files) == tokenize(out="unbroken", files=files)


def test_a_pipe_resumes_too():
    def from_a_pipe(options, out, tail=b""):
        content = Path("c.jsonl").read_bytes() + tail
        threading.Thread(target=Path("pipe").write_bytes, args=(content,), daemon=True).start()
        return tokenize(f"--format jsonl {options}", out, ["pipe"])

    os.mkfifo("pipe")
    with pytest.raises(SystemExit, match=r"(?s)line 41.*--resume"):
        from_a_pipe("", "out", b"{")
    for _ in range(2):
        assert from_a_pipe("--resume", "out") == from_a_pipe("--resume", "unbroken")


@pytest.mark.parametrize(
    "options, message",
    [
        ("", "pass --resume"),
        ("--resume --shard-tokens 71", "--shard-tokens: the stopped one had 70"),
        ("--resume --end-token <|endoftext|>", "differ in --end-token"),
        ("--resume --tokenizer other.json", "differ in the tokenizer"),
        ("--resume --format text --documents line", "a.jsonl: line 1 is not the document"),
        ("--resume --field body", "Name the --field"),
    ],
)
def test_another_run_is_refused_and_changes_nothing(options, message):
    Path("other.json").write_bytes(trained_json().encode() + b"\n")
    stop_at_shard(2)
    before = contents()
    with pytest.raises(SystemExit, match=message):
        tokenize(options)
    assert contents() == before


def test_a_changed_document_is_refused_until_its_shard_is_deleted():
    stop_at_shard(3)
    before = contents()
    edit("a.jsonl", swap_two)
    with pytest.raises(SystemExit, match=r"a\.jsonl: line 2 is not .*tokens-000000\.npy"):
        tokenize("--resume")
    with pytest.raises(SystemExit, match="differ in the files"):
        tokenize("--resume", files=["empty.jsonl"])
    assert contents() == before
    Path("out/tokens-000000.npy").unlink()
    assert tokenize("--resume", files=["a.jsonl"]) == tokenize(out="unbroken", files=["a.jsonl"])


def test_text_that_is_appended_to_a_stored_document_is_noticed():
    Path("a.txt").write_text("1." * 99)
    Path("b.txt").write_text("1." * 99)
    stop_at_shard(1, files=["a.txt", "b.txt"])
    edit("a.txt", lambda lines: [*lines, "more"])
    with pytest.raises(SystemExit, match=r"a\.txt: line 1 is not"):
        tokenize("--resume", files=["a.txt", "b.txt"])


def test_a_short_last_shard_is_filled_up(monkeypatch):
    with monkeypatch.context() as patches, pytest.raises(SystemExit, match="disk is full"):
        patches.setattr("hotops.data._tokenize.write_manifest", lambda *_: fill_the_disk())
        tokenize(files=["a.jsonl"])
    assert len(np.load(max(Path("out").glob("tokens-*")))) < 70
    assert tokenize("--resume") == tokenize(out="unbroken")


@pytest.mark.parametrize("folder", ["v1/shards", "v1_unfinished"])
def test_a_folder_of_the_first_release_resumes_only_on_its_documents(folder):
    shutil.copytree(STORED / folder, "out")
    for name in "documents.jsonl", "tokenizer.json":
        shutil.copy(STORED / "v1" / name, name)
    size = json.loads((STORED / "v1/shards/manifest.json").read_text())["options"]["shard_tokens"]
    run = {
        "options": f"--resume --end-token <end> --shard-tokens {size}",
        "files": ["documents.jsonl"],
    }
    edit("documents.jsonl", reversed)
    with pytest.raises(SystemExit, match=r"documents\.jsonl"):
        tokenize(**run)
    edit("documents.jsonl", reversed)
    assert shards_in(tokenize(**run)) == shards_in(contents(STORED / "v1/shards"))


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
    assert is_killed(3, "--shard-tokens 99999")
    assert "UNFINISHED.settings.json" in contents()
    Path("out/manifest.json").write_text("mine")
    for options in "", "--resume":
        with pytest.raises(SystemExit, match="not empty"):
            tokenize(options)
    assert contents()["manifest.json"] == b"mine"
    Path("out/manifest.json").unlink()
    assert tokenize() == tokenize(out="unbroken")


def test_the_marker_may_have_been_removed_by_hand():
    stop_at_shard(2)
    Path("out/UNFINISHED").unlink()
    with pytest.raises(SystemExit, match="pass --resume"):
        tokenize()
    assert tokenize("--resume") == tokenize(out="unbroken")


def test_a_finished_run_is_not_repeated(monkeypatch, capsys):
    expected, summary = tokenize("--resume"), capsys.readouterr()
    monkeypatch.delattr(_blocks, "_CheckedFile")
    assert (tokenize("--resume"), capsys.readouterr()) == (expected, summary)


@pytest.mark.parametrize("change", ["option", "order", "fewer", "more", "shard"])
def test_a_finished_run_must_be_this_one(change):
    tokenize()
    if change == "order":
        edit("b.jsonl", swap_two)
    if change == "fewer":
        edit("b.jsonl", lambda lines: lines[:-1])
    if change == "more":
        edit("c.jsonl", lambda lines: lines * 2)
    if change == "shard":
        Path("out/tokens-000001.npy").unlink()
    before = contents()
    with pytest.raises(SystemExit, match="a run has finished there"):
        tokenize("--resume" + " --field body" * (change == "option"))
    assert contents() == before


def test_resumes_on_a_file_system_without_locks(monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    stop_at_shard(2)
    assert tokenize("--resume") == tokenize(out="unbroken")
