"""The parts of bench_ngram.py and bench_engram.py."""
