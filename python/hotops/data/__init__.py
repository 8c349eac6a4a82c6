"""Reads corpus files, and turns token shards into training batches."""

from hotops.data._dataset import TokenDataset
from hotops.data._loader import TokenLoader
from hotops.data._read import read_documents, read_text

__all__ = ["TokenDataset", "TokenLoader", "read_documents", "read_text"]
