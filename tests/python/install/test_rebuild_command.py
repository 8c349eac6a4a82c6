import json
import shlex
import sys

import pytest
import torch

from hotops import _build_facts, _rebuild
from hotops.pq import _run


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Leaves the records of an installer, and gives the words of the command that follows."""

    def install(installer, origin):
        records = tmp_path / "hotops-0.1.0.dist-info"
        records.mkdir()
        (records / "INSTALLER").write_text(f"{installer}\n")
        if origin:
            (records / "direct_url.json").write_text(json.dumps(origin))
        monkeypatch.setattr(_rebuild, "__file__", str(tmp_path / "hotops" / "_rebuild.py"))
        return shlex.split(_rebuild.rebuild_command())

    return install


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///src/hot%20ops", "dir_info": {}}, "file:///src/hot%20ops"),
        ({"url": "file:///a&b/hotops.tar.gz", "archive_info": {}}, "file:///a&b/hotops.tar.gz"),
        (
            {"url": "file:///src/hotops", "vcs_info": {"vcs": "git", "commit_id": "9c87"}},
            "git+file:///src/hotops@9c87",
        ),
        ({"url": "file:///hotops-0.1.0.whl", "archive_info": {}}, "path/to/hotops"),
        (None, "path/to/hotops"),
    ],
)
def test_the_command_builds_from_the_same_source(installed, origin, source):
    words = installed("pip", origin)
    assert words[:4] == [sys.executable, "-m", "pip", "install"]
    assert words[-1] == source


def test_the_command_is_that_of_the_installer(installed):
    words = installed("uv", {"url": "file:///src", "dir_info": {}})
    assert words[:5] == ["uv", "pip", "install", "--python", sys.executable]
    assert {"--no-build-isolation", "--no-cache"} < set(words)


@pytest.mark.parametrize(
    ("version", "cuda"), [("99.0.0", _build_facts.TORCH_CUDA), (_build_facts.TORCH, "99.0")]
)
def test_another_torch_is_refused_with_the_command(version, cuda):
    with pytest.raises(ImportError, match=r"built against torch .*99\.0") as error:
        _rebuild.check_torch(version, cuda)
    assert str(error.value).endswith(_rebuild.rebuild_command())


@pytest.mark.parametrize(
    ("version", "cuda", "label"),
    [
        ("99.1.0+cu130", "13.0", "+torch99.1.0.cu130,"),
        ("99.1.0+cpu", "", "+torch99.1.0.cpu,"),
        ("99.1.0", "12.8", "+torch99.1.0.cuda12.8,"),
        ("99.1.0", "", "+torch99.1.0,"),
    ],
)
def test_the_refusal_names_the_wheel_for_the_installed_torch(version, cuda, label):
    with pytest.raises(ImportError) as error:
        _rebuild.check_torch(version, cuda)
    assert label in str(error.value)


@pytest.mark.parametrize("asked", ["auto", "gpu"])
def test_a_cpu_build_refuses_rows_on_the_gpu(monkeypatch, asked):
    monkeypatch.setattr(_build_facts, "CUDA", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(RuntimeError, match=r"without CUDA.*HOTOPS_CUDA=ON .*pip install"):
        _run._chosen_device(asked, torch.device("cuda", 0))
