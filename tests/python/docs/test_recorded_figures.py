import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.fixture
def publish(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("publish")


def test_the_readme_and_the_manual_show_the_recorded_figures(publish):
    records = publish.read_records()
    for page in publish.pages():
        text = page.read_text("utf-8")
        assert publish.filled(text, records) == text, f"{page.name}: run benchmarks/publish.py"


def test_each_record_is_summarized_once_and_listed_in_full_once(publish):
    names = [path.stem for path in publish.RECORDED.glob("*.json")]
    blocks = {page: publish.BLOCK.findall(page.read_text("utf-8")) for page in publish.pages()}
    assert blocks.pop(ROOT / "README.md") == ["headlines"]
    for name in names:
        assert blocks.pop(publish.RECORDED / f"{name}.md") == [f"{name}/rows"]
    assert sorted(label for labels in blocks.values() for label in labels) == sorted(names)
