"""The parts of a tokenizer.json that Python applies itself."""

import json
from typing import Any

from hotops._native import _C
from hotops.tokenizer._lengths import Padding, Truncation
from hotops.tokenizer._post_processor import PostProcessor


class Settings:
    def __init__(self, text: str) -> None:
        """`text` is the result of the engine's `settings()`."""
        spec = json.loads(text)
        self.post_processor = PostProcessor(spec.get("post_processor"))
        _, truncation, padding = _C.parse_post_processor(text)
        self.truncation = Truncation(**truncation) if truncation else None
        self.padding = Padding(**padding) if padding else None
        self.added_tokens: list[dict[str, Any]] = spec.get("added_tokens") or []
        self.added_ids: set[int] = {token["id"] for token in self.added_tokens}
        self.special_tokens: dict[int, str] = {
            token["id"]: token["content"] for token in self.added_tokens if token.get("special")
        }
        self.decoder_types = {step.get("type") for step in components(spec.get("decoder"))}
        if spec["model"].get("byte_level"):  # Format 2.0, which then ignores its decoder.
            self.decoder_types = {"ByteLevel"}


def components(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The steps of one stage of a tokenizer.json, with every `Sequence` flattened."""
    if stage is None:
        return []
    for key in ("normalizers", "pretokenizers", "processors", "decoders"):
        if key in stage:
            return [step for inner in stage[key] for step in components(inner)]
    return [stage]
