"""Bundles, the store that holds them, and scoring on ONNX Runtime."""
