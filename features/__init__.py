"""Conversion of raw values to tensors: the encoder used by both training and serving."""
