import importlib
from pathlib import Path

ROOT = Path(__file__).parents[3]


def test_each_record_stands_once_in_the_manual(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    publish = importlib.import_module("publish")
    places = []
    for page in publish.DOCS.glob("*.md"):
        text = page.read_text("utf-8")
        assert publish.filled(text) == text, "run benchmarks/publish.py"
        places += publish.PLACE.findall(text)
    assert sorted(places) == sorted(publish.wanted_places(places))
