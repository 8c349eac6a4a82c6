"""Tells when this build doesn't suit the installed torch, and how to build it again."""

import importlib.metadata
import json
import shlex
import sys
from pathlib import Path

from hotops import _build_facts

_UNKNOWN_SOURCE = "path/to/hotops"


def check_torch(version: str, cuda: str) -> None:
    # Conda's torch has the same version with CUDA and without.
    if (version, cuda) == (_build_facts.TORCH, _build_facts.TORCH_CUDA):
        return
    raise ImportError(
        f"hotops was built against {_describe(_build_facts.TORCH, _build_facts.TORCH_CUDA)}, but "
        f"{_describe(version, cuda)} is installed. Go back to that torch, install a hotops wheel "
        f"whose version ends in +{wheel_label(version, cuda)}, or rebuild hotops:\n"
        f"  {rebuild_command()}"
    )


def wheel_label(version: str, cuda: str) -> str:
    """The local version of a wheel for this torch, such as torch2.11.0.cu130."""
    suffix = f".cuda{cuda}" if cuda and "+cu" not in version else ""
    return f"torch{version.replace('+', '.')}{suffix}"


def rebuild_command() -> str:
    """The command that builds hotops again, from where it came and with the same installer."""
    python, source = shlex.quote(sys.executable), shlex.quote(_source())
    if _recorded("INSTALLER") == "uv":
        options = f"--python {python} --reinstall --no-deps --no-cache --no-build-isolation"
        return f"uv pip install {options} {source}"
    return f"{python} -m pip install --force-reinstall --no-deps --no-cache-dir {source}"


def _source() -> str:
    origin = json.loads(_recorded("direct_url.json") or "{}")
    url: str = origin.get("url", _UNKNOWN_SOURCE)
    if vcs := origin.get("vcs_info"):
        return f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return _UNKNOWN_SOURCE if url.endswith(".whl") else url


def _recorded(name: str) -> str:
    """A file that the installer left beside this copy of hotops, or nothing."""
    site = str(Path(__file__).parents[1])
    installed = importlib.metadata.distributions(name="hotops", path=[site])
    return "".join(package.read_text(name) or "" for package in installed).strip()


def _describe(version: str, cuda: str) -> str:
    return f"torch {version} ({f'CUDA {cuda}' if cuda else 'no CUDA'})"
