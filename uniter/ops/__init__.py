"""Attention and optimal transport on packed batches."""
