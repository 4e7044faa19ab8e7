"""The two stores, and the way from them to packed batches."""
