"""Measure how well a model or a defence holds."""
