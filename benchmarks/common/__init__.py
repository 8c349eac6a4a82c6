"""What all benchmarks share: options, timing, records, tables and plots."""
