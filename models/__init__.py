"""PyTorch layers and models, and how they are trained."""
