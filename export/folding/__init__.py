"""A trained network rewritten for inference: the same function in fewer, larger operations.

Weights are combined in float64 and rounded once. A weight matrix has the shape [inputs, outputs].
"""
