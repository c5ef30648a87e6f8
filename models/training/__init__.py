"""Training of a model on a click log."""
