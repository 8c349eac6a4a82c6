"""TokTier's GPU encoder, through its engine: its `load` accepts only files from the Hub."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

FAMILIES = {"llama-3.1": "llama_3_1_8b", "qwen3": "qwen3_8b", "deepseek-v3": "deepseek_v3"}


def toktier_encoders(model: str, json: str, folder: Path) -> list[Callable[[Tensor], Tensor]]:
    """Without and with its word cache. Each turns one document's UTF-8 on the GPU into ids."""
    from toktier.engine.gpu.engine import GpuEngine
    from toktier.engine.gpu.handles import VerifiedHandle

    family = FAMILIES[model]
    (folder / "tokenizer.json").write_text(json, encoding="utf-8")
    digest = hashlib.sha256(json.encode()).hexdigest()
    handle = VerifiedHandle(family, folder, digest, {"tokenizer.json": digest})
    engine = GpuEngine.create({family: handle}, cache_dir=folder / "cache", delivery="prebuilt")
    options = (engine.options.replace(piece_memoization=caches) for caches in (False, True))
    return [engine.encoder(family, kind="eager", options=each).encode_dev for each in options]
