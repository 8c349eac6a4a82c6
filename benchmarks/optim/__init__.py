"""What bench_optim.py shares with publish.py."""
