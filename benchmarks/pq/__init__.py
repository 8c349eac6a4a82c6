"""The parts of bench_pq.py."""
