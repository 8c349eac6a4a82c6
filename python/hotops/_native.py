"""Loads the extension, once it is known to match the installed torch."""

import torch

from hotops import _build_facts

if str(torch.__version__) != _build_facts.TORCH:
    raise ImportError(
        f"hotops was built against torch {_build_facts.TORCH}, but torch {torch.__version__} is "
        "installed. Rebuild it in its source folder: "
        "pip install --force-reinstall --no-deps --no-cache-dir ."
    )

from hotops import _C

__all__ = ["_C", "build_info"]


def build_info() -> dict[str, str | list[str] | None]:
    """What this copy of hotops was built with, and the CPU features that it uses here."""
    return {
        "hotops": _build_facts.VERSION,
        "torch": _build_facts.TORCH,
        "compiler": _build_facts.COMPILER,
        "cuda": _build_facts.CUDA or None,
        "cuda_architectures": _build_facts.CUDA_ARCHITECTURES.split(),
        "cpu_features": _C.cpu_features(),
    }
