"""The parts of a tokenizer.json that Python applies itself."""

import json
from typing import Any

from hotops.tokenizer._lengths import Padding, Truncation
from hotops.tokenizer._post_processor import PostProcessor


class Settings:
    def __init__(self, text: str) -> None:
        """Reads what the engine's `settings` gives."""
        spec = json.loads(text)
        self.post_processor = PostProcessor(spec.get("post_processor"))
        truncation, padding = spec.get("truncation"), spec.get("padding")
        self.truncation = Truncation.from_json(truncation) if truncation else None
        self.padding = Padding.from_json(padding) if padding else None
        self.added_tokens: list[dict[str, Any]] = spec.get("added_tokens") or []
        self.special_tokens: dict[int, str] = {
            token["id"]: token["content"] for token in self.added_tokens if token.get("special")
        }
        self.decoder_types = _decoder_types(spec.get("decoder"))


def _decoder_types(spec: dict[str, Any] | None) -> set[str | None]:
    if spec is None:
        return set()
    return {spec.get("type")}.union(*map(_decoder_types, spec.get("decoders", ())))
