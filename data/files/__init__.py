"""Readers for CSV, Parquet and JSON Lines files."""
