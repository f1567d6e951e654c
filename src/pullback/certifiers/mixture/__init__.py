"""Train a mixture for the certified radius."""
