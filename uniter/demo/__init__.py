"""A whole pretraining run on generated scenes."""
