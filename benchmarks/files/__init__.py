"""The parts of bench_files.py."""
