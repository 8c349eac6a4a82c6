"""Checks an installed wheel: its metadata, each library that is linked into it, and a CPU op."""

import importlib.metadata
import json
import sys
from pathlib import Path

import torch

import hotops
from hotops._rebuild import wheel_label


def check_metadata() -> None:
    assert Path(hotops.__file__).is_relative_to(sys.prefix), hotops.__file__
    label = wheel_label(str(torch.__version__), torch.version.cuda or "")
    assert importlib.metadata.version("hotops") == f"{hotops.__version__}+{label}"
    release = torch.__version__.partition("+")[0]
    assert f"torch=={release}" in (importlib.metadata.requires("hotops") or [])
    assert bool(hotops.build_info()["cuda"]) == bool(torch.version.cuda)


def check_tokenizer() -> None:
    """NFKC needs utf8proc, the regex needs PCRE2, and the vocabulary needs xxHash."""
    file = {
        "normalizer": {"type": "NFKC"},
        "pre_tokenizer": {
            "type": "Split",
            "pattern": {"Regex": r"\P{L}+"},
            "behavior": "Removed",
            "invert": False,
        },
        "model": {"type": "WordLevel", "vocab": {"?": 0, "fine": 1, "café": 2}, "unk_token": "?"},
    }
    assert hotops.Tokenizer(json.dumps(file)).encode("\ufb01ne, cafe\u0301 tea") == [1, 2, 0]


def check_op() -> None:
    input = torch.randn(19, 111)
    torch.testing.assert_close(hotops.nn.LayerNorm(111)(input), torch.nn.LayerNorm(111)(input))


if __name__ == "__main__":
    check_metadata()
    check_tokenizer()
    check_op()
    print(f"hotops {importlib.metadata.version('hotops')} works: {hotops.build_info()}")
