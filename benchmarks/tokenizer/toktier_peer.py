"""TokTier's GPU encoder, through its engine: its `load` accepts only files from the Hub."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

FAMILIES = {"llama-3.1": "llama_3_1_8b", "qwen3": "qwen3_8b", "deepseek-v3": "deepseek_v3"}


def toktier_encoder(model: str, json: str, folder: Path) -> Callable[[Tensor], Tensor]:
    """From UTF-8 on the GPU to ids. It takes one document, and doesn't look for added tokens."""
    from toktier.engine.gpu.engine import GpuEngine
    from toktier.engine.gpu.handles import VerifiedHandle

    family = FAMILIES[model]
    (folder / "tokenizer.json").write_text(json, encoding="utf-8")
    digest = hashlib.sha256(json.encode()).hexdigest()
    handle = VerifiedHandle(family, folder, digest, {"tokenizer.json": digest})
    engine = GpuEngine.create({family: handle}, cache_dir=folder / "cache", delivery="prebuilt")
    encode: Callable[[Tensor], Tensor] = engine.encoder(family, kind="eager").encode_dev
    return encode
