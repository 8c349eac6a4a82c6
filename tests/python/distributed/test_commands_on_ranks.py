"""python -m hotops cluster and tokenize on several ranks, against one process."""

import contextlib
import io
import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet
import pytest
import torch.distributed as dist
from ranks import World, each_world

import hotops
from hotops import __main__
from hotops._atomic import LOCK_NAME
from hotops._cli import tokenize as tokenize_command
from hotops.data import _ranks, _tokenize
from hotops.data._source import Source
from hotops.pq import _cluster_files as cluster_command
from hotops.pq._io.checkpoint import Checkpoint

CLUSTER = (
    "cluster a.npy empty.npy b.npy -k 40 -m 4 --codewords 16 --encoder-iterations 3 "
    "--encoder-rows 140 --iterations 4 --tol 0 --labels {0}.npy --model {0}.model"
)
OUTPUTS = "--labels {0}.npy --distances {0}.distances"
METHODS = [
    "--method kmeans",
    "--method kmeans --metric cosine",
    "--method kmeans-codes --metric cosine -m 5 --codewords 16",
    "-m 5 --codewords 16",
]
TOKENIZE = "tokenize --tokenizer tokenizer.json --end-token <end> --shard-tokens 900 --out {0}"
CORPUS = "0.jsonl 1.jsonl 2.jsonl 3.jsonl"


@pytest.fixture
def folder(tmp_path):
    random = np.random.default_rng(0)
    rows = random.poisson(random.uniform(0, 20, (30, 12))[random.integers(30, size=1001)])
    for name, table in ("a", rows[:403]), ("empty", rows[:0]), ("b", rows[403:] / 2):
        np.save(tmp_path / f"{name}.npy", table)
    texts = [f"Document {number} says {'hé ' * (number % 7)}" for number in range(400)]
    hotops.Tokenizer.train(texts, 280, special_tokens=["<end>"]).save(tmp_path / "tokenizer.json")
    for name, part in zip(CORPUS.split(), np.split(texts, [150, 150, 280]), strict=True):
        (tmp_path / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in part))
    return tmp_path


