"""Reads corpus files, and writes token shards."""
