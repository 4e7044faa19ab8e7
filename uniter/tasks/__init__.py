"""The tasks that a model is trained for, each with its inputs, head, loss and scores."""
