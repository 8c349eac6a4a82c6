"""What bench_gemm.py and bench_moe.py share with publish.py."""
