"""python -m hotops dedup."""

import os
import runpy
import sys
from pathlib import Path

import dedup_oracle as oracle
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from dedup_oracle import families
from pq_samples import assert_same

from hotops._atomic import exclusive
from hotops.pq import near_duplicates


@pytest.fixture
def dedup(tmp_path, monkeypatch):
    """Runs the command in a folder that holds rows.npy."""
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", families(300))

    def run(arguments):
        monkeypatch.setattr(sys, "argv", f"hotops dedup {arguments}".split())
        runpy.run_module("hotops", run_name="__main__")

    return run


def test_it_writes_the_representatives_and_prints_the_thresholds(dedup, device, capsys):
    Path("parts").mkdir()
    rows = families(300)
    np.save("parts/0.npy", rows[:100].astype(np.float16))
    pa.parquet.write_table(pa.table({"embedding": list(rows[100:])}), "parts/1.parquet")
    dedup(f"parts --threshold 0.95 --output out.npy --device {device}")
    assert_same(np.load("out.npy"), oracle.representatives(rows, 0.95))
    assert sorted(os.listdir()) == ["out.npy", "parts", "rows.npy"]
    lines = capsys.readouterr().out.splitlines()
    for line, threshold in zip(lines[2:6], [0.95, 0.98, 0.99, 1.0], strict=True):
        removed = oracle.removed(oracle.representatives(rows, threshold))
        cells = [str(threshold), str(removed), f"{removed / 300:.2%}", str(300 - removed)]
        assert line.replace("(used)", "").split() == cells
    assert lines[-1] == "All pairs of the 300 rows were compared, so the recall is 100%."


def test_the_options_are_those_of_the_function(dedup, capsys):
    dedup(
        "rows.npy -t 60 -o out.npy --metric l2 --clusters 30 --probes 1 --seed 3 --quiet "
        "--other-thresholds 10 80 --recall-rows 99 --memory-budget 1000000"
    )
    options = {"clusters": 30, "probes": 1, "seed": 3, "other_thresholds": [10, 80]}
    chosen, report = near_duplicates(
        families(300), 60, metric="l2", return_report=True, recall_rows=99, **options
    )
    assert_same(np.load("out.npy"), chosen)
    assert capsys.readouterr() == (f"{report}\n", "")
    assert "for 99 sampled rows" in str(report)


def test_a_file_without_rows(dedup):
    np.save("none.npy", families()[:0])
    dedup("none.npy -t 0.9 -o out.npy")
    assert_same(np.load("out.npy"), np.zeros(0, np.int64))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("rows.npy bad.npy -t 0.9 -o out.npy", "bad.npy: row 2 holds NaN"),
        ("rows.npy -t 95 -o out.npy", "from 0 to 1, but got 95"),
        ("rows.npy -t 0.9 -o rows.npy", "apart from the inputs"),
        ("rows.npy -t 0.9 -o missing/out.npy", "does not exist"),
    ],
)
def test_a_failure_leaves_all_files_as_they_were(dedup, arguments, message):
    np.save("bad.npy", np.where(np.arange(5)[:, None] == 2, np.nan, families(5)))
    Path("out.npy").write_text("old")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(SystemExit, match=f"hotops dedup: .*{message}"):
        dedup(arguments)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_second_job_is_refused(dedup):
    with exclusive("out.npy"), pytest.raises(SystemExit, match="another job"):
        dedup("rows.npy -t 0.9 -o out.npy")


def test_several_ranks_are_refused(dedup, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(SystemExit, match="one process, but torchrun started 2"):
        dedup("rows.npy -t 0.9 -o out.npy")
    assert os.listdir() == ["rows.npy"]
