"""One rule a file. `_choose.py` lists them, and tries them on each module."""
