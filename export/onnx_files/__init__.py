"""Export of a user's ONNX file: load it, connect its inputs and its output, and publish it."""
