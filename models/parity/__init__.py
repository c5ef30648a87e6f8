"""Comparison of a converted model with its user's own predictions, and diagnosis of a mismatch."""
