"""Engram layers inside transformers' models: attaching, running, saving and loading them."""
