"""A user's tables and images."""
