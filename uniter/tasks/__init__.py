"""What a model is trained to do: its steps, its heads and its scores."""
