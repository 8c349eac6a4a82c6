"""Moves an existing model onto hotops's kernels, by changing the classes of its modules."""

from hotops._patch._walk import patch, unpatch

__all__ = ["patch", "unpatch"]
