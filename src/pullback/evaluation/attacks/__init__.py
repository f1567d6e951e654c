"""The searches for inputs that fool a model."""
