"""Prints, as one line of JSON, what the build needs to know of the installed torch."""

import json
from pathlib import Path

import torch

capabilities = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
facts = {
    "VERSION": torch.__version__,
    "ROOT": str(Path(torch.__file__).parent),
    "CUDA": torch.version.cuda or "",
    "CXX11_ABI": int(torch.compiled_with_cxx11_abi()),
    "LOCAL_GPUS": " ".join(f"{major}.{minor}" for major, minor in sorted(capabilities)),
}
print(json.dumps(facts))
