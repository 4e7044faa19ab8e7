"""Studies of trained models: what one has learned, and which fusion does best."""
