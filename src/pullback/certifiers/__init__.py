"""Fit what gives the class and the radius."""
