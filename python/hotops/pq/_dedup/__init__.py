"""Finds near-duplicate rows: clusters them, then compares within clusters and across borders.

Only vectors and distances are on the computing device. Row numbers are NumPy arrays on the host.
"""