def _command(folder, line, group=None):
    """What the command prints on standard output and standard error."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, Path.cwd())
        os.chdir(folder)
        stack.enter_context(mock.patch.object(sys, "argv", ["hotops", *line.split()]))
        for module in cluster_command, tokenize_command:
            joined = contextlib.nullcontext(group)
            stack.enter_context(mock.patch.object(module, "torchrun_group", return_value=joined))
        out = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        err = stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        __main__._main()
    return out.getvalue(), err.getvalue()


def _together(world, folder, line):
    return _command(folder, line, dist.group.WORLD)


def _torchrun(folder, line):
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    package = Path(hotops.__file__).parents[1]
    job = subprocess.run(
        [sys.executable, *f"{launch} -m hotops {line}".split()],
        cwd=folder,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(package)},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert job.returncode == 0, job.stderr
    return job.stdout, job.stderr


def _assert_refused(folder, line, message):
    before = set(folder.rglob("*.*"))
    dist.barrier()
    with pytest.raises(SystemExit, match=message):
        _command(folder, line, dist.group.WORLD)
    assert set(folder.rglob("*.*")) == before
    assert not list(folder.rglob("UNFINISHED"))
    dist.barrier()


def _assert_clustered_as_alone(folder, printed):
    assert printed == _command(folder, CLUSTER.format("alone") + " --device cpu")[0]
    for suffix in ".npy", ".model":
        assert (folder / f"ranks{suffix}").read_bytes() == (folder / f"alone{suffix}").read_bytes()
    assert not list(folder.glob("*.partial"))


def _corpus(out):
    return {path.name: path.read_bytes() for path in out.iterdir()}


@each_world
def test_cluster_stores_what_one_process_does(world, folder):
    line = f"{CLUSTER.format('ranks')} --device {world.device}"
    (printed, progress), *others = world.run(_together, folder, line)
    assert "Iteration 1/4" in progress and all(output == ("", "") for output in others)
    _assert_clustered_as_alone(folder, printed)


def _fit_and_assign(world, folder, name, device):
    """What each command prints, and the files that it writes."""
    group = None if world is None else dist.group.WORLD
    results = []
    for number, method in enumerate(METHODS):
        fitted, assigned = f"{name}{number}", f"{name}{number}-assigned"
        fit = f"a.npy b.parquet -k 9 --iterations 3 {method} --model {fitted}.model"
        lines = {fitted: fit, assigned: f"b.parquet --assign {fitted}.model"}
        # Some ranks have no rows.
        lines[f"{assigned}-one"] = f"one.npy --assign {fitted}.model"
        for stem, line in lines.items():
            line = f"cluster {line} {OUTPUTS.format(stem)} --device {device}"
            printed, _ = _command(folder, line, group)
            results.append((printed, [x.read_bytes() for x in sorted(folder.glob(f"{stem}.*"))]))
    return results


@each_world
def test_every_method_fits_and_assigns_as_one_process_does(world, folder):
    rows = np.load(folder / "b.npy")
    table = pyarrow.table({"v": rows.tolist()})
    pyarrow.parquet.write_table(table, folder / "b.parquet", row_group_size=100)
    np.save(folder / "one.npy", rows[:1])
    first, *_ = world.run(_fit_and_assign, folder, "ranks", world.device)
    assert first == _fit_and_assign(None, folder, "alone", "cpu")


def _die_in_the_third_iteration(world, folder, line):
    save, saves = Checkpoint.save, itertools.count(1)

    def save_or_die(*arguments):
        if next(saves) == 3:
            signal.raise_signal(signal.SIGKILL)
        save(*arguments)

    with mock.patch.object(Checkpoint, "save", save_or_die):
        _together(world, folder, line)


def test_a_killed_cluster_job_resumes_under_torchrun(folder):
    line = f"{CLUSTER.format('ranks')} --device cpu --checkpoint checkpoint"
    before = set(folder.iterdir())
    with pytest.raises(AssertionError, match=r"exit codes .*-9"):
        World(3).run(_die_in_the_third_iteration, folder, line)
    left = {path.name for path in set(folder.iterdir()) - before}
    assert {name for name in left if not name.endswith(LOCK_NAME)} == {"checkpoint"}
    printed, progress = _torchrun(folder, line)
    assert progress.count("Iteration 3/4") == 1 and "Iteration 2/4" not in progress
    _assert_clustered_as_alone(folder, printed)


def _fail_to_cluster(world, folder):
    line = CLUSTER.format("ranks") + " --device cpu"
    # The encoder trains on the first bad row, and only encodes the second.
    for row in 500, 501:
        _assert_refused(folder, line.replace("b.npy", f"{row}.npy"), f"{row}.npy: row {row} holds")
    plain = "cluster a.npy 501.npy -k 9 --labels ranks.npy --model ranks.model --device cpu"
    _assert_refused(folder, plain, "501.npy: row 501 holds")
    _assert_refused(folder, plain.replace("501.npy", "null.parquet"), "null.parquet: row 500 holds")
    _assert_refused(folder, "cluster a.npy --assign b.npy --labels ranks.npy", "b.npy: not a whole")
    _assert_refused(folder, f"{line} --seed {dist.get_rank()}", "disagree on seed")
    _assert_refused(folder, line.replace("ranks.model", "missing/model"), "does not exist")
    with mock.patch.object(os, "fsync", side_effect=OSError("full")):
        _assert_refused(folder, line, "full")


def test_a_failed_cluster_job_names_the_cause_and_leaves_nothing(folder):
    for row in 500, 501:
        table = np.load(folder / "b.npy")
        table[row, 3] = np.nan
        np.save(folder / f"{row}.npy", table)
    nulls = pyarrow.table({"v": [*table[:500].tolist(), None]})
    pyarrow.parquet.write_table(nulls, folder / "null.parquet")
    World(3).run(_fail_to_cluster, folder)


def _tokenize_corpora(world, folder, corpora):
    with (
        mock.patch.object(Source, "chunk_bytes", 2000),
        mock.patch.object(_ranks, "_REPORT_SECONDS", 0),
    ):
        return [
            _together(world, folder, f"{TOKENIZE.format(f'ranks{number}')} {files}")
            for number, files in enumerate(corpora)
        ]


@pytest.mark.parametrize("world", [World(2), World(3)], ids=str)
def test_tokenize_stores_the_shards_of_one_process(world, folder):
    corpora = [CORPUS, "2.jsonl", "1.jsonl", "3.jsonl 0.jsonl 3.jsonl --export megatron"]
    first, *others = world.run(_tokenize_corpora, folder, corpora)
    assert all("Tokenizing" in progress for _, progress in first)
    assert all(output == ("", "") for outputs in others for output in outputs)
    for number, files in enumerate(corpora):
        _command(folder, f"{TOKENIZE.format(f'alone{number}')} {files}")
        assert _corpus(folder / f"ranks{number}") == _corpus(folder / f"alone{number}")


def test_tokenize_under_torchrun(folder):
    printed, progress = _torchrun(folder, f"{TOKENIZE.format('ranks')} {CORPUS}")
    assert printed.count("documents 400") == progress.count("1.jsonl holds no document") == 1
    _command(folder, f"{TOKENIZE.format('alone')} {CORPUS}")
    assert _corpus(folder / "ranks") == _corpus(folder / "alone")


def _die_while_tokenizing(world, folder, line, rank, method, survivors):
    function, calls = getattr(Path, method), itertools.count()

    def call_or_die(*arguments):
        if dist.get_rank() == rank and next(calls) == survivors:
            signal.raise_signal(signal.SIGKILL)
        return function(*arguments)

    with mock.patch.object(Path, method, call_or_die):
        _together(world, folder, line)


# `replace` ends a file. A rank's last calls write the final shards.
@pytest.mark.parametrize(
    "death", [(0, "replace", 5), (2, "replace", 3), (0, "replace", 13), (1, "replace", 7)], ids=str
)
def test_a_killed_tokenize_job_resumes_to_the_same_bytes(folder, death):
    line = f"{TOKENIZE} {CORPUS} --resume"
    with pytest.raises(AssertionError, match=r"exit codes .*-9"):
        World(3).run(_die_while_tokenizing, folder, line.format("resumed"), *death)
    with pytest.raises(AssertionError, match="differ in the number of ranks"):
        World(2).run(_together, folder, line.format("resumed"))
    World(3).run(_together, folder, line.format("resumed"))
    _command(folder, line.format("alone"))
    assert _corpus(folder / "resumed") == _corpus(folder / "alone")


def _assert_stopped(folder, line, message):
    with pytest.raises(SystemExit, match=message):
        _command(folder, line, dist.group.WORLD)
    dist.barrier()


def _fail_to_tokenize(world, folder):
    line, rank = f"{TOKENIZE.format('out')} {CORPUS}", dist.get_rank()
    _assert_refused(folder, f"{line} --field text{rank}", "disagree on field")
    other = line.replace("tokenizer.json", "other.json") if rank else line
    _assert_refused(folder, other, "disagree on tokenizer_sha256")
    _assert_refused(folder, line.replace("--out out", "--out ."), "not empty")
    _assert_stopped(folder / "node" if rank else folder, line, "a folder that all ranks share")
    with mock.patch.object(_tokenize, "write_manifest", side_effect=OSError("full")):
        _assert_stopped(folder, line, "full")
    _together(world, folder, f"{line} --resume")
    other = line.replace("3.jsonl", "2.jsonl")
    _assert_refused(folder, f"{other} --resume", "other documents than 2.jsonl")

    for number, name in enumerate(["0.jsonl", "2.jsonl", "3.jsonl"]):
        line = f"{TOKENIZE.format(f'mended{number}')} {CORPUS}"
        _assert_stopped(folder, line.replace(name, f"bad-{name}"), f"bad-{name}: line 1[0-9]+: exp")
        _together(world, folder, f"{line} --resume")


def test_a_failed_tokenize_job_names_the_cause_and_resumes(folder):
    hotops.Tokenizer.train(["other"], 260, special_tokens=["<end>"]).save(folder / "other.json")
    (folder / "node").mkdir()
    for name in "tokenizer.json", *CORPUS.split():
        (folder / "node" / name).write_bytes((folder / name).read_bytes())
        # Long enough to change which rank a balance by size would give each file to.
        (folder / f"bad-{name}").write_text((folder / name).read_text() + "{oops" * 9000)
    World(3).run(_fail_to_tokenize, folder)
    _command(folder, f"{TOKENIZE.format('alone')} {CORPUS}")
    for out in "out", "mended0", "mended1", "mended2":
        assert _corpus(folder / out) == _corpus(folder / "alone")


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_each_rank_has_a_run_of_files_and_the_bytes_are_balanced(size):
    for sizes in [0, 0, 0], [5], [0, 9, 0], np.random.default_rng(0).integers(99, size=50).tolist():
        owners = _ranks.balanced_owners(sizes, size)
        assert owners == sorted(owners) and set(owners) <= set(range(size))
        assert np.bincount(owners, sizes).max() <= sum(sizes) / size + max(sizes)


def test_files_keep_their_ranks_when_others_come_or_go():
    stopped = [("a", 0), ("b", 1), ("c", 1), ("d", 2)]
    assert _ranks.resumed_owners(["a", "c", "d"], stopped) == [0, 1, 2]
    assert _ranks.resumed_owners(["a", "b", "new", "c", "d"], stopped) == [0, 1, 1, 1, 2]
