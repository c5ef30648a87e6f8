"""Graph execution on CUDA."""
