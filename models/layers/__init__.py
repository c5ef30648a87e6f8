"""The PyTorch layers that networks are built from."""
