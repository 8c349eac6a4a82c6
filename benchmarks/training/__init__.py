"""The parts of bench_step.py, loss_curves.py and bench_example.py."""
