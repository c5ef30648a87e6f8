"""Scheduling jobs, merging them into batches, and splitting the scores."""
