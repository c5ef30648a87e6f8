"""Bundles, the store that holds them, and routes."""
