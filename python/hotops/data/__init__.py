"""Reads corpus files, and writes token shards."""

from hotops.data._records import read_text

__all__ = ["read_text"]
