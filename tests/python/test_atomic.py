import errno
import fcntl
import multiprocessing
import os
import signal

import pytest

from hotops._atomic import exclusive, replacing


def test_a_link_and_its_targets_permissions_survive(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.write_text("old")
    target.chmod(0o600)
    link.symlink_to(target)
    with replacing(link) as partial:
        partial.write_text("new")
    assert link.is_symlink()
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", 0o600)


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="regular file"), replacing(tmp_path / "pipe"):
        pass
    assert (tmp_path / "pipe").is_fifo()


@pytest.fixture(params=["file", "folder"])
def output(request, tmp_path):
    if request.param == "folder":
        (tmp_path / "out").mkdir()
    return tmp_path / "out"


def test_a_locked_output_keeps_others_out_by_any_name(output, tmp_path):
    (tmp_path / "link").symlink_to(output)
    before = set(tmp_path.rglob("*"))
    with exclusive(output), exclusive(tmp_path / "other"):
        for name in "out", "link", "out":
            with pytest.raises(FileExistsError, match=f"{name}: another job"):
                exclusive(tmp_path / name).__enter__()
    assert set(tmp_path.rglob("*")) == before


def test_a_killed_job_frees_its_lock(output, tmp_path):
    def die():
        with exclusive(output):
            signal.raise_signal(signal.SIGKILL)

    before = set(tmp_path.rglob("*"))
    process = multiprocessing.get_context("fork").Process(target=die)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    with exclusive(output):
        pass
    assert set(tmp_path.rglob("*")) == before


def test_a_lock_file_that_was_just_removed_is_not_trusted(output, monkeypatch):
    first, flock = exclusive(output), fcntl.flock
    first.__enter__()

    def end_the_first_job_then_lock(*arguments):
        monkeypatch.undo()
        first.__exit__(None, None, None)
        flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", end_the_first_job_then_lock)
    with exclusive(output), pytest.raises(FileExistsError), exclusive(output):
        pass


def test_a_file_system_without_locks_keeps_others_out_too(output, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    for _ in range(2):
        with exclusive(output), pytest.raises(FileExistsError, match="remove"), exclusive(output):
            pass
