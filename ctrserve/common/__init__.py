"""Errors and file operations that every package uses."""
