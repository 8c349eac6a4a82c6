"""Finds out what Python code computes, by running it on symbols in place of tensors.

No tensor is made or read, so tracing is quick, works on the meta device and draws no random number.
"""
