"""A user's model: opened, probed and called."""
