import importlib
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"
TIME, RATE = ("time", "ms"), ("rate", "MB/s")


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


@pytest.fixture
def records(load):
    return load("common.records")


@pytest.fixture
def report(load, tmp_path):
    return load("common.report").Report("trial", tmp_path, "cpu", peers=["a", "b"])


def cells(markdown):
    """Without the line of dashes."""
    lines = [line for line in markdown.splitlines() if line.startswith("|")]
    head, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [head, *body]


def test_a_record_keeps_its_columns_types_and_its_failures(records, report, tmp_path):
    case = {"op": "a, b: c", "shape": [2, 3], "heads": 7, "graph": True, "budget": None}
    results = {"hotops": 1.5, "a": records.Failure("wrong", "off by: 3%")}
    report.add(TIME, case, results)
    (row,) = records.Record.read(tmp_path / "trial.json")[TIME].rows
    assert (row.case, row.results) == (case, results)


def test_hotops_is_compared_with_its_best_peer_and_not_with_its_variants(load, records, report):
    times = {"hotops": 4.0, "hotops-fast": 1.0, "ceiling": 3.0, "a": 6.0, "b": 8.0}
    report.add(TIME, {"shape": [2, 3]}, times)
    report.add(TIME, {"shape": [5, 7]}, {"hotops": 200.0, "a": records.Failure("missing")})
    report.add(RATE, {"threads": 1}, {"hotops": 4.0, "hotops-fast": 9.0, "a": 1.0, "b": 2.0})
    full_table = load("common.tables").full_table
    assert cells(full_table(report.record[TIME])) == [
        ["shape", "hotops", "hotops-fast", "a", "b", "ceiling", "% of ceiling", "× best peer"],
        ["2 × 3", "4.00", "1.00", "6.00", "8.00", "3.00", "75", "1.50"],
        ["5 × 7", "200", "-", "missing", "-", "-", "-", "-"],
    ]
    assert cells(full_table(report.record[RATE]))[1][-1] == "2.00"


@pytest.mark.parametrize(("unit", "ratio"), [("ms", "1.250"), ("MB/s", "0.800")])
def test_compare_matches_rows_by_their_columns(load, records, unit, ratio):
    def table(*figures):
        rows = [records.Row({"width": width}, {"hotops": x}) for width, x in figures]
        return records.Table("speed", unit, [], rows)

    old = table((1, 9.0), (2, 4.0), (4, 1.0))
    new = table((2, 5.0), (3, 1.0), (4, records.Failure("wrong")))
    assert [row[:4] for row in cells(load("compare").compare_table(old, new))[1:]] == [
        ["width=2", "4.00", "5.00", ratio],
        ["width=4", "1.00", "wrong", "-"],
    ]


def test_a_failed_section_is_recorded_and_the_next_one_runs(report, tmp_path):
    with report.section("first"):
        raise ValueError
    with report.section("second"):
        raise SystemExit("cannot read the data")
    with report.section("third"):
        report.add(TIME, {"width": 1}, {"hotops": 1.0})
    with pytest.raises(SystemExit, match=r"failed: first; second$"):
        report.finish()
    assert json.loads((tmp_path / "trial.json").read_bytes())["unfinished"] == ["first", "second"]
    assert (tmp_path / "trial.png").exists()


@pytest.fixture
def publish(load, monkeypatch, tmp_path):
    """Works on a copy of the records, with a README of its own."""
    module = load("publish")
    monkeypatch.setattr(module, "RECORDED", shutil.copytree(module.RECORDED, tmp_path / "recorded"))
    monkeypatch.setattr(module, "ROOT", tmp_path)
    monkeypatch.setattr(module, "PLOTS", tmp_path)
    (tmp_path / "README.md").write_text("a\n<!-- recorded: headlines -->\n<!-- end -->\nb")
    return module


def test_publishing_a_record_updates_the_pages(publish, records, tmp_path):
    step = records.Record.read(publish.RECORDED / "step.json")
    step["step time", "ms"].row(workload="padded").results["hotops-adamw"] = 9876.0
    publish.publish([step])
    assert records.Record.read(publish.RECORDED / "step.json") == step
    assert "| 9876 ms, " in (tmp_path / "README.md").read_text("utf-8")
    assert " 9876 |" in (publish.RECORDED / "step.md").read_text("utf-8")
    assert (tmp_path / "step.png").exists()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda record: record.tables.pop(0), "no table"),
        (lambda record: record.tables[0].row(workload="lora").case.clear(), "no row"),
        (lambda record: record.tables[0].row(workload="lora").results.pop("liger-tuned"), "liger"),
        (lambda record: record.unfinished.append("lora"), "unfinished: lora"),
        (lambda record: setattr(record, "command", "python bench_step.py --tiny"), "dry run"),
    ],
)
def test_a_partial_run_does_not_replace_a_record(publish, records, spoil, message):
    path = publish.RECORDED / "step.json"
    before, step = path.read_bytes(), records.Record.read(path)
    spoil(step)
    with pytest.raises(records.RecordError, match=message):
        publish.publish([step])
    assert path.read_bytes() == before


