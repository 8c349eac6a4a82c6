"""Loads the extension, once it is known to match the installed torch."""

import torch

from hotops import _build_facts
from hotops._rebuild import check_torch, rebuild_command

check_torch(str(torch.__version__), torch.version.cuda or "")

from hotops import _C  # noqa: E402

_C.set_rebuild_command(rebuild_command())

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
