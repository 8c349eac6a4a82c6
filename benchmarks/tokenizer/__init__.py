"""The parts of bench_tokenizer.py and bench_bpe_training.py."""
