"""Numba configuration, intrinsics and hashing."""
