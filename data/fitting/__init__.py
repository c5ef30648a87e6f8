"""Inferring features from a log and fitting an encoder to it."""
