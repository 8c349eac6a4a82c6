import contextlib
import io
import json
import os
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import World

import train
from hotops import Tokenizer
from trainer import corpus, main
from trainer.step import Trainer

# train.py, but rank 1 dies in the middle of the run.
KILLED_AT_STEP_6 = """
import os, signal, sys
sys.path.insert(0, sys.argv.pop(1))
import train
from trainer.step import Trainer
advance = Trainer.advance
def advance_or_die(trainer, steps):
    if trainer.rank == 1 and trainer.steps_done == 6:
        os.kill(os.getpid(), signal.SIGKILL)
    advance(trainer, steps)
Trainer.advance = advance_or_die
sys.exit(train.main())
"""


@pytest.fixture
def options(tmp_path):
    text = corpus.read_text(None, None)[:20_000]
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    Tokenizer.train([text], 400).save(tmp_path / "tokenizer.json")
    paths = [tmp_path / "text.txt", "--tokenizer", tmp_path / "tokenizer.json"]
    return [*paths, "--steps", 10, "--context", 19, "--device", "cpu", "--held-out", 0.03]


def run(*options):
    """The exit status and the output of this rank's part of train.py."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main.run(*main.parse_arguments(None, list(map(str, options))), dist.group.WORLD)
    return status, output.getvalue()


def log_of(folder):
    return json.loads((folder / "losses.json").read_text())


def assert_same_run(left, right):
    assert log_of(left) == log_of(right)
    weights = (torch.load(folder / "checkpoint.pt")["model"] for folder in (left, right))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def _train_whole(world, folder, options):
    return run(*options, "--out", folder)


def test_a_killed_job_resumes_to_the_same_result(options, tmp_path):
    def torchrun(*words):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
        rendezvous = ["--standalone", "--local-addr", "127.0.0.1"]
        return subprocess.run(
            [str(word) for word in (*launcher, *rendezvous, *words, "--out", tmp_path / "parts")],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
            timeout=300,
        )

    options += ["--deterministic", "--save-every", 4]
    (tmp_path / "killed.py").write_text(KILLED_AT_STEP_6)
    killed = torchrun(tmp_path / "killed.py", os.path.dirname(train.__file__), *options)
    assert "SIGKILL" in killed.stderr
    assert len(log_of(tmp_path / "parts")["losses"]) == 4
    resumed = torchrun(train.__file__, *options)
    assert resumed.returncode == 0, resumed.stderr
    for line in ("Resuming from step 4", "Ranks: 2", "step     10", "Sample:"):
        assert resumed.stdout.count(line) == 1
    World(2).run(_train_whole, tmp_path / "whole", options)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def _train_on_three_ranks(world, folder, options):
    rank, advance = dist.get_rank(), Trainer.advance

    def interrupt_one_rank(trainer, steps):
        if rank == 2 and trainer.steps_done == 3:
            signal.raise_signal(signal.SIGINT)
        advance(trainer, steps)

    with mock.patch.object(Trainer, "advance", interrupt_one_rank):
        assert run(*options, "--out", folder / "parts")[0] == 130
    assert "Resuming from step 4" in run(*options, "--out", folder / "parts")[1]
    run(*options, "--out", folder / "whole")
    run(*options, "--model", "llama", "--dropout", 0, "--stop-at", 7, "--out", folder / "mixed")

    for wrong, cause in [
        (["--seed", rank], "disagree on seed"),
        (["--stop-at", 1 + rank], "disagree on stop_at"),
        (["--batch-size", 2], "--batch-size of at least 3"),
        (["--encoding", "nonsense" if rank == 1 else "utf-8"], "expected a text encoding"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=cause):
            run(*options, *wrong, "--out", folder / "wrong")


def test_three_ranks_with_uneven_shares_train_as_one_process(options, tmp_path):
    World(3).run(_train_on_three_ranks, tmp_path, options)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")

    options += ["--model", "llama", "--dropout", 0]
    for name in ("mixed", "single"):
        assert train.main([str(word) for word in (*options, "--out", tmp_path / name)]) == 0
    mixed, single = log_of(tmp_path / "mixed"), log_of(tmp_path / "single")
    for scores in ("losses", "held_out_losses"):
        assert mixed[scores] == pytest.approx(single[scores], abs=1e-4)
