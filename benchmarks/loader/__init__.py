"""The metrics and the summary of bench_loader.py."""
