"""Each way in which the build can't start names the command that mends it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from cmake import CMAKE_BIN_DIR

ROOT = Path(__file__).parents[3]
OPT_OUT = "export HOTOPS_CUDA=OFF"
FAKE_TORCH = """
from types import SimpleNamespace
__version__ = {version!r}
version = SimpleNamespace(cuda={cuda!r})
cuda = SimpleNamespace(device_count=lambda: 0)
compiled_with_cxx11_abi = lambda: True
"""
FAKE_NVCC = """
[ "$1" = --version ] && echo "Cuda compilation tools, release {release}, V{release}.1" && exit
printf 'sm_75\\nsm_80\\nsm_90\\n'
"""


@pytest.fixture
def refusal(tmp_path):
    """Configures against a made-up torch and nvcc, and gives the error on one line."""

    def configure(*options, torch="2.11.0", cuda="13.0", nvcc="13.0", **variables):
        fake_torch = FAKE_TORCH.format(version=torch, cuda=cuda) if torch else "import no_torch"
        (tmp_path / "torch.py").write_text(fake_torch)
        # It passes PYTHONPATH on even under -E, so that the real torch stays hidden.
        python = script("python", f'[ "$1" = -E ] && shift\nexec "{sys.executable}" "$@"')
        compiler = tmp_path / "nvcc"
        if nvcc:
            script("nvcc", FAKE_NVCC.format(release=nvcc))
        environment = {"PYTHONPATH": str(tmp_path), "CUDACXX": str(compiler)} | variables
        command = [Path(CMAKE_BIN_DIR, "cmake"), "-S", ROOT, "-B", tmp_path / "build"]
        result = subprocess.run(
            [*command, f"-DPython_EXECUTABLE={python}", *options],
            env=os.environ | {"TORCH_CUDA_ARCH_LIST": ""} | environment,
            capture_output=True,
            text=True,
        )
        assert result.returncode != 0
        return " ".join(result.stderr.split())

    def script(name, text):
        path = tmp_path / name
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
        return path

    return configure


@pytest.mark.parametrize(
    ("setting", "cause", "commands"),
    [
        ({"CXX": "/no/compiler"}, "no C++ compiler", ["apt-get install g++"]),
        ({"torch": None}, "cannot see", ["pip install 'torch>=2.11'", "--no-build-isolation"]),
        ({"torch": "2.9.1"}, "found 2.9.1", ["pip install --upgrade torch"]),
        ({"nvcc": None}, "nvcc", ["cuda-nvcc cuda-version=13.0", OPT_OUT]),
        ({"nvcc": "12.8"}, "uses CUDA 13.0", ["cuda-nvcc cuda-version=13.0", OPT_OUT]),
        ({"nvcc": "11.8", "cuda": "11.8"}, "needs nvcc 12.1", [OPT_OUT]),
        ({"nvcc": "12.0", "cuda": "12.6"}, "needs nvcc 12.1", [OPT_OUT]),
        ({"TORCH_CUDA_ARCH_LIST": "7.0"}, "from 7.5 up", ["export TORCH_CUDA_ARCH_LIST="]),
        ({"TORCH_CUDA_ARCH_LIST": "12.0"}, "newer nvcc", ["TORCH_CUDA_ARCH_LIST=9.0+PTX"]),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_an_unfit_tool(refusal, setting, cause, commands):
    error = refusal(**setting)
    assert cause in error
    assert [command for command in commands if command not in error] == []


def test_cuda_for_a_torch_without_it(refusal):
    error = refusal("-DHOTOPS_CUDA=ON", cuda=None)
    assert "has no CUDA" in error
    assert OPT_OUT in error


def test_a_missing_library(refusal, tmp_path):
    error = refusal(
        f"-DCMAKE_FIND_ROOT_PATH={tmp_path}", "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"
    )
    assert "sudo apt-get install libxxhash-dev" in error
