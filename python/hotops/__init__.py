"""Exact, fast ops for the hot loops of language-model training."""

from hotops._build_facts import VERSION as __version__
from hotops._native import build_info

__all__ = ["__version__", "build_info"]
