"""Rewrites of a user's ONNX graph: the same function in fewer, larger operations.

`flattening` first restates the graph as operations on [rows, width] matrices, so that the other
rewrites match one form, whichever shapes and operators the model was written with. `optimizer` has
their order. Weights are combined in float64 and rounded once.
"""
