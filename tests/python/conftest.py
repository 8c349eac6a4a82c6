import os
import signal
from pathlib import Path

import pytest
import torch

import hotops
from hotops import _C

HAS_CUDA = torch.cuda.is_available() and hotops.build_info()["cuda"] is not None
NEEDS_CUDA = pytest.mark.skipif(not HAS_CUDA, reason="needs a GPU and a CUDA build")
HUGE_TEST_GIB = 40


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="compare the tokenizer on all of the real text and code points, not on a sample",
    )


@pytest.fixture(scope="session")
def exhaustive(request):
    return request.config.getoption("--exhaustive")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=NEEDS_CUDA)])
def cuda(request):
    return request.param


@pytest.fixture
def roomy_gpu(cuda):
    """Tests with this or `limit` are marked `huge`. `make test` runs them one at a time."""
    _need_room()


@pytest.fixture
def limit(device):
    """How many elements to exceed. The CPU runs the same test at a small size."""
    if device == "cpu":
        return 2**17
    _need_room()
    return 2**31


def _need_room():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < HUGE_TEST_GIB << 30:
        pytest.skip(f"needs {HUGE_TEST_GIB} GiB of free GPU memory")


def pytest_itemcollected(item):
    if {"roomy_gpu", "limit"} & set(item.fixturenames):
        item.add_marker("huge")


@pytest.fixture(params=["native", "portable"])
def code_path(request):
    """Runs a test on the fastest path for this hardware, and on its portable twin."""
    _C.set_portable_only(request.param == "portable")
    yield request.param
    _C.set_portable_only(False)


@pytest.fixture(scope="session")
def data_dir():
    if not os.environ.get("HOTOPS_TEST_DATA"):
        pytest.skip("needs the real test data: set HOTOPS_TEST_DATA")
    return Path(os.environ["HOTOPS_TEST_DATA"]).resolve()


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_interrupts():
    """A shell starts its background jobs with SIGINT ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
