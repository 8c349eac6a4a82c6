"""The parts of bench_nn.py."""