def test_merging_replaces_only_the_figures_that_were_measured_again(publish, records):
    path, metric = publish.RECORDED / "step.json", ("step time", "ms")
    old, expected = records.Record.read(path), records.Record.read(path)
    again = records.Row({"workload": "lora"}, {"hotops": 7.0, "other": 9.0})
    added = records.Row({"workload": "new"}, {"hotops": 5.0})
    part = records.Record("step", "b", old.machine, [records.Table(*metric, [], [again, added])])
    part.unfinished.append("a workload that was interrupted")
    publish.publish([part, part], merge=True)
    expected[metric].row(workload="lora").results |= again.results
    expected[metric].rows.append(added)
    expected.command += " && b"
    assert records.Record.read(path) == expected

    part.machine = old.machine | {"gpu": "another card"}
    with pytest.raises(records.RecordError, match="not on another card"):
        publish.publish([part], merge=True)


# The other benchmarks start processes, which is too slow here: run_all.py --tiny runs them all.
@pytest.mark.parametrize("name", ["nn", "nn_widths", "ngram", "engram", "pq", "kmeans", "dedup"])
def test_a_tiny_run_has_the_columns_of_the_record(
    load, records, name, request, monkeypatch, tmp_path
):
    data = request.getfixturevalue("data_dir") if name in ("engram", "pq", "kmeans") else Path()
    text = tmp_path / "text.txt"
    text.write_text("one two three " * 50)
    script, *options = {
        "nn": ["bench_nn.py"],
        "nn_widths": ["bench_nn.py", "--widths", "--only", "softmax"],
        "ngram": ["bench_ngram.py"],
        "engram": ["bench_engram.py", text, data / "tokenizers/gpt2.json.xz"],
        "kmeans": ["bench_kmeans.py", "--data", data / "pq"],
        "dedup": ["bench_dedup.py", "--device", "cpu"],
        "pq": [
            "bench_pq.py",
            "--data",
            data / "pq",
            "--peers",
            "none",
            "--only",
            "sift",
            "billion",
        ],
    }[name]
    monkeypatch.setattr(sys, "argv", [script, *map(str, options), "--tiny", f"--out={tmp_path}"])
    assert not runpy.run_path(str(BENCHMARKS / script))["main"]()

    recorded = records.Record.read(records.RECORDED / f"{name}.json")
    tables = records.Record.read(tmp_path / f"{name}.json").tables
    assert tables
    for table in tables:
        expected = recorded[table.title, table.unit]
        assert set(table.columns) <= set(expected.columns)
        assert set(table.contenders) <= set(expected.contenders)
        assert table.unit == "%" or all(row.numbers["hotops"] > 0 for row in table.rows)


NESTED_WORKERS = """
import multiprocessing, sys, time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from common.report import Measurement, Report

def quick():
    return [Measurement(("time", "s"), {"width": 1}, {"hotops": 1.0})]

def sleep():
    Path("started").touch()
    time.sleep(60)

def slow():
    ProcessPoolExecutor(1, multiprocessing.get_context("fork")).submit(sleep).result()

Report("r", Path(), "cpu").run_sections({"quick": quick, "slow": slow, "last": slow}, 1)
"""


def test_an_interrupted_run_keeps_its_rows_and_leaves_no_process(tmp_path):
    record, started = tmp_path / "r.json", tmp_path / "started"
    paths = os.pathsep.join([str(BENCHMARKS), *map(os.path.abspath, sys.path)])
    with subprocess.Popen(
        [sys.executable, "-c", NESTED_WORKERS],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": paths},
        stderr=subprocess.PIPE,
        # A shell ignores it in its background jobs.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not (started.exists() and record.exists() and b"slow" in record.read_bytes()):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=30)  # Any process that is left keeps the pipe open.
    kept = json.loads(record.read_bytes())
    assert (len(kept["tables"]), kept["unfinished"]) == (1, ["slow"])


def test_run_all_takes_embeddings_from_the_option_or_the_data(load, tmp_path):
    commands = load("run_all").commands
    assert "--embeddings" not in commands(tmp_path)["pq"]
    found = tmp_path / "pq/embeddings.npy"
    found.parent.mkdir()
    found.touch()
    assert found in commands(tmp_path)["pq"]
    assert Path("other.npy") in commands(tmp_path, Path("other.npy"))["pq"]


def test_a_peer_that_is_installed_twice_has_the_imported_version(load, monkeypatch, tmp_path):
    for version in "1.0", "2.0":
        folder = tmp_path / version / f"gigatoken-{version}.dist-info"
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: gigatoken\nVersion: {version}\n")
        monkeypatch.syspath_prepend(folder.parent)
    assert load("common.machine").machine_facts("cpu")["packages"]["gigatoken"] == "2.0"
