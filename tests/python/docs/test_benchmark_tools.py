import importlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


@pytest.fixture
def publish(load, monkeypatch, tmp_path):
    module = load("publish")
    monkeypatch.setattr(module, "RECORDED", tmp_path)
    return module


@pytest.fixture
def tokenizer_report(load, tmp_path):
    layout = load("tokenizer.summary")
    report = load("common.report").Report("tokenizer", tmp_path, gpu=False)
    for state, rate in ("cold", 200), ("warm", 300):
        case = f"gpt2, English, {state}"
        peers = {"hotops": rate, "gigatoken": 100, "tiktoken": "unsupported: why"}
        report.add(layout.PACKED, case, peers, unit="MB/s")
        own = {"hotops": 8 * rate, layout.ONE_THREAD: rate, layout.SEPARATE: 10 * rate}
        report.add(f"{layout.SCALING}, 16 threads", case, own, unit="MB/s")
    return report


def test_cold_and_warm_share_a_cell_and_our_variants_are_no_peers(publish, tokenizer_report):
    parts = publish.parts("tokenizer")
    assert parts["packed"].endswith("| GPT-2 | English | 200 / 300 | 100 / 100 | - | 2.0 / 3.0 |")
    assert parts["scaling"].endswith("| 1600 / 2400 | 8.0 / 8.0 | 2000 / 3000 | 10.0 / 10.0 |")
    assert publish.read_record("tokenizer")[1][1].peers == []


def test_a_record_stands_whole_or_in_all_of_its_parts(publish, tokenizer_report):
    assert publish.wanted_places([]) == ["tokenizer"]
    parts = ["tokenizer/source", "tokenizer/packed", "tokenizer/scaling"]
    assert publish.wanted_places(["tokenizer/packed"]) == parts
    page = publish.filled("<!-- recorded: tokenizer/scaling -->\n<!-- end -->")
    assert "16 threads" in page and "gigatoken" not in page
    with pytest.raises(SystemExit, match="no part cache"):
        publish.section("tokenizer/cache")


def test_the_pq_tables_join_budgets_shares_and_errors(load, publish, tmp_path):
    layout = load("pq.summary")
    report = load("common.report").Report("pq", tmp_path, gpu=False)
    for budget, seconds in ("default", 22), ("small", 24):
        report.add(
            f"{layout.PIPELINE} on 1B rows", f"{budget}: total", {"hotops": seconds}, unit="s"
        )
    report.add(layout.PEAK_MEMORY, "default: in tensors", {"hotops": 7}, unit="GiB")
    report.add(layout.DISTINCT, f"{layout.PIPELINE}, 1B", {"hotops": 63}, unit="%")
    report.add(layout.TRAIN, "SIFT, m = 8, 50k rows", {"hotops": 1, "faiss": 3}, unit="s")
    report.add(layout.ERROR, "SIFT, m = 8, 50k rows", {"hotops": 100, "faiss": 101})
    report.add(layout.TRAIN, "MQN, 10M rows", {"hotops": 1, "chelombus": "failed: why"})
    parts = publish.parts("pq")
    assert parts["billion"].splitlines() == [
        "| Whole pipeline on 1B rows, 63% distinct | default | small |",
        "|---|--:|--:|",
        "| total | 22.0 s | 24.0 s |",
        "| peak GPU memory, in tensors | 7.0 GiB | - |",
    ]
    assert parts["train"].splitlines()[2:] == [
        "| SIFT, m = 8 | 50k | 1.00 | 100 | faiss | 3.00 | 101 | 3.00 |",
        "| MQN | 10M | 1.00 | - | chelombus | failed | - | - |",
    ]
    load("common.plots").plot_tables("pq", publish.read_record("pq")[1], tmp_path / "pq.png")


def test_a_failed_section_is_recorded_and_the_next_one_runs(tokenizer_report, tmp_path):
    with tokenizer_report.section("first"):
        raise ValueError
    with tokenizer_report.section("second"):
        pass
    with pytest.raises(SystemExit, match=r"failed: first$"):
        tokenizer_report.finish()
    assert json.loads((tmp_path / "tokenizer.json").read_bytes())["unfinished"] == ["first"]
    assert (tmp_path / "tokenizer.png").exists()


NESTED_WORKERS = """
import multiprocessing, sys, time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from common.report import Entry, Report

def quick():
    return [Entry("table", "case", {"hotops": 1}, "s")]

def sleep():
    Path("started").touch()
    time.sleep(60)

def slow():
    ProcessPoolExecutor(1, multiprocessing.get_context("fork")).submit(sleep).result()

Report("r", Path(), gpu=False).add_sections({"quick": quick, "slow": slow, "last": slow}, 1)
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
    assert load("common.report").machine_facts(gpu=False)["peers"]["gigatoken"] == "2.0"
