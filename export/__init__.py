"""Conversion of a PyTorch model to a verified, published bundle."""
