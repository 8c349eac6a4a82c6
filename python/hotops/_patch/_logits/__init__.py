"""Logits on demand: the head's matmul waits until a loss absorbs it or something reads it."""

from hotops._patch._logits._find import logits_rules

__all__ = ["logits_rules"]
