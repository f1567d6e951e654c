"""Train charts for the certified radius."""
