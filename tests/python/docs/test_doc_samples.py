"""Runs the manual's samples, a page at a time and in order, and follows its links."""

import glob
import re
import runpy
import shlex
import sys
from pathlib import Path

import page_settings
import pytest
import torch.distributed as dist

import finetune
from trainer import arguments

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
LAUNCHER = re.compile(r"(?:python|torchrun(?: --standalone)? --nproc-per-node \d+) (.*)")


def name_of(page):
    return page.name


@pytest.fixture
def one_rank(tmp_path):
    store = dist.FileStore(str(tmp_path / "store"), 1)
    backend = "gloo" if page_settings.DEVICE == "cpu" else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def run_commands(text, monkeypatch):
    """Runs hotops's own commands. The examples train for long, so they only read their options."""
    for line in text.replace("\\\n", "").splitlines():
        if not (launched := LAUNCHER.match(line)):
            continue
        words = shlex.split(launched[1], comments=True)
        program, *options = (path for word in words for path in glob.glob(word) or [word])
        if program == "-m":
            monkeypatch.setattr(sys, "argv", options)
            runpy.run_module(options[0], run_name="__main__")
        elif program == "examples/train.py":
            arguments.parse_arguments(None, options)
        elif program == "examples/finetune.py":
            finetune.parse_arguments(options)
        else:
            assert (ROOT / program).is_file()


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=name_of)
def test_the_samples_run(page, data_dir, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    page_settings.write_files(data_dir)
    names = page_settings.COMMON_NAMES | page_settings.NAMES.get(page.name, dict)()
    if "dist" in names:
        request.getfixturevalue("one_rank")
    text = page.read_text()
    for large, small in page_settings.EDITS.items():
        text = text.replace(large, small)

    for block in BLOCK.finditer(text):
        language, code = block.groups()
        if language == "sh":
            run_commands(code, monkeypatch)
        elif "CUDAGraph" not in code or page_settings.DEVICE != "cpu":
            lines_above = "\n" * text.count("\n", 0, block.start(2))
            exec(compile(lines_above + code, page, "exec"), names)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
