"""python -m hotops cluster."""

import os
import resource
import runpy
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from pq_samples import assert_same, assert_same_fit, counts

from hotops.pq import PQEncoder, PQKMeans
from hotops.pq._io.checkpoint import Checkpoint

DEFAULTS = [
    "--labels labels.npy",
    "--model model",
    "-k 40",
    "-m 4",
    "--codewords 16",
    "--encoder-iterations 3",
    "--iterations 4",
]


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Runs the command in a folder that holds rows.npy."""
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", counts())

    def run(arguments):
        others = (option for option in DEFAULTS if option.split()[0] not in arguments.split())
        line = f"hotops cluster {' '.join(others)} {arguments}"
        monkeypatch.setattr(sys, "argv", line.split())
        runpy.run_module("hotops", run_name="__main__")

    return run


def fvecs(rows):
    widths = np.full((len(rows), 1), rows.shape[1], "<i4")
    return np.hstack([widths, rows.astype("<f4").view("<i4")]).tobytes()


def npy(shape, values=24):
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}".encode()
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header + bytes(4 * values)


def assert_wrote(encoder_rows, seed=0):
    encoder = PQEncoder(16, 4, 3, seed=seed).fit(encoder_rows)
    kmeans = PQKMeans(encoder, 40, 4, seed=seed)
    assert_same(np.load("labels.npy"), kmeans.fit_predict(encoder.transform(counts())))
    saved = PQKMeans.load("model")
    assert_same_fit(saved, kmeans)
    assert_same(saved.encoder.codewords, encoder.codewords)


def files():
    return sorted(path.name for path in Path().iterdir())


def test_it_writes_the_estimators_results(cluster, device, capsys):
    cluster(f"rows.npy --device {device} --seed 3 --quiet")
    out, err = capsys.readouterr()
    assert out.startswith("2,000 rows in 40 clusters by PQk-means") and err == ""
    assert_wrote(counts(), seed=3)
    assert files() == ["labels.npy", "model", "rows.npy"]


def test_several_files_are_one_table(cluster, device):
    first, second, third = np.split(counts(), [301, 1203])
    Path("first.FVECS").write_bytes(fvecs(first))
    np.save("none.npy", counts(0))
    np.save("second.npy", np.asfortranarray(second, ">f8"))
    with open("third.npy", "wb") as file:
        np.lib.format.write_array(file, third, version=(3, 0))
    cluster(f"first.FVECS none.npy second.npy third.npy --encoder-rows 500 --device {device}")
    assert_wrote(counts()[::4])


def test_more_files_than_may_be_open_at_once(cluster):
    for number, part in enumerate(np.split(counts(), 400)):
        np.save(f"{number}.npy", part)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 50, limits[1]))
    try:
        cluster(" ".join(f"{number}.npy" for number in range(400)) + " --device cpu")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_wrote(counts())


def test_a_large_offset_merges_no_rows(cluster, device):
    groups = np.arange(2000) % 8
    np.save("rows.npy", 1_700_000_000 + groups[:, None] * np.arange(12))
    cluster(f"rows.npy -k 8 --device {device}")
    labels = np.load("labels.npy")
    assert len(set(labels)) == 8
    assert_same(labels, labels[groups])


def test_a_file_that_changes_during_the_job_is_named(cluster, monkeypatch):
    transform = PQEncoder.transform

    def change_and_transform(*arguments, **options):
        np.save("rows.npy", counts(seed=1))
        return transform(*arguments, **options)

    os.utime("rows.npy", (0, 0))
    monkeypatch.setattr(PQEncoder, "transform", change_and_transform)
    with pytest.raises(SystemExit, match=r"rows\.npy: the file changed"):
        cluster("rows.npy")
    assert files() == ["rows.npy"]


def test_labels_never_stand_beside_another_runs_model(cluster, monkeypatch):
    def stored():
        return [path.read_bytes() if path.exists() else None for path in outputs]

    def watched(change):
        def call(*arguments, **options):
            change(*arguments, **options)
            states.append(stored())

        return call

    outputs, states = (Path("labels.npy"), Path("distances.npy"), Path("model")), []
    cluster("rows.npy --distances distances.npy")
    outputs[0].chmod(0o600)
    old = stored()
    for name in "replace", "unlink":
        monkeypatch.setattr(Path, name, watched(getattr(Path, name)))
    cluster("rows.npy --distances distances.npy --seed 1")
    new = stored()
    assert set(new).isdisjoint(old) and new in states
    for state in states:
        assert state[2] and ({*state} <= {*old, None} or {*state} <= {*new, None})
    assert outputs[0].stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_request_to_stop_lets_the_last_renames_finish(cluster, monkeypatch, number):
    replace, handler = Path.replace, signal.getsignal(number)

    def stop_and_replace(*arguments):
        signal.raise_signal(number)
        return replace(*arguments)

    cluster("rows.npy --seed 1")
    monkeypatch.setattr(Path, "replace", stop_and_replace)
    cluster("rows.npy")
    assert_wrote(counts())
    assert signal.getsignal(number) == handler


@pytest.mark.parametrize("shared", ["--labels", "--distances", "--model", "--checkpoint"])
def test_two_jobs_cannot_share_an_output(cluster, monkeypatch, shared):
    fit = PQEncoder.fit
    first = {"--labels": "labels.npy", "--model": "model", "--checkpoint": "checkpoint"}
    first["--distances"] = "distances.npy"
    second = {option: name if option == shared else f"2{name}" for option, name in first.items()}

    def start_another_and_fit(*arguments, **options):
        monkeypatch.setattr(PQEncoder, "fit", fit)
        with pytest.raises(SystemExit, match=f"{first[shared]}: another job"):
            cluster("rows.npy " + " ".join(map(" ".join, second.items())))
        return fit(*arguments, **options)

    monkeypatch.setattr(PQEncoder, "fit", start_another_and_fit)
    cluster("rows.npy --checkpoint checkpoint --distances distances.npy")
    assert_wrote(counts())
    assert files() == ["checkpoint", "distances.npy", "labels.npy", "model", "rows.npy"]


def test_an_option_with_two_values_is_refused(cluster, capsys):
    with pytest.raises(SystemExit, match="2"):
        cluster("rows.npy -k 5 --clusters 6")
    assert "expected one value, got 5 and 6" in capsys.readouterr().err
    assert files() == ["rows.npy"]


def test_ctrl_c_leaves_only_a_checkpoint_to_resume_from(cluster, monkeypatch, capsys):
    save = Checkpoint.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(Checkpoint, "save", save_and_stop)
        cluster("rows.npy --checkpoint checkpoint --quiet")
    assert files() == ["checkpoint", "rows.npy"]
    cluster("rows.npy --checkpoint checkpoint")
    progress = capsys.readouterr().err
    assert "Iteration 2/4" in progress and "Iteration 1/4" not in progress
    assert_wrote(counts())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.npy", "No such file.*missing.npy"),
        ("/dev/null", "expected a regular file"),
        ("rows.npy -m 13", "--m to be from 1 to 12"),
        ("rows.npy -k 2001", "--clusters 2001, but got 2000"),
        ("rows.npy --codewords 257", "--codewords to be from 1 to 256"),
        ("rows.npy --labels rows.npy", "a file of its own"),
        ("rows.npy --distances labels.npy", "a file of its own"),
        ("rows.npy --distances rows.npy", "a file of its own"),
        ("rows.npy --model labels.npy", "a file of its own"),
        ("rows.npy --model missing/model", "the folder .*missing does not exist"),
        ("rows.npy --model .", "this is a folder"),
        ("rows.npy --iterations 0 --checkpoint file", "--checkpoint has no effect"),
        ("rows.npy --iterations 0 --tol 0.001", "--tol has no effect"),
        ("rows.npy --device tpu --encoder-rows 100", "but got 'tpu'$"),
    ],
)
def test_bad_options_write_nothing(cluster, arguments, message):
    with pytest.raises(SystemExit, match=f"hotops cluster: .*{message}"):
        cluster(arguments)
    assert files() == ["rows.npy"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("bad.csv", b"1,2\n", "ends in .npy, .fvecs"),
        ("bad.npy", b"", "the file is empty"),
        ("bad.npy", b"1,2\n3,4\n5,6\n", "not a whole .npy file"),
        ("bad.npy", b"\x93NUMPY\x01\x00\x10\x00{'descr': '<i2',", "not a whole .npy file"),
        ("bad.npy", np.array([[None]]), "expected real numbers .* but got object"),
        ("bad.npy", npy((2, 12))[:-1], r"\[2, 12\], which takes 96 bytes, but 95 follow"),
        ("bad.npy", npy((2, 12)) * 2, "Give each array a file of its own"),
        ("bad.npy", npy((2**70, 12)), "but 96 follow"),
        ("bad.npy", npy((-2, -12)), r"of shape \[-2, -12\]"),
        ("bad.npy", npy((2**40, 0), 0), r"of shape \[1099511627776, 0\]"),
        ("bad.npy", npy("(" * 4000 + ")" * 4000), "no valid header"),
        ("bad.npy", npy("{[]: 1}"), "no valid header"),
        ("bad.npy", npy("(2, 12)" + " " * 10_000), "first 10,000 bytes hold no valid header"),
        ("bad.npy", np.ones(12), r"float64 of shape \[12\]"),
        ("bad.npy", np.ones((5, 8)), "12 columns as in rows.npy, but got 8"),
        ("bad.fvecs", fvecs(counts(5))[:-1], "not a whole .fvecs file"),
        ("bad.fvecs", fvecs(counts(2)) + fvecs(counts(1, 25)), "row 2 has 25"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(cluster, name, content, message):
    if isinstance(content, bytes):
        Path(name).write_bytes(content)
    else:
        np.save(name, content)
    with pytest.raises(SystemExit, match=f"hotops cluster: {name}: .*{message}"):
        cluster(f"rows.npy {name}")


@pytest.mark.parametrize("options", ["", "--encoder-rows 500"])
@pytest.mark.parametrize("row", [8, 9])
def test_nan_is_named_by_its_file_and_row(cluster, options, row):
    rows = counts(50).astype(np.float32)
    rows[row, 3] = np.nan
    np.save("bad.npy", rows)
    with pytest.raises(SystemExit, match=f"hotops cluster: bad.npy: row {row} holds"):
        cluster(f"rows.npy bad.npy {options}")
