"""The UNITER encoder as a transformers model."""
