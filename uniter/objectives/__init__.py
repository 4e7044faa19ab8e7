"""The pretraining objectives: a head and a loss each."""
