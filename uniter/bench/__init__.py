"""Side-by-side benchmarks and their baselines."""
