"""The benchmarks of `uniter bench`, with their baselines and their generated data."""
