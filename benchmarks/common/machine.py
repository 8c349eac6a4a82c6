"""Describes the hardware and software that a benchmark ran on."""

import importlib.metadata
import os
import platform
from pathlib import Path
from typing import Any

import torch

import hotops
from common.timing import memory_bandwidth

PACKAGES = (
    "triton",
    "liger-kernel",
    "torchao",
    "transformers",
    "peft",
    "trl",
    "tokenizers",
    "gigatoken",
    "toktier",
    "tiktoken",
    "chelombus",
    "faiss-cpu",
    "flash-kmeans",
    "scikit-learn",
)


def machine_facts(device: str) -> dict[str, Any]:
    facts = {
        "cpu": _cpu_name(),
        "cpu_count": os.cpu_count(),
        "python": platform.python_version(),
        "build": hotops.build_info(),
        "packages": {
            name: package.version
            for name in PACKAGES
            # If a package is installed twice, the first on the path is the one that is imported.
            for package in list(importlib.metadata.distributions(name=name))[:1]
        },
    }
    if device == "cuda":
        facts["gpu"] = torch.cuda.get_device_name()
        facts["memory_bytes_per_second"] = memory_bandwidth(device)
    return facts


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
