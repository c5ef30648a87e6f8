"""Readers that convert Python values and Arrow columns to parsed values."""
