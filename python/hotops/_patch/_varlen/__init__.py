"""Attention without dense masks, and layers that run without padding."""

from hotops._patch._varlen._mask import attend
from hotops._patch._varlen._request import skip_padding

__all__ = ["attend", "skip_padding"]
