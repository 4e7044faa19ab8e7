"""The base classes and helpers that all downstream tasks share."""
