"""Using a trained model, and seeing into it."""
