"""Using a trained model: prediction, search, explanations, and the report of its run."""
